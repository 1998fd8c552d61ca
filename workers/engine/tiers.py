"""The part of the engine that uses the tiers beneath its cache: host memory, the disk and other nodes."""

import math
import time

from latentserve.workers.engine.fetching import Fetch, Source
from latentserve.workers.engine.meter import Meter
from latentserve.workers.engine.prefetching import Prefetch
from latentserve.workers.engine.rolling_snapshots import RollingSnapshots
from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.engine.transfers import Transfers
from latentserve.workers.engine.write_through import WriteThrough
from latentserve.workers.kv_cache.connector import KvConnector
from latentserve.workers.kv_cache.pages import HashChain, pool_for
from latentserve.workers.protocol.messages import Key, Output, Submit

GRACE_SECONDS = 1.0  # The tiers get this long for a fetch, plus the time that computing its tokens would take.


class Tiers:
    """It is the scheduler's `Tier`. All methods but `restore` are for the engine's thread, and none of those waits."""

    def __init__(self, connector: KvConnector, transfers: Transfers, meter: Meter) -> None:
        self.connector = connector
        self.transfers = transfers
        self.meter = meter
        self.source = Source(connector, transfers)
        self.writer = WriteThrough(connector, transfers)
        self.snapshots = RollingSnapshots(self.writer) if transfers.state_pools else None
        self.fetches: dict[Sequence, tuple[Fetch, float]] = {}  # Each with the seconds that the tiers get for it.
        self.overdue: list[Fetch] = []  # Those that gave way, and may still be waiting for the tiers.
        self.prefetches: dict[Key, Prefetch] = {}
        self.metered_until = 0.0

    def before_step(self, chunks: list[Chunk]) -> None:
        if self.snapshots:
            self.snapshots.take(chunks)

    def between_steps(self, has_running: bool) -> None:
        has_snapshots = self.snapshots and self.snapshots.taken
        if (has_snapshots or not has_running or self.writer.is_due) and self.writer.has_backlog:
            self.writer.write(replicate=has_running)
        if self.snapshots:
            self.snapshots.save()

    def note_use(self, sequence: Sequence) -> None:
        self.writer.note_use(sequence)

    def fetch(self, sequence: Sequence, cached: int) -> bool:
        if self._is_stuck() and not sequence.edited:
            return False
        hashes = sequence.chain.reusable(sequence.reusable_length)
        fetch = Fetch(self.source, self.transfers.pools[sequence.rank], hashes)
        allowed = GRACE_SECONDS + self.meter.seconds_to_compute(len(sequence.tokens) - cached)
        self.fetches[sequence] = fetch, math.inf if sequence.edited else allowed  # No step can compute edited rows.
        fetch.start(fetch.load_all)
        return True

    def is_fetching(self, sequence: Sequence) -> bool:
        fetch, allowed = self.fetches[sequence]
        if fetch.is_done:
            return False
        if fetch.seconds_in_tiers > allowed:
            self.overdue.append(fetch)
            return False
        is_queued = fetch.asked_at is None  # The reader that it waits for may be stuck.
        return bool(sequence.edited) or not (is_queued and self._is_stuck())

    def end_fetch(self, sequence: Sequence) -> None:
        fetch, _ = self.fetches.pop(sequence)
        fetch.cancelled.set()
        sequence.fetched += fetch.tokens
        if tokens := fetch.tokens.total():  # Fetches that overlap share their time.
            now = time.monotonic()
            self.meter.fetched_tokens += tokens
            self.meter.fetch_seconds += now - max(fetch.began, self.metered_until)
            self.metered_until = now

    def prefetch(self, submit: Submit) -> None:
        self.cancel_prefetch(submit.key)
        prefetch = self.prefetches[submit.key] = Prefetch(self.source, submit)
        prefetch.start(prefetch.follow)

    def cancel_prefetch(self, key: Key) -> None:
        if prefetch := self.prefetches.pop(key, None):
            prefetch.cancelled.set()

    def prefetched(self) -> list[Output]:
        """Report the prefetches' progress."""
        outputs = [output for prefetch in self.prefetches.values() if (output := prefetch.news())]
        for output in outputs:
            if output.finish:
                del self.prefetches[output.key]
        return outputs

    def restore(self, chain: HashChain) -> None:
        """Load as much of the prefix as the tiers hold. Call this from a thread other than the engine's."""
        hashes = chain.reusable(len(chain.tokens))
        fetch = Fetch(self.source, pool_for(self.transfers.pools, hashes), hashes)
        fetch.run(fetch.load_all)

    def _is_stuck(self) -> bool:
        """Whether the tiers have yet to answer a call that was given up. Meanwhile requests do not ask them."""
        self.overdue = [fetch for fetch in self.overdue if fetch.asked_at]
        return bool(self.overdue)
