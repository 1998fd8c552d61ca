"""Rank 0's transfers of whole pages: to and from the spill, and for the API that reads and edits the cache."""

import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from latentserve.workers.distributed.broadcast import GroupError
from latentserve.workers.engine.sequence import Sequence
from latentserve.workers.executor.executor import Executor, Transferred
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.kv_cache.cache import PageOp
from latentserve.workers.kv_cache.connector import KvConnector
from latentserve.workers.kv_cache.pages import PAGE_SIZE, HashChain, PagePool, pool_for

PIECE_BYTES = 16 << 20
T = TypeVar("T")
log = logging.getLogger(__name__)


class Transfers:
    """Only the engine's thread touches pages. Other threads reach them through `call_between_steps`."""

    def __init__(
        self, pools: list[PagePool], executor: Executor, connector: KvConnector | None, wake: Callable[[], None]
    ) -> None:
        self.pools = pools
        self.executor = executor
        self.connector = connector
        self.wake = wake
        self.piece_pages = max(1, PIECE_BYTES // executor.runner.whole_cache_spec.page_bytes)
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
        if self.connector and self.has_backlog and (not self.writing or self.writing.done()):
            self._spill_piece(self.connector)

    @property
    def has_backlog(self) -> bool:
        return bool(self.has_unspilled or self.used or self.lost)

    @property
    def has_unspilled(self) -> bool:
        return any(pool.unspilled for pool in self.pools)

    def restore(self, chain: HashChain) -> None:
        """Load as much of the prefix as the spill holds. Call this from a thread other than the engine's."""
        if self.connector:
            hashes = chain.reusable(len(chain.tokens))
            self._restore(self.connector, pool_for(self.pools, hashes), hashes)

    def fetch(self, sequence: Sequence) -> bool:
        """Reload pages that were evicted while the sequence waited. Return False while a thread is still reading."""
        assert self.connector
        if self.is_fetching:
            return False
        last, self.fetching = self.fetching, None
        if last and last[0] is sequence and not last[1].result():
            return True
        hashes = sequence.chain.reusable(len(sequence.tokens))
        pool = self.pools[sequence.rank]
        first_absent = next((page_hash for page_hash in hashes if page_hash not in pool.index), None)
        if not (first_absent and self.connector.lookup(first_absent)):
            return True
        reading = self.reader.submit(self._restore, self.connector, pool, hashes)
        reading.add_done_callback(lambda _: self.wake())
        self.fetching = (sequence, reading)
        return False

    @property
    def is_fetching(self) -> bool:
        return bool(self.fetching and not self.fetching[1].done())

    def retire(self, sequence: Sequence) -> None:
        self.used.append(sequence.chain.reusable(sequence.published_pages * PAGE_SIZE))

    def export_pages(self, pages: list[int]) -> Transferred:
        return self.executor.transfer(BatchMetadata.of([], [(PageOp.EXPORT, page, 0) for page in pages]), None)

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
        pages = [pool.allocate() for _ in hashes]
        try:
            metadata = BatchMetadata.of([], [(PageOp.IMPORT, 0, page) for page in pages])
            self.importing = self.executor.transfer(metadata, rows)
        except Exception:
            pool.release(pages)
            raise
        for page_hash, page in zip(hashes, pages, strict=True):
            pool.publish(page_hash, page)
            if spilled:
                del pool.unspilled[page]

    def _restore(self, connector: KvConnector, pool: PagePool, hashes: list[bytes]) -> bool:
        """Load a prefix from the spill. Return False if a lack of room or an error stopped that early."""
        try:
            for count, piece in self._read_pieces(connector, pool, hashes):
                add = functools.partial(self.import_pages, pool, hashes[:count], piece, spilled=True)
                if not self.call_between_steps(add):
                    return False
                if self.importing:  # Otherwise pieces would queue up, and steps would wait for them all.
                    self.importing.wait()
        except Exception as error:
            log.warning("Spilled pages could not be loaded (%r), and will be computed.", error)
            return False
        return True

    def _read_pieces(
        self, connector: KvConnector, pool: PagePool, hashes: list[bytes]
    ) -> Iterator[tuple[int, dict[bytes, Tensor]]]:
        """Read the pages that the pool lacks, in pieces. Yield each with the count of hashes that it reaches."""
        piece: dict[bytes, Tensor] = {}
        for count, page_hash in enumerate(hashes, 1):
            if page_hash in pool.index:
                continue
            if (rows := connector.load(page_hash)) is None:
                break
            piece[page_hash] = rows
            if len(piece) == self.piece_pages:
                yield count, piece
                piece = {}
        if piece:
            yield len(hashes), piece

    def _spill_piece(self, connector: KvConnector) -> None:
        while self.lost:
            page_hash = self.lost.popleft()
            pool_for(self.pools, [page_hash]).spill_again(page_hash)
        pool = max(self.pools, key=lambda pool: len(pool.unspilled))
        pages = [pool.unspilled.popitem(last=False)[0] for _ in range(min(self.piece_pages, len(pool.unspilled)))]
        hashes = [pool.hashes[page] for page in pages]
        used = []
        if not self.has_unspilled:  # Any sooner, a page that is yet to be written would count as lost.
            used = list(self.used)
            self.used.clear()
        rows = None
        try:
            rows = self.export_pages(pages) if pages else None
        except GroupError:
            raise
        except Exception as error:
            log.warning("%d pages could not be spilled (%r).", len(pages), error)
        self.writing = self.writer.submit(self._write, connector, hashes, rows, used)
        self.writing.add_done_callback(lambda _: self.wake() if self.has_backlog else None)

    def _write(
        self, connector: KvConnector, hashes: list[bytes], rows: Transferred | None, used: list[list[bytes]]
    ) -> None:
        """Save pages to the spill and mark prefixes as used. This runs in the writer's thread."""
        if rows:
            for page_hash, page in zip(hashes, rows.wait(), strict=True):
                connector.save(page_hash, page)
        if used:
            self.lost.extend(connector.mark_used(used))


def present(pool: PagePool, hashes: list[bytes]) -> list[int]:
    return [pool.index[page_hash] for page_hash in hashes if page_hash in pool.index]
