"""Keeps a burst of requests from slowing a process, and from leaving it larger."""

import asyncio
import gc

from starlette.types import ASGIApp, Receive, Scope, Send

from latentserve.workers.protocol.heap import trim_memory

BURST_REQUESTS = 32
SETTLE_SECONDS = 3
COLLECT_AFTER_OBJECTS = 20_000


def collect_less_often() -> None:
    """Raises the GC threshold. At Python's 700, a burst causes many collections that each walk all live requests."""
    gc.set_threshold(COLLECT_AFTER_OBJECTS)


class TrimAfterBursts:
    """Frees memory once a burst has subsided. A collection blocks the event loop longer with more live requests."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.requests = 0
        self.peak = 0  # The most concurrent requests since the last trim.
        self.timer: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.requests += 1
        self.peak = max(self.peak, self.requests)
        try:
            await self.app(scope, receive, send)
        finally:
            self.requests -= 1
            if not self.timer and self._has_subsided():
                self.timer = asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._trim)

    def _has_subsided(self) -> bool:
        return self.peak >= BURST_REQUESTS and self.requests <= self.peak // 4

    def _trim(self) -> None:
        self.timer = None
        if self._has_subsided():
            self.peak = self.requests
            trim_memory()
