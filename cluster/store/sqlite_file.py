"""SQLite's file, and what can happen to it while it is open."""

import contextlib
import resource
import shutil
import stat
from pathlib import Path

import sqlalchemy as sa

from latentserve.cluster.store.erasure import Erasure
from latentserve.cluster.store.records import Records

LOG_BYTES = 8 << 20  # The write-ahead log holds about 4 MiB, and then one more transaction.
SIZES = (
    "SELECT page_count * page_size, freelist_count * page_size"
    " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)


class SqliteFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "store.sqlite"
        self.opened: tuple[int, int] | None = None  # The identity of the file that connections hold.
        self.erasure = Erasure(self.path)

    @property
    def identity(self) -> tuple[int, int] | None:
        try:
            found = self.path.stat()
        except FileNotFoundError:
            return None
        return found.st_dev, found.st_ino

    @property
    def replaced(self) -> bool:
        """Whether the file was deleted or replaced. Open connections would write to the old one, and lose it all."""
        return self.opened is not None and self.opened != self.identity

    def has_room(self, size: int, records: Records) -> bool:
        """Whether `size` more bytes fit, with some to spare. On a full disk SQLite could not even delete rows."""
        total, unused = records.execute(sa.text(SIZES)).one()
        growth = max(0, size - unused)
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if limit != resource.RLIM_INFINITY and total + growth > limit:
            return False
        in_log = max(0, total - self.path.stat().st_size)  # These pages have yet to reach the file.
        return in_log + growth + min(size, LOG_BYTES) <= shutil.disk_usage(self.path).free

    def make_private(self) -> None:
        """Creates the file, or makes it private if it exists. SQLite gives new companion files the file's mode."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        target = self.path.resolve()
        with contextlib.suppress(FileExistsError):
            target.touch(0o600, exist_ok=False)  # To open and close one that exists would drop this process's locks.
        for suffix in ("", "-wal", "-shm", "-journal"):
            file = Path(f"{target}{suffix}")
            with contextlib.suppress(OSError):  # It is absent, another user's, or on a read-only disk.
                file.chmod(file.stat().st_mode & stat.S_IRWXU)

    def unlock_companions(self) -> None:
        """Makes the -wal and -shm files writable once the database is. SQLite gave them its read-only mode."""
        for suffix in ("-wal", "-shm"):
            companion = Path(f"{self.path}{suffix}")
            with contextlib.suppress(OSError):
                mode = companion.stat().st_mode
                if self.path.stat().st_mode & ~mode & stat.S_IWUSR:
                    companion.chmod(mode | stat.S_IWUSR)
