"""An HTTP request owns what it generates."""

from contextlib import ExitStack

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from latentserve.cluster.ingress.context import Caller, RequestContext
from latentserve.cluster.observability.records import RECORD


class RequestLifetime:
    """Gives each request a context, and cleans it up once the response is sent, has failed or has lost its client.

    Neither a route nor its stream could: the route has returned before the stream begins, which it may never do.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as cleanup:
            if scope["type"] == "http":
                request = Request(scope)
                record = scope[RECORD]
                caller = getattr(request.state, "caller", Caller())  # A server may have no keys.
                record.key = caller.name
                request.state.context = RequestContext(
                    record.id, cleanup, caller, arrived=record.arrived, record=record
                )
            await self.app(scope, receive, send)
