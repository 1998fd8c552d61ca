"""Keys take turns at the event loop, so that a burst from one delays neither the others nor a health check."""

import asyncio
import itertools
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from latentserve.cluster.api.access import Keys
from latentserve.cluster.api.paths import BASES, segments
from latentserve.cluster.ingress.threads import working_for
from latentserve.workers.protocol.fair_queue import FairQueue

STARTS_PER_PASS = 8  # Requests started per pass of the event loop. Other ready work runs before the next ones.
# A key's name has no control characters, so no key shares these turns.
UNKNOWN_KEY = "\0unknown"
PROBES = "\0probes"


@dataclass(eq=False, slots=True)
class Waiter:
    tenant: str
    arrival: tuple[float, int]
    turn: asyncio.Future[None]
    priority: int = 0  # The request's real priority is in its body, which is still unread.


class FairTurns:
    """Starts requests fairly across API keys. Once started, one that waits for its body or the store blocks none."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self.app = app
        self.keys = keys
        self.queue: FairQueue[Waiter] = FairQueue()
        self.numbers = itertools.count()
        self.started = 0  # The requests started in this pass of the event loop.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        tenant = self._tenant(scope)
        if self.started < STARTS_PER_PASS:
            self._count_start()
        else:
            await self._wait(tenant)
        with working_for(tenant):
            await self.app(scope, receive, send)

    def _tenant(self, scope: Scope) -> str:
        """Returns the request's tenant. Wrong keys share one, or a flood would get a turn for each fake key."""
        caller = self.keys.caller_of(Headers(scope=scope))
        name = caller.name if caller else UNKNOWN_KEY
        return name + PROBES if is_probe(scope) else name

    async def _wait(self, tenant: str) -> None:
        waiter = Waiter(tenant, (0, next(self.numbers)), asyncio.get_running_loop().create_future())
        self.queue.add(waiter)
        try:
            await waiter.turn
        finally:
            self.queue.discard(waiter)

    def _count_start(self) -> None:
        if not self.started:
            asyncio.get_running_loop().call_soon(self._begin_pass)
        self.started += 1

    def _begin_pass(self) -> None:
        self.started = 0
        while self.queue and self.started < STARTS_PER_PASS:
            turn = self.queue.pop().turn
            if not turn.cancelled():
                turn.set_result(None)
                self._count_start()


def is_probe(scope: Scope) -> bool:
    """Whether this is a health or metrics probe, or a base URL. It reads the path's end, as routing needs a turn."""
    last = segments(scope["path"].removeprefix(scope.get("root_path", "")))[-1:]
    return scope["method"] in ("GET", "HEAD") and {*BASES, "health", "metrics"}.issuperset(last)
