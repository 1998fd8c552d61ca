"""The API key."""

import secrets

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from latentserve.cluster.api.refusals import error_response
from latentserve.cluster.errors import ApiError

REFUSAL = ApiError(
    "Send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`.", None, 401, "invalid_api_key"
)


class KeyCheck:
    """Plain ASGI: Starlette's request-and-response middleware would hide a client's leaving from the routes."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self.app = app
        self.key = key.strip().encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_health_check(scope) or self._has_key(scope):
            await self.app(scope, receive, send)
            return
        response = error_response(HTTPConnection(scope), REFUSAL, {"WWW-Authenticate": "Bearer"})
        await response(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        """Either header will do: Anthropic's clients may send both, with another service's key in one."""
        headers = Headers(scope=scope)
        keys = headers.getlist("x-api-key")[:1]
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            keys.append(token)
        return any(secrets.compare_digest(key.encode("latin-1").strip(), self.key) for key in keys)


def is_health_check(scope: Scope) -> bool:
    return scope["path"] == f"{scope.get('root_path', '')}/health"
