"""Copies new pages and snapshots to the tiers as requests run. While the tiers lag, pages wait in the pool."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from latentserve.workers.distributed.broadcast import GroupError
from latentserve.workers.engine.sequence import Sequence
from latentserve.workers.engine.transfers import PIECE_BYTES, Transfers
from latentserve.workers.executor.executor import Transferred
from latentserve.workers.kv_cache.connector import KvConnector
from latentserve.workers.kv_cache.pages import PAGE_SIZE, PagePool
from latentserve.workers.kv_cache.snapshots import prompt_end
from latentserve.workers.kv_cache.spec import Store

INTERVAL = 0.1  # While requests run, their pages gather for this many seconds, since each write has a fixed cost.
MAX_QUEUED_BYTES = 8 * PIECE_BYTES  # Exported, and not yet saved.
log = logging.getLogger(__name__)


class Use(NamedTuple):
    store: Store
    hashes: list[bytes]
    returns: bool


class WriteThrough:
    def __init__(self, connector: KvConnector, transfers: Transfers) -> None:
        self.connector = connector
        self.transfers = transfers
        self.pools = {Store.PAGES: transfers.pools, Store.STATES: transfers.state_pools}
        self.all_pools = transfers.pools + transfers.state_pools
        self.thread = ThreadPoolExecutor(1, "write-through")
        self.queued: deque[tuple[Future, int]] = deque()  # The thread's jobs, with their bytes.
        self.written_at = 0.0
        self.used: deque[Use] = deque(maxlen=256)  # Prefixes that are not yet marked as used in the tiers.
        self.lost: deque[tuple[Store, bytes]] = deque()  # The thread adds those of their pages that the tiers lack.

    @property
    def has_backlog(self) -> bool:
        return bool(self.has_unwritten or self.used or self.lost)

    @property
    def has_unwritten(self) -> bool:
        return any(pool.unwritten for pool in self.all_pools)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.written_at >= INTERVAL

    @property
    def room(self) -> int:
        """The bytes that may be exported now."""
        while self.queued and self.queued[0][0].done():
            self.queued.popleft()
        return MAX_QUEUED_BYTES - sum(size for _, size in self.queued)

    def note_use(self, sequence: Sequence) -> None:
        """Keep the sequence's prefix fresh in the tiers, and write it again if they have lost it."""
        length = sequence.published_pages * PAGE_SIZE
        if hashes := sequence.chain.reusable(max(length, sequence.edited)):
            self.used.append(Use(Store.PAGES, hashes, sequence.returns))
        if self.transfers.state_pools and 0 < (stop := prompt_end(sequence)) <= length:
            self.used.append(Use(Store.STATES, [sequence.chain.ending_at(stop)], sequence.returns))

    @torch.inference_mode()
    def write(self, replicate: bool) -> None:
        """Export what the thread has room for. Call it only when every planned step has been given to the ranks."""
        self.written_at = time.monotonic()
        while self.lost:
            store, page_hash = self.lost.popleft()
            for pool in self.pools[store]:
                pool.write_again(page_hash)
        budget = self.room
        while budget > 0 and self.has_unwritten:
            pool = max(self.all_pools, key=lambda pool: len(pool.unwritten) / pool.count)
            budget -= self._write_piece(pool, replicate)
        # Any sooner, a page that is yet to be written would count as lost.
        if self.used and budget > 0 and not self.has_unwritten:
            used = list(self.used)
            self.used.clear()
            self.submit(lambda: self._mark_used(used), PIECE_BYTES)

    def export(self, pages: list[int], store: Store) -> Transferred | None:
        try:
            return self.transfers.export_pages(pages, store)
        except GroupError:
            raise
        except Exception as error:
            log.warning("%d pages could not be written through (%r).", len(pages), error)
            return None

    def submit(self, job: Callable[[], None], size: int) -> None:
        """Run a job that holds this many bytes in the thread, after all earlier ones."""
        future = self.thread.submit(job)
        self.queued.append((future, size))
        future.add_done_callback(self._after_job)

    def _write_piece(self, pool: PagePool, replicate: bool) -> int:
        store = self.transfers.store_of(pool)
        count = min(self.transfers.pages_in(PIECE_BYTES, store), len(pool.unwritten))
        pages = [pool.unwritten.popitem(last=False)[0] for _ in range(count)]
        hashes = [pool.hashes[page] for page in pages]
        size = count * self.transfers.page_bytes[store]
        if rows := self.export(pages, store):
            self.submit(lambda: self.connector.save(store, hashes, rows.wait(), replicate), size)
        return size

    def _mark_used(self, used: list[Use]) -> None:
        batches = defaultdict(list)
        for store, hashes, returns in used:
            batches[store, returns].append(hashes)
        for (store, returns), prefixes in batches.items():
            self.lost.extend([(store, page_hash) for page_hash in self.connector.mark_used(store, prefixes, returns)])

    def _after_job(self, job: Future) -> None:
        if error := job.exception():
            log.warning("Pages could not be written through (%r).", error)
        if self.has_backlog:
            self.transfers.wake()
