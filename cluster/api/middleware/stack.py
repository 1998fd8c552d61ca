"""The middleware that a request passes before the key check."""

from fastapi import FastAPI
from fastapi.telemetry import TelemetryConfig
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from latentserve.cluster.api.access import Keys
from latentserve.cluster.api.middleware.encodings import DecodedBodies
from latentserve.cluster.api.middleware.head import HeadAsGet
from latentserve.cluster.api.middleware.request_log import NamedRoutes, RequestLog
from latentserve.cluster.api.middleware.sites import SiteCheck
from latentserve.cluster.api.middleware.turns import FairTurns
from latentserve.cluster.api.middleware.websockets import NoWebSockets
from latentserve.cluster.api.page.files import PageFiles
from latentserve.cluster.api.paths import CanonicalPaths
from latentserve.cluster.settings import Settings

EXPOSED_HEADERS = ("X-Request-ID", "Request-ID", "Retry-After")  # Anthropic's SDKs read the second.
# FastAPI would send spans, metrics and logs of its own, with paths in them, wherever OTEL_* variables say.
NO_TELEMETRY = TelemetryConfig(tracing=False, metrics=False, logs=False, auto_configure=False)


class Api(FastAPI):
    def __init__(self, settings: Settings) -> None:
        # The interactive pages would load scripts from elsewhere.
        super().__init__(
            title="latentserve", docs_url=None, redoc_url=None, redirect_slashes=False, telemetry=NO_TELEMETRY
        )
        self.settings = settings
        self.keys = Keys(settings)

    def build_middleware_stack(self) -> ASGIApp:
        """Wraps FastAPI's stack. `add_middleware` would put these inside the 500 handler, so a 500 would lack CORS."""
        app: ASGIApp = SiteCheck(DecodedBodies(super().build_middleware_stack()), self.settings)
        app = CanonicalPaths(NamedRoutes(PageFiles(app), self), self, self.settings.root_path)
        app = HeadAsGet(app)
        if origins := self.settings.allowed_origins:
            app = CORSMiddleware(
                app,
                allow_origins=origins,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=EXPOSED_HEADERS,
            )
        return RequestLog(FairTurns(NoWebSockets(app), self.keys), self.settings.otlp_endpoint)
