"""No route speaks WebSocket."""

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from latentserve.cluster.api.render import openai as render
from latentserve.cluster.errors import ApiError

# On a 426, Codex turns to HTTP at once. On any other status it first spends its retries.
REFUSAL = ApiError("This server has no WebSocket routes; send the request over plain HTTP.", status=426)


class NoWebSockets:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = JSONResponse(render.error_body(REFUSAL), REFUSAL.status) if scope["type"] == "websocket" else self.app
        await app(scope, receive, send)
