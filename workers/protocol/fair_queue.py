"""The order in which requests start, in the router and in a group: by priority, then tenants by turns, then by age."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

MAX_OVERTAKES = 15  # After this many overtakes in a row, the oldest overtaken waiter is promoted, so none starves.
ARRIVAL = attrgetter("arrival")


class Waiter(Protocol):
    priority: int  # The lowest number goes first.
    tenant: str
    arrival: tuple[float, int]  # No two are equal.


T = TypeVar("T", bound=Waiter)


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        # By priority, and then by tenant, in the order of their turns. Each list is oldest first, and not empty.
        self.levels: dict[int, OrderedDict[str, list[T]]] = {}
        self.members: set[T] = set()
        self.overtakes = 0
        self.promoted: T | None = None  # This waiter goes next, whatever arrives meanwhile.

    def __len__(self) -> int:
        return len(self.members)

    def count(self, priority: int) -> int:
        return sum(map(len, self.levels.get(priority, {}).values()))

    def add(self, waiter: T) -> None:
        tenants = self.levels.setdefault(waiter.priority, OrderedDict())
        bisect.insort(tenants.setdefault(waiter.tenant, []), waiter, key=ARRIVAL)
        self.members.add(waiter)

    def peek(self) -> T:
        return self.promoted or next(iter(self.levels[min(self.levels)].values()))[0]

    def pop(self) -> T:
        waiter = self.peek()
        has_overtaken = waiter is not self.promoted and len(self.levels) > 1
        self.overtakes = self.overtakes + 1 if has_overtaken else 0
        self.levels[waiter.priority].move_to_end(waiter.tenant)
        self.discard(waiter)
        if self.overtakes >= MAX_OVERTAKES:
            self._promote(min(self._firsts_below(waiter.priority), key=ARRIVAL), waiter.priority)
        return waiter

    def set_aside(self) -> T:
        """Take out the next waiter, which must get ready before it can start. The next tenant has its turn."""
        waiter = self.peek()
        self.levels[waiter.priority].move_to_end(waiter.tenant)
        self.discard(waiter)
        return waiter

    def put_back(self, waiter: T) -> None:
        """Add a waiter that was set aside. It is its tenant's turn again."""
        self.add(waiter)
        self.levels[waiter.priority].move_to_end(waiter.tenant, last=False)

    def discard(self, waiter: T) -> None:
        if waiter not in self.members:
            return
        self.members.remove(waiter)
        if waiter is self.promoted:
            self.promoted = None
            self.overtakes = 0
        tenants = self.levels[waiter.priority]
        waiters = tenants[waiter.tenant]
        del waiters[bisect.bisect_left(waiters, waiter.arrival, key=ARRIVAL)]
        if not waiters:
            del tenants[waiter.tenant]
        if not tenants:
            del self.levels[waiter.priority]

    def _firsts_below(self, priority: int) -> Iterator[T]:
        for level, tenants in self.levels.items():
            if level > priority:
                yield from (waiters[0] for waiters in tenants.values())

    def _promote(self, waiter: T, priority: int) -> None:
        self.discard(waiter)
        waiter.priority = priority
        self.add(waiter)
        self.promoted = waiter
