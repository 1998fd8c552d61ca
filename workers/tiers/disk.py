"""The disk tier, which users know as the spill. Any number of processes and servers may share its folder.

Pages are appended to large files, the extents, each after a checksum of its key and its bytes. Evicting a page only
takes it off the index. Space comes back when the emptiest extent is deleted, and its remaining pages are appended anew.
Extents change only within a transaction of the index, so the next writer overwrites whatever a crashed one left.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from latentserve.workers.protocol.startup import StartupError
from latentserve.workers.tiers.disk_index import INDEX_ERRORS, LOOSE, OFFSET_BITS, Entry, Index, reading, writing

INDEX_FILE = "index-2.sqlite"
EXTENT_FILE = re.compile(r"\d{10}\.extent")
LOOSE_FILE = re.compile(r"([0-9a-f]{40})\.page(\.[0-9a-f]{8})?")  # The second suffix marks an unfinished file.
EXTENT_BYTES = 64 << 20
MIN_EXTENTS = 32  # A small cap makes the extents smaller.
LIVE_SHARE = 0.9  # The rest of the cap is for evicted pages, so that an extent is emptier by the time it is deleted.
CHECKSUM_BYTES = 32
INDEX_BYTES_PER_PAGE = 128  # An upper estimate.
MAX_LOST = 1 << 16
FAILURES = (OSError, *INDEX_ERRORS)
log = logging.getLogger(__name__)

Value = bytes | bytearray | memoryview


class Record(NamedTuple):
    """A page on its way into an extent."""

    key: bytes
    checksum: bytes
    value: memoryview
    used: int

    @property
    def size(self) -> int:
        return CHECKSUM_BYTES + self.value.nbytes


class DiskTier:
    """Keeps values under their keys. Any thread may call it, each call blocks, and a failure is a miss."""

    def __init__(self, folder: Path, cap: int) -> None:
        self.folder = folder.absolute()
        self.cap = cap
        self.extent_bytes = min(EXTENT_BYTES, cap // MIN_EXTENTS)
        self.lock = threading.Lock()  # SQLite would make this process's writers poll for their turn.
        self.failing = False
        self.smallest = 0  # The size of the smallest record that was put.
        self.lost: OrderedDict[bytes, int] = OrderedDict()  # When each page that `mark_used` did not find was used.
        make_folder(folder)
        with self._warning_of_failure(), self._writing() as index:
            self._list_loose_files(index)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        found = self._locate(keys)
        return [key in found for key in keys]

    def get(self, keys: Sequence[bytes]) -> list[memoryview | None]:
        """Return each value, or None if it is absent or damaged. A file of the first format comes back whole."""
        entries = self._locate(keys)
        values = {key: self._read(entry) for key, entry in entries.items()}
        if unread := [entries[key] for key, value in values.items() if value is None]:
            with contextlib.suppress(*FAILURES), self._writing() as index:
                self._evict(index, unread)
            moved = self._locate([entry.key for entry in unread])  # A writer may have emptied their extent meanwhile.
            values |= {key: self._read(entry) for key, entry in moved.items()}
        return [values.get(key) for key in keys]

    def put(self, items: Sequence[tuple[bytes, Value]]) -> None:
        """Store pages, with a prefix's start first. A value replaces one of another length, and no other."""
        values = {key: memoryview(value) for key, value in items}
        with self._warning_of_failure(), self._writing() as index:
            times = {key: self.lost.pop(key, used) for key, used in times_of_use(list(values)).items()}
            entries = index.find(list(values))
            kept = [each for each in self._on_disk(entries) if each.size == CHECKSUM_BYTES + values[each.key].nbytes]
            index.set_used(kept, times)
            self._evict(index, list(set(entries) - set(kept)))
            for entry in kept:
                del values[entry.key]
            records = [Record(key, checksum(key, value), value, times[key]) for key, value in values.items()]
            if records:
                self.smallest = min(self.smallest or self.cap, *(record.size for record in records))
                self._append(index, self._make_room(index, records))
                self.failing = False

    def mark_used(self, prefixes: Sequence[Sequence[bytes]]) -> list[bytes]:
        """Mark these pages as lately used, and return those that are gone and worth saving again.

        A prefix's start, which the rest needs, counts as used last. So it is evicted last.
        """
        times = times_of_use([key for prefix in reversed(prefixes) for key in prefix])
        lost: list[bytes] = []
        with self._warning_of_failure(), self._writing() as index:
            entries = self._on_disk(index.find(list(times)))
            index.set_used(entries, times)
            lost = self._worth_saving(times, entries, int(LIVE_SHARE * (self.cap - index.own_bytes())))
            self.lost.update((key, times[key]) for key in lost)
            while len(self.lost) > MAX_LOST:
                self.lost.popitem(last=False)
        return lost[:1] if self.failing else lost  # On a failing disk, one page is enough to test for recovery.

    def _worth_saving(self, keys: Iterable[bytes], present: list[Entry], room: int) -> list[bytes]:
        """Return the missing ones among the first keys that fit. Saving more would only evict these again."""
        sizes = {entry.key: entry.size for entry in present}
        guess = self.smallest or min(sizes.values(), default=0)
        lost = []
        for key in keys:
            room -= sizes.get(key, guess) + INDEX_BYTES_PER_PAGE
            if room >= 0 and key not in sizes:
                lost.append(key)
        return lost

    def _locate(self, keys: Sequence[bytes]) -> dict[bytes, Entry]:
        try:
            with reading(self.folder / INDEX_FILE) as index:
                entries = index.find(keys)
        except FAILURES:
            return {}
        return {entry.key: entry for entry in self._on_disk(entries)}

    def _on_disk(self, entries: list[Entry]) -> list[Entry]:
        """Leave out the pages whose file has been deleted or cut short."""
        size_of = functools.cache(file_size)
        return [entry for entry in entries if entry.offset + entry.size <= size_of(self._path(entry))]

    def _read(self, entry: Entry) -> memoryview | None:
        if entry.extent == LOOSE:  # Its checksum covers what only a rank knows, so `PageKeys.decode` checks it.
            return self._read_bytes(entry)
        record = self._read_record(entry)
        return record.value if record and record.checksum == checksum(entry.key, record.value) else None

    def _read_record(self, entry: Entry) -> Record | None:
        data = self._read_bytes(entry)
        return Record(entry.key, bytes(data[:CHECKSUM_BYTES]), data[CHECKSUM_BYTES:], entry.used) if data else None

    def _read_bytes(self, entry: Entry) -> memoryview | None:
        with contextlib.suppress(OSError), open(self._path(entry), "rb") as file:
            file.seek(entry.offset)
            data = bytearray(entry.size)
            if file.readinto(data) == entry.size:
                return memoryview(data)
        return None

    def _make_room(self, index: Index, records: list[Record]) -> list[Record]:
        """Free space under the cap for as many of the first records as it can hold, and return those."""
        room = self.cap - index.own_bytes()
        live_room = int(LIVE_SHARE * room)
        fitting, needed = [], 0
        for record in records:
            if needed + record.size + INDEX_BYTES_PER_PAGE <= live_room:
                fitting.append(record)
                needed += record.size + INDEX_BYTES_PER_PAGE
        live, _ = index.usage()
        self._evict(index, index.least_recent(live + needed - live_room))
        for number in index.emptiest_extents():
            if index.usage()[1] + needed <= room:
                break
            remaining = [self._read_record(entry) for entry in self._on_disk(index.in_extent(number))]
            index.remove_extent(number)
            Path(self._extent_path(number)).unlink(missing_ok=True)
            self._append(index, [record for record in remaining if record])
        return fitting

    def _append(self, index: Index, records: list[Record]) -> None:
        waiting = deque(records)
        while waiting:
            number, size = index.newest_extent()
            # An extent that was deleted or cut short takes no more pages, as its lost ones would then seem present.
            if number == LOOSE or size >= self.extent_bytes or file_size(self._extent_path(number)) < size:
                number, size = number + 1, 0
            entries: list[Entry] = []
            with open(os.open(self._extent_path(number), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.truncate(file.seek(size))
                while waiting and (size < self.extent_bytes or not entries):
                    record = waiting.popleft()
                    file.writelines([record.checksum, record.value])
                    entries.append(Entry((number << OFFSET_BITS) + size, record.key, record.size, record.used))
                    size += record.size
            index.resize_extent(number, size)
            index.add(entries)

    def _evict(self, index: Index, entries: list[Entry]) -> None:
        index.remove(entries)
        for entry in entries:
            if entry.extent == LOOSE:
                Path(self._path(entry)).unlink(missing_ok=True)

    def _list_loose_files(self, index: Index) -> None:
        """Add the first format's files to the index, where they stay until they are evicted."""
        address = index.free_loose_address()
        for file in os.scandir(self.folder):
            if name := LOOSE_FILE.fullmatch(file.name):
                key = bytes.fromhex(name[1])
                with contextlib.suppress(FileNotFoundError):
                    listed = index.find([key])
                    if name[2] or (listed and listed[0].extent != LOOSE):
                        os.unlink(file)
                    elif not listed:
                        index.add([Entry(address, key, file.stat().st_size, file.stat().st_mtime_ns)])
                        address -= 1

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Index]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # The folder may be deleted at any time.
        with self.lock, writing(self.folder / INDEX_FILE) as index:
            if index.create_tables():
                for name in filter(EXTENT_FILE.fullmatch, os.listdir(self.folder)):  # These have lost their index.
                    (self.folder / name).unlink(missing_ok=True)
                self._list_loose_files(index)
            yield index

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            if not self.failing:
                log.warning("Pages are not being spilled to %s: %s.", self.folder, getattr(error, "strerror", error))
            self.failing = True

    def _path(self, entry: Entry) -> str:
        return f"{self.folder}/{entry.key.hex()}.page" if entry.extent == LOOSE else self._extent_path(entry.extent)

    def _extent_path(self, number: int) -> str:
        return f"{self.folder}/{number:010}.extent"


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"--spill-dir {folder} cannot be made: {error.strerror}.") from error


def times_of_use(keys: list[bytes]) -> dict[bytes, int]:
    """Return a time for each key, once, such that the first is the latest."""
    now = time.time_ns()
    return {key: now - place for place, key in enumerate(dict.fromkeys(keys))}


def checksum(key: bytes, value: memoryview) -> bytes:
    digest = hashlib.sha256(key)
    digest.update(value)
    return digest.digest()


def file_size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0
