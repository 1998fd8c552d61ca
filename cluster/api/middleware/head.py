"""HEAD, on every route that has GET."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentserve.cluster.serve.relay.ingress import RELAY


class HeadAsGet:
    """The response ends with its headers. To a route that streams, its client has then left."""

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
        as_get.pop(RELAY, None)  # With it, a stream would not listen for its client's leaving.
        await self.app(as_get, receive, send_headers)
