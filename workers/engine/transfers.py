"""Moves pages and snapshots in and out of the group: for the tiers, and for the API that reads and edits the cache."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from latentserve.workers.distributed.broadcast import GroupError
from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.executor.executor import Executor, Transferred
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.kv_cache.cache import Operation, PageOp
from latentserve.workers.kv_cache.pages import PagePool
from latentserve.workers.kv_cache.spec import Store

PIECE_BYTES = 16 << 20  # One transfer moves this much at most, or one snapshot.
T = TypeVar("T")


class Transfers:
    """Only the engine's thread touches pages. Other threads reach them through `call_between_steps`.

    Ranks take steps and transfers in one order. So an export that follows a step reads what that step wrote, and
    nothing that is submitted after the export can change what it reads.
    """

    def __init__(self, scheduler: Scheduler, executor: Executor, wake: Callable[[], None]) -> None:
        self.pools = scheduler.pools
        self.state_pools = scheduler.state_pools
        self.executor = executor
        self.wake = wake
        self.page_bytes = {store: max(1, spec.page_bytes) for store, spec in executor.runner.whole_specs.items()}
        self.importing: Transferred | None = None  # The latest import.
        self.calls: SimpleQueue[tuple[Callable[[], Any], Future]] = SimpleQueue()

    def pages_in(self, size: int, store: Store = Store.PAGES) -> int:
        """Return how many pages or snapshots make a piece of that many bytes."""
        return max(1, size // self.page_bytes[store])

    def store_of(self, pool: PagePool) -> Store:
        return Store.STATES if pool in self.state_pools else Store.PAGES

    def call_between_steps(self, call: Callable[[], T]) -> T:
        """From another thread: have the engine's thread call this, and wait for the result."""
        result: Future[T] = Future()
        self.calls.put((call, result))
        self.wake()
        return result.result()

    @torch.inference_mode()
    def run_pending(self) -> None:
        """Run the calls that are queued. Any that come meanwhile wait for the next step's end."""
        for _ in range(self.calls.qsize()):
            call, result = self.calls.get()
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)
                if isinstance(error, GroupError):
                    raise

    def export_pages(self, pages: list[int], store: Store = Store.PAGES) -> Transferred:
        operations = [Operation(PageOp.EXPORT, page, 0, store) for page in pages]
        return self.executor.transfer(BatchMetadata.of([], operations), None)

    def import_pages(self, pool: PagePool, prefix: list[bytes], hashes: list[bytes], rows: Tensor) -> bool:
        """Add pages to the prefix of these hashes. Return False if live requests leave no room.

        rows: [hashes, page_bytes]. They are not written through, since the caller has them on the host.
        """
        new = [place for place, page_hash in enumerate(hashes) if page_hash not in pool.index]
        pool.acquire(present(pool, prefix))  # Otherwise the new pages might evict the prefix.
        try:
            if len(new) > pool.free:
                return False
            if new:
                self._import_new(pool, [hashes[place] for place in new], rows if len(new) == len(rows) else rows[new])
            return True
        finally:
            pool.release(present(pool, prefix))

    def _import_new(self, pool: PagePool, hashes: list[bytes], rows: Tensor) -> None:
        store = self.store_of(pool)
        pages = [pool.allocate() for _ in hashes]
        try:
            metadata = BatchMetadata.of([], [Operation(PageOp.IMPORT, 0, page, store) for page in pages])
            self.importing = self.executor.transfer(metadata, rows)
        except Exception:
            pool.release(pages)
            raise
        for page_hash, page in zip(hashes, pages, strict=True):
            pool.publish(page_hash, page, writes_through=False)


def present(pool: PagePool, hashes: list[bytes]) -> list[int]:
    return [pool.index[page_hash] for page_hash in hashes if page_hash in pool.index]
