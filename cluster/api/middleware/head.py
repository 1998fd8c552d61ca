"""HEAD, on every route that has GET."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentserve.cluster.serve.relay.ingress import RELAY


class HeadAsGet:
    """Runs HEAD as GET, and ends the response after its headers. A streaming route sees that as a disconnect."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "HEAD":
            return await self.app(scope, receive, send)

        async def send_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                await send(message)
                await send({"type": "http.response.body"})

        as_get = {**scope, "method": "GET"}
        as_get.pop(RELAY, None)  # With the relay, a stream would not listen for a disconnect.
        await self.app(as_get, receive, send_headers)
