"""How many groups a model should have. It grows within seconds of a queue, and shrinks after minutes without one."""

import math
from typing import NamedTuple

from latentserve.cluster.settings import Settings

QUEUE_SECONDS = 3.0  # A briefer queue is gone before any group could start.
TARGET_USE = 0.7  # The groups that stay must hold the peak with room to spare, or the next burst would undo the change.


class Demand(NamedTuple):
    sequences: int  # The peak since the last check, including waiting sequences.
    waiting: int
    caches_in_use: float  # The sum of the groups' cache utilizations.
    is_starting: bool  # Some group is not ready.
    group_slots: int  # The sequences that one group runs at once.


class Scaler:
    def __init__(self) -> None:
        self.queued_since: float | None = None
        self.spare_since: float | None = None
        self.needed = 0  # The most groups needed since `spare_since`.

    def size(self, settings: Settings, size: int, demand: Demand, now: float) -> int:
        fewest, most = settings.group_range
        full_groups = demand.sequences / demand.group_slots
        has_lasting_queue = self._has_lasting_queue(demand, now)
        if demand.sequences and not size:
            wanted = 1  # A burst may be over as soon as one group is there.
        elif has_lasting_queue:
            wanted = max(size + 1, math.ceil(full_groups))
        else:
            needed = size if demand.waiting else math.ceil(max(full_groups, demand.caches_in_use) / TARGET_USE)
            wanted = self._after_delay(size, needed, now - settings.scale_down_delay, now)
        wanted = min(most, max(fewest, wanted))
        if wanted != size:
            self.queued_since = None
            self.spare_since = None
        return wanted

    def _has_lasting_queue(self, demand: Demand, now: float) -> bool:
        """Whether requests have queued for long. Time while a group starts does not count, as it may be enough."""
        if not demand.waiting or demand.is_starting:
            self.queued_since = None
            return False
        self.spare_since = None
        if self.queued_since is None:
            self.queued_since = now
        return now - self.queued_since >= QUEUE_SECONDS

    def _after_delay(self, size: int, needed: int, long_ago: float, now: float) -> int:
        if needed >= size:
            self.spare_since = None
            return size
        if self.spare_since is None:
            self.spare_since = now
            self.needed = 0
        self.needed = max(self.needed, needed)
        return self.needed if self.spare_since <= long_ago else size
