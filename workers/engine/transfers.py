"""Rank 0's transfers of pages and snapshots: to and from the spill, and for the API that reads and edits the cache."""

import functools
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from latentserve.workers.distributed.broadcast import GroupError
from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.engine.sequence import Sequence
from latentserve.workers.executor.executor import Executor, Transferred
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.kv_cache.cache import Operation, PageOp
from latentserve.workers.kv_cache.connector import KvConnector
from latentserve.workers.kv_cache.pages import PAGE_SIZE, HashChain, PagePool, pool_for
from latentserve.workers.kv_cache.spec import Store

PIECE_BYTES = 16 << 20
T = TypeVar("T")
log = logging.getLogger(__name__)


class Piece(NamedTuple):
    """The arguments of one import."""

    pool: PagePool
    prefix: list[bytes]
    rows: dict[bytes, Tensor]


class Transfers:
    """Only the engine's thread touches pages. Other threads reach them through `call_between_steps`."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        connectors: Mapping[Store, KvConnector],
        wake: Callable[[], None],
    ) -> None:
        self.pools = scheduler.pools
        self.state_pools = scheduler.state_pools
        self.executor = executor
        self.connectors = connectors
        self.wake = wake
        self.piece_pages = max(1, PIECE_BYTES // max(1, executor.runner.whole_specs[Store.PAGES].page_bytes))
        self.importing: Transferred | None = None  # The latest import.
        self.calls: SimpleQueue[tuple[Callable[[], Any], Future]] = SimpleQueue()
        self.writer = ThreadPoolExecutor(1, "spill")
        self.writing: Future | None = None
        self.reader = ThreadPoolExecutor(1, "fetch")
        self.fetching: tuple[Sequence, Future[bool]] | None = None
        self.used: deque[list[bytes]] = deque(maxlen=256)  # Prefixes that are not yet marked as used in the spill.
        self.lost: deque[bytes] = deque()  # The writer adds the pages of those prefixes whose files are gone.

    def call_between_steps(self, call: Callable[[], T]) -> T:
        """From another thread: have the engine's thread call this, and wait for the result."""
        result: Future[T] = Future()
        self.calls.put((call, result))
        self.wake()
        return result.result()

    @torch.inference_mode()
    def run_pending(self) -> None:
        """Between steps: run the calls, and hand the writer its next piece if it is free."""
        while not self.calls.empty():
            call, result = self.calls.get()
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)
                if isinstance(error, GroupError):
                    raise
        if self.connectors and self.has_backlog and (not self.writing or self.writing.done()):
            self._spill_piece()

    @property
    def has_backlog(self) -> bool:
        return bool(self.has_unspilled or self.used or self.lost)

    @property
    def has_unspilled(self) -> bool:
        return any(pool.unspilled for pool in self.pools + self.state_pools)

    def restore(self, chain: HashChain) -> None:
        """Load as much of the prefix as the spill holds. Call this from a thread other than the engine's."""
        if self.connectors:
            hashes = chain.reusable(len(chain.tokens))
            self._restore(pool_for(self.pools, hashes), hashes, len(chain.tokens))

    def fetch(self, sequence: Sequence) -> bool:
        """Reload pages that were evicted while the sequence waited. Return False while a thread is still reading."""
        if self.is_fetching:
            return False
        last, self.fetching = self.fetching, None
        if last and last[0] is sequence and not last[1].result():
            return True
        hashes = sequence.chain.reusable(len(sequence.tokens))
        pool = self.pools[sequence.rank]
        first_absent = next((page_hash for page_hash in hashes if page_hash not in pool.index), None)
        snapshots = self._absent_snapshots(pool, hashes, len(sequence.tokens))
        has_pages = first_absent and self.connectors[Store.PAGES].lookup(first_absent)
        if not (has_pages or any(self.connectors[Store.STATES].lookup(prefix) for prefix in snapshots)):
            return True
        reading = self.reader.submit(self._restore, pool, hashes, len(sequence.tokens))
        reading.add_done_callback(lambda _: self.wake())
        self.fetching = (sequence, reading)
        return False

    @property
    def is_fetching(self) -> bool:
        return bool(self.fetching and not self.fetching[1].done())

    def retire(self, sequence: Sequence) -> None:
        self.used.append(sequence.chain.reusable(sequence.published_pages * PAGE_SIZE))

    def export_pages(self, pages: list[int], store: Store = Store.PAGES) -> Transferred:
        operations = [Operation(PageOp.EXPORT, page, 0, store) for page in pages]
        return self.executor.transfer(BatchMetadata.of([], operations), None)

    def import_pages(
        self, pool: PagePool, prefix: list[bytes], rows: dict[bytes, Tensor], spilled: bool = False
    ) -> bool:
        """Add the pages in `rows` to the prefix of these hashes. False if live requests leave no room."""
        new = [page_hash for page_hash in rows if page_hash not in pool.index]
        pool.acquire(present(pool, prefix))  # Otherwise the new pages might evict the prefix.
        try:
            if len(new) > pool.free:
                return False
            if new:
                self._import_new(pool, new, torch.stack([rows[page_hash] for page_hash in new]), spilled)
            return True
        finally:
            pool.release(present(pool, prefix))

    def _import_new(self, pool: PagePool, hashes: list[bytes], rows: Tensor, spilled: bool) -> None:
        store = self._store_of(pool)
        pages = [pool.allocate() for _ in hashes]
        try:
            metadata = BatchMetadata.of([], [Operation(PageOp.IMPORT, 0, page, store) for page in pages])
            self.importing = self.executor.transfer(metadata, rows)
        except Exception:
            pool.release(pages)
            raise
        for page_hash, page in zip(hashes, pages, strict=True):
            pool.publish(page_hash, page, spills=not spilled)

    def _store_of(self, pool: PagePool) -> Store:
        return Store.STATES if pool in self.state_pools else Store.PAGES

    def _restore(self, pool: PagePool, hashes: list[bytes], tokens: int) -> bool:
        """Load a prefix from the spill. Return False if a lack of room or an error stopped that early."""
        try:
            for piece in itertools.chain(self._read_pages(pool, hashes), self._read_snapshot(pool, hashes, tokens)):
                if not self.call_between_steps(functools.partial(self.import_pages, *piece, spilled=True)):
                    return False
                if self.importing:  # Otherwise pieces would queue up, and steps would wait for them all.
                    self.importing.wait()
        except Exception as error:
            log.warning("Spilled pages could not be loaded (%r), and will be computed.", error)
            return False
        return True

    def _read_pages(self, pool: PagePool, hashes: list[bytes]) -> Iterator[Piece]:
        """Read the pages that the pool lacks."""
        piece: dict[bytes, Tensor] = {}
        for count, page_hash in enumerate(hashes, 1):
            if page_hash in pool.index:
                continue
            if (rows := self.connectors[Store.PAGES].load(page_hash)) is None:
                break
            piece[page_hash] = rows
            if len(piece) == self.piece_pages:
                yield Piece(pool, hashes[:count], piece)
                piece = {}
        if piece:
            yield Piece(pool, hashes, piece)

    def _read_snapshot(self, pool: PagePool, hashes: list[bytes], tokens: int) -> Iterator[Piece]:
        """Read the prefix's last snapshot, unless it is in memory."""
        for prefix in self._absent_snapshots(pool, hashes, tokens):
            if (state := self.connectors[Store.STATES].load(prefix)) is not None:
                yield Piece(self.state_pools[self.pools.index(pool)], [prefix], {prefix: state})
                return

    def _absent_snapshots(self, pool: PagePool, hashes: list[bytes], tokens: int) -> Iterator[bytes]:
        """Yield the hashes at which a snapshot would lengthen the hit of a prompt of this many tokens, last first."""
        if self.state_pools:
            in_memory = self.state_pools[self.pools.index(pool)].index
            usable = min(len(pool.find(hashes)), (tokens - 1) // PAGE_SIZE)
            yield from itertools.takewhile(lambda prefix: prefix not in in_memory, reversed(hashes[:usable]))

    def _spill_piece(self) -> None:
        while self.lost:
            page_hash = self.lost.popleft()
            pool_for(self.pools, [page_hash]).spill_again(page_hash)
        pool = max(self.pools + self.state_pools, key=lambda pool: len(pool.unspilled) / pool.count)
        store = self._store_of(pool)
        count = min(self.piece_pages if store is Store.PAGES else 1, len(pool.unspilled))
        pages = [pool.unspilled.popitem(last=False)[0] for _ in range(count)]
        hashes = [pool.hashes[page] for page in pages]
        used = []
        if not self.has_unspilled:  # Any sooner, a page that is yet to be written would count as lost.
            used = list(self.used)
            self.used.clear()
        rows = None
        try:
            rows = self.export_pages(pages, store) if pages else None
        except GroupError:
            raise
        except Exception as error:
            log.warning("%d pages could not be spilled (%r).", len(pages), error)
        self.writing = self.writer.submit(self._write, store, hashes, rows, used)
        self.writing.add_done_callback(lambda _: self.wake() if self.has_backlog else None)

    def _write(self, store: Store, hashes: list[bytes], rows: Transferred | None, used: list[list[bytes]]) -> None:
        """Save pages to the spill and mark prefixes as used. This runs in the writer's thread."""
        if rows:
            for page_hash, page in zip(hashes, rows.wait(), strict=True):
                self.connectors[store].save(page_hash, page)
        if used:
            self.lost.extend(self.connectors[Store.PAGES].mark_used(used))


def present(pool: PagePool, hashes: list[bytes]) -> list[int]:
    return [pool.index[page_hash] for page_hash in hashes if page_hash in pool.index]
