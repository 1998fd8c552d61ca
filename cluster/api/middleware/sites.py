"""Keeps web pages from using a server that has no key, by a cross-site request or by DNS rebinding."""

import fnmatch
import ipaddress
import re
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from latentserve.cluster.api.access import is_health_check, turned_away
from latentserve.cluster.errors import ApiError
from latentserve.cluster.settings import Settings

LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal")  # Nobody can register these.


class SiteCheck:
    """Checks Host and Origin. A page cannot know a key, so with keys it checks only Host, if hosts are listed."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app = app
        self.origins = ("*",) if settings.has_keys else settings.allowed_origins
        listed = settings.allowed_hosts or (("*",) if settings.has_keys else ())
        self.hosts = (*listed, *LOCAL_NAMES, settings.host.lower(), socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_health_check(scope):
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        refusal = self._check_host(headers) or self._check_origin(headers)
        app = turned_away(scope, refusal, {}) if refusal else self.app
        await app(scope, receive, send)

    def _check_host(self, headers: Headers) -> ApiError | None:
        """Refuses unlisted host names, whose owners could point them at this machine. IP addresses are allowed."""
        name = re.sub(r"\.?(:[0-9]*)?$", "", headers.get("host", "localhost").lower())
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in self.hosts) or is_address(name):
            return None
        message = f"This server does not answer to the name {name[:255]!r}; list it in --allowed-hosts."
        return ApiError(message, None, 403, "host_not_allowed")

    def _check_origin(self, headers: Headers) -> ApiError | None:
        origin = headers.get("origin")
        if origin is None:  # A browser sends none when a page loads the URL as a script or an image.
            is_other_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
            is_allowed = not is_other_site or headers.get("sec-fetch-dest", "document") == "document"
        else:
            # A proxy may change Host. Browsers send Sec-Fetch-Site only over TLS or loopback, which nobody can rebind.
            is_own = origin.partition("://")[2] == headers.get("host") or headers.get("sec-fetch-site") == "same-origin"
            is_allowed = is_own or origin in self.origins
        if is_allowed or "*" in self.origins:
            return None
        page = repr(origin[:255]) if origin else "another site"
        message = f"Pages of {page} may not call this server; list their origin in --allowed-origins."
        return ApiError(message, None, 403, "origin_not_allowed")


def is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return False
    return True
