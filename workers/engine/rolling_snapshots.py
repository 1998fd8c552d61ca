"""Keeps a recent snapshot of each running sequence in the tiers, so that it can go on elsewhere from near its end.

Each replaces the sequence's last one. A state can be large, so they are taken only as often as a share of the time pays
for. They go straight from the sequence's own state to the host, and take no room in the group's cache.
"""

import functools
import time
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.engine.write_through import WriteThrough
from latentserve.workers.executor.executor import Transferred
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.kv_cache.snapshots import MIN_GAIN
from latentserve.workers.kv_cache.spec import Store

# The share of one core's time that they may take. On a CPU that time is lost to the model, and the tiers take as much.
SHARE_ON_CPUS = 0.005
SHARE_BESIDE_GPUS = 0.5
CREDIT_SECONDS = 1.0  # The share of this much time can be saved up.


@dataclass(slots=True)
class Trail:
    saved: int  # The position of the sequence's latest snapshot, or at which it started.
    next_page: int = 0  # The first page boundary after the start of its latest decode.
    prefix: bytes | None = None  # The hash of its rolling snapshot.


class Taken(NamedTuple):
    states: Transferred
    prefixes: list[bytes]
    replaced: list[bytes]
    seconds: float


class RollingSnapshots:
    def __init__(self, writer: WriteThrough) -> None:
        self.writer = writer
        self.state_bytes = writer.transfers.page_bytes[Store.STATES]
        self.share = SHARE_ON_CPUS if writer.connector.device.type == "cpu" else SHARE_BESIDE_GPUS
        self.trails: WeakKeyDictionary[Sequence, Trail] = WeakKeyDictionary()
        self.taken: list[Taken] = []
        self.paid_until = 0.0  # The time by which those so far are paid for.

    def take(self, chunks: list[Chunk]) -> None:
        """Call it just before a step is submitted, while each sequence's state is as its previous chunk left it."""
        due = [(chunk.sequence, position) for chunk in chunks if (position := self._resumable_at(chunk))]
        if not due or time.monotonic() < self.paid_until or (room := self.writer.room) <= 0:
            return
        # A sequence that is often at a boundary must not take the turns of those that have more to lose.
        mean = sum(chunk.start - self.trails[chunk.sequence].saved for chunk in chunks) / len(chunks)
        gains = {sequence: position - self.trails[sequence].saved for sequence, position in due}
        due = sorted((each for each in due if gains[each[0]] + PAGE_SIZE > mean), key=lambda each: -gains[each[0]])
        if due := due[: max(1, room // self.state_bytes)]:
            self._export(due)

    def save(self) -> None:
        """Call it once the pages before them are queued, so that no snapshot gives way to one that lacks its pages."""
        for taken in self.taken:
            self.writer.submit(functools.partial(self._save, taken), len(taken.prefixes) * self.state_bytes)
        self.taken = []

    def _resumable_at(self, chunk: Chunk) -> int:
        """Return the page boundary for which the state before this chunk is a snapshot worth taking, or else 0.

        A state can take back its latest drafts, so it also serves a boundary that the previous decode has crossed.
        """
        sequence = chunk.sequence
        boundary = chunk.start - chunk.start % PAGE_SIZE
        trail = self.trails.get(sequence)
        if trail is None or chunk.start == sequence.started_at:  # Its state is filled only in this step.
            trail = self.trails[sequence] = Trail(chunk.start, prefix=trail.prefix if trail else None)
        is_valid = boundary in (chunk.start, trail.next_page)
        trail.next_page = boundary + PAGE_SIZE if chunk.is_decode else 0
        if not is_valid or boundary - trail.saved < MIN_GAIN:
            return 0
        if sequence.chain.ending_at(boundary) in self.writer.transfers.state_pools[sequence.rank].index:
            trail.saved = boundary  # This one is written through like a page, and must not be discarded.
            return 0
        return boundary

    def _export(self, due: list[tuple[Sequence, int]]) -> None:
        began = time.thread_time()
        if not (states := self.writer.export([sequence.state for sequence, _ in due], Store.STATES)):
            return
        prefixes = [sequence.chain.ending_at(position) for sequence, position in due]
        replaced = []
        for (sequence, position), prefix in zip(due, prefixes, strict=True):
            trail = self.trails[sequence]
            replaced += [trail.prefix] if trail.prefix else []
            trail.saved, trail.prefix = position, prefix
        replaced = [prefix for prefix in replaced if prefix not in prefixes]
        self.taken.append(Taken(states, prefixes, replaced, time.thread_time() - began))

    def _save(self, taken: Taken) -> None:
        began = time.thread_time()
        self.writer.connector.save(Store.STATES, taken.prefixes, taken.states.wait(), replicate=True, transient=True)
        if taken.replaced:
            self.writer.connector.discard(Store.STATES, taken.replaced)
        seconds = taken.seconds + time.thread_time() - began
        self.paid_until = max(self.paid_until, time.monotonic() - CREDIT_SECONDS) + seconds / self.share
