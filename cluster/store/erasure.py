"""Removing the copies of deleted rows that SQLite would keep in its files.

`secure_delete` zeroes a row as it is deleted. That leaves the page's older versions in the write-ahead log and, for
about one row in a thousand, a stale copy in the unused part of a page that the row was once moved out of.
"""

import contextlib
import math
import sqlite3
import time
from pathlib import Path

LOCK_SECONDS = 0.1  # Writers wait while the log is emptied, so the wait for a reader, such as a backup, is short.
QUIET_SECONDS = 2.0  # Longer than the time between two renewals of a lease.
MAX_VACUUM_BYTES = 128 << 20  # A write that arrives during a VACUUM waits for its end.
VACUUM_SHARE = 0.02  # The largest fraction of the time that VACUUM may take.


class Erasure:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log_is_stale = self.pages_are_stale = True  # The last process may have been killed after a deletion.
        self.next_vacuum = -math.inf

    def after_deletion(self) -> None:
        self.pages_are_stale = True
        self._empty_log()

    def catch_up(self) -> None:
        """Do what had to wait for a reader, or for a quiet moment."""
        if self.pages_are_stale and time.monotonic() >= self.next_vacuum and self._is_quiet():
            self._vacuum()
        if self.log_is_stale:
            self._empty_log()

    def _is_quiet(self) -> bool:
        """Whether nobody has written lately. The write-ahead log's age covers other replicas' writes too."""
        try:
            return abs(time.time() - Path(f"{self.path.resolve()}-wal").stat().st_mtime) >= QUIET_SECONDS
        except OSError:
            return True

    def _empty_log(self) -> None:
        self.log_is_stale = False  # Cleared first, so that a deletion in another thread can set it again.
        self._run("PRAGMA wal_checkpoint(PASSIVE)")  # This copies most of the log, and holds up no writer.
        if self._run("PRAGMA wal_checkpoint(TRUNCATE)") != [(0, 0, 0)]:
            self.log_is_stale = True

    def _vacuum(self) -> None:
        size = self._run(
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        if size is None:
            return
        self.pages_are_stale = False
        if size[0][0] > MAX_VACUUM_BYTES:
            return
        began = time.monotonic()
        if self._run("VACUUM") is None:
            self.pages_are_stale = True
        self.log_is_stale = True
        self.next_vacuum = began + (time.monotonic() - began) / VACUUM_SHARE

    def _run(self, statement: str) -> list[tuple[int, ...]] | None:
        """Runs a statement, or returns None if it fails, as on a full disk. Commits are safe, so it is no outage."""
        try:
            address = f"{self.path.absolute().as_uri()}?mode=rw"
            with contextlib.closing(sqlite3.connect(address, LOCK_SECONDS, uri=True)) as connection:
                return connection.execute(statement).fetchall()
        except sqlite3.Error:
            return None
