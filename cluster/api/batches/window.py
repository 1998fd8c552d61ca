"""Admission control for batch rows: how many an ingress has in flight, which is next, and how fast they start."""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from latentserve.cluster.ingress.models import Models

RECHECK_SECONDS = 0.25  # The window is not notified when groups start or stop.
MIN_QUEUE = 4  # Sequences beyond the slots. They refill a slot at once, and --max-groups sees a queue.
PREPARING_ROWS = 2  # The most rows that may use threads at once, for their templates, tokens and grammars.
PAUSE_SECONDS = 0.005  # A pause for each row keeps the event loop mostly free, however quick the rows are.


@dataclass(frozen=True, slots=True, eq=False)
class Place:
    tenant: str
    batch: str
    sequences: int


class Window:
    """Limits one model's rows in flight. A free place goes to the API key, then the batch, that holds the fewest."""

    def __init__(self, size: Callable[[], int]) -> None:
        self.size = size
        self.waiting: dict[Place, asyncio.Future[None]] = {}  # Oldest first.
        self.by_tenant: Counter[str] = Counter()
        self.by_batch: Counter[str] = Counter()

    async def enter(self, place: Place) -> None:
        granted = self.waiting[place] = asyncio.get_running_loop().create_future()
        try:
            while not granted.done():
                self._grant()
                await asyncio.wait([granted], timeout=RECHECK_SECONDS)
        except asyncio.CancelledError:
            if not self.waiting.pop(place, None):
                self.leave(place)
            raise

    def leave(self, place: Place) -> None:
        self.by_tenant -= {place.tenant: place.sequences}
        self.by_batch -= {place.batch: place.sequences}
        self._grant()

    def _grant(self) -> None:
        while self.waiting and self.by_tenant.total() < self.size():
            place = min(self.waiting, key=lambda each: (self.by_tenant[each.tenant], self.by_batch[each.batch]))
            self.by_tenant[place.tenant] += place.sequences
            self.by_batch[place.batch] += place.sequences
            self.waiting.pop(place).set_result(None)


class Admission:
    """The admission control that all of a replica's batches share."""

    def __init__(self, models: Models) -> None:
        self.models = models
        self.windows: dict[str, Window] = {}  # Each model has its own, so one that is down blocks no other.
        self.preparing = asyncio.Semaphore(PREPARING_ROWS)

    def window_of(self, model: str | None) -> Window:
        name = self.models.versions_of(model)[0].base_name
        if name not in self.windows:
            self.windows[name] = Window(functools.partial(self._size, name))
        return self.windows[name]

    @contextlib.asynccontextmanager
    async def paced(self) -> AsyncIterator[None]:
        async with self.preparing:
            await asyncio.sleep(PAUSE_SECONDS)
            yield

    def _size(self, name: str) -> int:
        routers = [each.router for each in self.models.generators if name in each.settings.names]
        usable = [router for router in routers if router.can_generate]
        if routers and not usable:  # With no router at all, the model is gone, and rows must run to get that error.
            return 0
        slots = sum(router.news.slots for router in usable)
        return slots + max(MIN_QUEUE, slots // 4)
