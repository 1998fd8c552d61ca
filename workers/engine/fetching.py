"""Brings prefixes from the tiers into the group's cache. Each fetch has a thread, so none waits for another."""

import contextlib
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from latentserve.workers.engine.transfers import PIECE_BYTES, Transfers
from latentserve.workers.kv_cache.connector import KvConnector, Loaded
from latentserve.workers.kv_cache.pages import PAGE_SIZE, PagePool
from latentserve.workers.kv_cache.spec import Store

READERS = 8  # The pieces that may be on their way at once, and so be imported between two steps.
MAX_KEYS = 512  # In one lookup.
log = logging.getLogger(__name__)


class Source:
    """What all of a group's fetches share."""

    def __init__(self, connector: KvConnector, transfers: Transfers) -> None:
        self.connector = connector
        self.transfers = transfers
        self.readers = threading.Semaphore(READERS)


class Fetch:
    """Loads one prefix into a pool. It holds no page, so it may be cancelled at any time."""

    def __init__(self, source: Source, pool: PagePool, hashes: list[bytes], piece_bytes: int = PIECE_BYTES) -> None:
        self.source = source
        self.pool = pool
        self.hashes = hashes
        self.piece_pages = min(MAX_KEYS, source.transfers.pages_in(piece_bytes))
        self.tokens: Counter[str] = Counter()  # Those that it has imported, by tier.
        self.cancelled = threading.Event()
        self.is_done = False
        self.began = time.monotonic()
        self.waited = 0.0  # Seconds in finished calls to the tiers.
        self.asked_at: float | None = None  # When the call that is under way began.

    @property
    def seconds_in_tiers(self) -> float:
        """This leaves out waits for a step to end, which a recomputation would have too."""
        asked_at = self.asked_at
        return self.waited + (time.monotonic() - asked_at if asked_at else 0.0)

    @property
    def pages_held(self) -> int:
        return len(self.pool.find(self.hashes))

    def start(self, work: Callable[[], object]) -> None:
        def run_and_wake() -> None:
            self.run(work)
            self.source.transfers.wake()

        threading.Thread(target=run_and_wake, name="fetch", daemon=True).start()

    def run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            log.warning("Cached pages could not be loaded (%r), and will be computed.", error)
        self.is_done = True

    def load_all(self) -> None:
        while self.load_pieces(READERS):
            pass
        self.load_snapshot()

    def load_pieces(self, most: int) -> bool:
        """Load the next pages that the pool lacks, and import them between two steps. Return False if none came."""
        absent = (page_hash for page_hash in self.hashes if page_hash not in self.pool.index)
        wanted = list(itertools.islice(absent, min(MAX_KEYS, most * self.piece_pages)))
        found = self._contains(Store.PAGES, wanted)
        wanted = wanted[: found.index(False)] if False in found else wanted
        return bool(wanted) and self._load(self.pool, self.hashes, wanted)

    def load_snapshot(self, earliest: int = 0) -> bool:
        """Load the last snapshot that the pool has the pages for. Return whether it now has one from that page on."""
        transfers = self.source.transfers
        if not transfers.state_pools:
            return True
        states = transfers.state_pools[transfers.pools.index(self.pool)]
        places = self.hashes[earliest : self.pages_held][::-1]
        absent = list(itertools.takewhile(lambda prefix: prefix not in states.index, places))
        for first in range(0, len(absent), MAX_KEYS):
            batch = absent[first : first + MAX_KEYS]
            for prefix in itertools.compress(batch, self._contains(Store.STATES, batch)):
                if self._load(states, [prefix], [prefix]):
                    return True
        return len(absent) < len(places)

    def _contains(self, store: Store, hashes: list[bytes]) -> list[bool]:
        if self.cancelled.is_set() or not hashes:
            return [False] * len(hashes)
        with self._timed():
            return self.source.connector.contains(store, hashes)

    def _load(self, pool: PagePool, prefix: list[bytes], hashes: list[bytes]) -> bool:
        transfers = self.source.transfers

        def add_pieces() -> bool:
            return all(transfers.import_pages(pool, prefix, piece, loaded.rows) for piece, loaded in pieces)

        with contextlib.ExitStack() as readers:
            pieces = list(self._read(pool, hashes, readers))
            if self.cancelled.is_set():
                return False
            if not pieces:
                return hashes[0] in pool.index  # Another fetch may have brought them.
            if not transfers.call_between_steps(add_pieces):
                self.cancelled.set()  # There is no room.
                return False
            if transfers.importing:  # Otherwise pieces would queue up in a pipeline, and steps would wait for them all.
                transfers.importing.wait()
        if pool is self.pool:  # The engine's thread may be reading the old counter.
            self.tokens = sum((Counter(loaded.tiers * PAGE_SIZE) for _, loaded in pieces), self.tokens)
        return True

    def _read(
        self, pool: PagePool, hashes: list[bytes], readers: contextlib.ExitStack
    ) -> Iterator[tuple[list[bytes], Loaded]]:
        """Read pieces for as long as a reader is free. Only the first piece waits for one."""
        for first in range(0, len(hashes), self.piece_pages):
            if not self.source.readers.acquire(blocking=not first):
                return
            readers.callback(self.source.readers.release)
            piece = [each for each in hashes[first : first + self.piece_pages] if each not in pool.index]
            if self.cancelled.is_set() or not piece:
                return
            with self._timed():
                loaded = self.source.connector.load(self.source.transfers.store_of(pool), piece)
            if loaded:
                yield piece[: len(loaded.rows)], loaded
            if not loaded or len(loaded.rows) < len(piece):
                return

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        self.asked_at = began = time.monotonic()
        try:
            yield
        finally:
            self.asked_at = None
            self.waited += time.monotonic() - began
