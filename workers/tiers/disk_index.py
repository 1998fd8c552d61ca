"""The disk tier's index, in SQLite: where each page lies, and when it was last used.

A page's address is its extent's number and its offset in one integer. Rows are stored in that order, so marking a
prefix as used rewrites few of the index's blocks. The journal is the rollback kind, since WAL needs every server that
shares the folder to be on one host.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

OFFSET_BITS = 32
LOOSE = -1  # The number of the extent that stands for the first format's files, which hold a page each.
BUSY_SECONDS = 5.0  # How long a call waits for another server's transaction.
KEYS_PER_QUERY = 900
MAX_EVICTED = 1 << 18  # In one transaction. A cap that was lowered by much is reached over several.
INDEX_ERRORS = (sqlite3.Error, TypeError, ValueError, OverflowError)  # A damaged index may hold any value.
DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)
SCHEMA = (
    "CREATE TABLE pages (address INTEGER PRIMARY KEY, key BLOB UNIQUE, size INTEGER, used INTEGER)",
    "CREATE INDEX by_use ON pages (used)",
    "CREATE TABLE extents (number INTEGER PRIMARY KEY, size INTEGER, live INTEGER)",
    f"INSERT INTO extents VALUES ({LOOSE}, 0, 0)",
    f"""CREATE TRIGGER added AFTER INSERT ON pages BEGIN
        UPDATE extents SET live = live + new.size WHERE number = new.address >> {OFFSET_BITS}; END""",
    f"""CREATE TRIGGER removed AFTER DELETE ON pages BEGIN
        UPDATE extents SET live = live - old.size WHERE number = old.address >> {OFFSET_BITS}; END""",
)


class Entry(NamedTuple):
    address: int
    key: bytes
    size: int
    used: int

    @property
    def extent(self) -> int:
        return self.address >> OFFSET_BITS

    @property
    def offset(self) -> int:
        return 0 if self.extent == LOOSE else self.address % (1 << OFFSET_BITS)


class Index:
    """One connection to the index. Each call on the tier opens its own, as the folder may be deleted at any time."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    def create_tables(self) -> bool:
        """Return whether the index is new."""
        if self.database.execute("SELECT 1 FROM sqlite_master").fetchone():
            return False
        for statement in SCHEMA:
            self.database.execute(statement)
        return True

    def find(self, keys: Sequence[bytes]) -> list[Entry]:
        entries: list[Entry] = []
        for start in range(0, len(keys), KEYS_PER_QUERY):
            part = keys[start : start + KEYS_PER_QUERY]
            entries += self._select(f"WHERE key IN ({','.join('?' * len(part))})", *part)
        return entries

    def in_extent(self, number: int) -> list[Entry]:
        first = number << OFFSET_BITS
        return list(self._select("WHERE address >= ? AND address < ?", first, first + (1 << OFFSET_BITS)))

    def least_recent(self, size: int) -> list[Entry]:
        """Return the least recently used pages, as many as take up `size` bytes."""
        entries = []
        for entry in self._select("ORDER BY used LIMIT ?", MAX_EVICTED):
            if size <= 0:
                break
            entries.append(entry)
            size -= entry.size
        return entries

    def add(self, entries: Iterable[Entry]) -> None:
        self.database.executemany("INSERT INTO pages VALUES (?, ?, ?, ?)", entries)

    def remove(self, entries: Iterable[Entry]) -> None:
        self.database.executemany("DELETE FROM pages WHERE address = ? AND key = ?", (each[:2] for each in entries))

    def set_used(self, entries: Iterable[Entry], times: dict[bytes, int]) -> None:
        rows = ((times[entry.key], entry.address) for entry in entries)
        self.database.executemany("UPDATE pages SET used = ? WHERE address = ?", rows)

    def free_loose_address(self) -> int:
        """Return the highest of the addresses that lie below those of all the loose files."""
        return int(self.database.execute("SELECT min(0, ifnull(min(address), 0)) - 1 FROM pages").fetchone()[0])

    def newest_extent(self) -> tuple[int, int]:
        """Return its number and its size."""
        number, size = self.database.execute("SELECT number, size FROM extents ORDER BY number DESC").fetchone()
        return number, size

    def emptiest_extents(self) -> list[int]:
        """Return the extents that have evicted pages, starting with the largest share of those."""
        query = "SELECT number FROM extents WHERE live < size ORDER BY 1.0 * live / size"
        return [number for (number,) in self.database.execute(query)]

    def resize_extent(self, number: int, size: int) -> None:
        query = "INSERT INTO extents VALUES (?, ?, 0) ON CONFLICT (number) DO UPDATE SET size = excluded.size"
        self.database.execute(query, (number, size))

    def remove_extent(self, number: int) -> None:
        self.remove(self.in_extent(number))
        self.database.execute("DELETE FROM extents WHERE number = ?", (number,))

    def usage(self) -> tuple[int, int]:
        """Return the bytes of the pages that it lists, and those of the files that hold them."""
        live, stored = self.database.execute("SELECT sum(live), sum(max(size, live)) FROM extents").fetchone()
        return live, stored

    def own_bytes(self) -> int:
        query = "SELECT (page_count - freelist_count) * page_size"
        query += " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        return int(self.database.execute(query).fetchone()[0])

    def _select(self, clause: str, *values: object) -> Iterator[Entry]:
        for address, key, size, used in self.database.execute(f"SELECT * FROM pages {clause}", values):
            yield Entry(address, key, max(0, int(size)), used)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Index]:
    """Open the index. A reader waits only while a writer commits."""
    database = sqlite3.connect(f"{path.as_uri()}?mode=rw", BUSY_SECONDS, isolation_level=None, uri=True)
    with contextlib.closing(database):
        yield Index(database)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Index]:
    """Open a transaction, which excludes every other writer of the folder. A damaged index is deleted."""
    with contextlib.suppress(FileExistsError):  # SQLite would let other users read it.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    try:
        with reading(path) as index:
            if not path.stat().st_size:
                index.database.execute("PRAGMA auto_vacuum = FULL")
            index.database.execute("PRAGMA synchronous = NORMAL")
            index.database.execute("PRAGMA cache_spill = OFF")  # That would lock readers out before the commit.
            index.database.execute("BEGIN IMMEDIATE")
            yield index
            index.database.commit()
    except INDEX_ERRORS as error:
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in DAMAGE:
            path.unlink(missing_ok=True)
        raise
