"""Treats a client's disconnect as normal, however Serve reports it."""

import contextlib

from ray.exceptions import RayError
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class QuietDisconnects:
    """Turns Ray's errors into `http.disconnect`. Serve may raise one when the proxy cancels a request or dies."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_or_disconnect() -> Message:
            try:
                return await receive()
            except RayError:
                return {"type": "http.disconnect"}

        with contextlib.suppress(ClientDisconnect):  # The client left in the middle of its body.
            await self.app(scope, receive_or_disconnect, send)
