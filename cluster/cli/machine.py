"""Fits the command to a locked-down machine, before any library has read the environment."""

import contextlib
import os
import pwd
import resource
import tempfile
from pathlib import Path

from latentserve.cluster.serve.embedded import private_folder
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.startup import StartupError

MIN_OPEN_FILES = 256
NO_HOME = "/nonexistent"  # This is Debian's name for the home of a user who has none.


def settle_user() -> None:
    """Copes with a container's user that has no passwd entry, and with `sudo -u` in a folder it cannot enter."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        os.environ.setdefault("USER", str(os.getuid()))
        os.environ.setdefault("HOME", NO_HOME)
    with contextlib.suppress(OSError):
        if os.access(os.getcwd(), os.X_OK):
            return
    os.chdir("/")


def prepare_machine(settings: Settings) -> list[str]:
    """Prepares limits and folders. Returns notes for the user about anything that is not in its usual place."""
    raise_open_file_limit()
    settle_temporary_folder()
    if not (settings.address or settings.database_url or can_write(settings.data_folder)):
        raise StartupError(
            f"Cannot write to {settings.data_folder}, where conversations are kept; "
            "give a folder that can be written as --data-dir, or a --database-url."
        )
    notes = settle_cache()
    if not can_write(Path.home()):  # The GPU's compilers keep their results there, whatever XDG_CACHE_HOME says.
        for name in ("TRITON_HOME", "FLASHINFER_WORKSPACE_BASE"):
            os.environ.setdefault(name, str(cache_home() / "latentserve"))
    return notes


def raise_open_file_limit() -> None:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < MIN_OPEN_FILES:
        raise StartupError(
            f"A process may open only {limit} files; raise that to 8192 or more, "
            "with `ulimit -n`, systemd's LimitNOFILE or Docker's --ulimit nofile."
        )
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit if limit < 0 else min(limit, 2**20), limit))


def settle_temporary_folder() -> None:
    """Sets TMPDIR to a writable folder. Python skips a TMPDIR that cannot be written, but compilers do not."""
    try:
        os.environ["TMPDIR"] = tempfile.gettempdir()
    except FileNotFoundError as error:
        raise StartupError("No temporary folder can be written; set TMPDIR to one that can.") from error


def settle_cache() -> list[str]:
    """Moves the cache if it is read-only or noexec, since kernels are compiled into it and loaded from it."""
    usual = cache_home()
    is_writable = can_write(usual / "latentserve")
    if is_writable and can_execute(usual / "latentserve"):
        return []
    spare = private_folder() / "cache"
    if is_writable and not can_execute(spare):
        return []  # Nothing would be gained. If kernels do not load, they say why.
    if can_write(usual / "huggingface") or os.path.isdir(usual / "huggingface"):
        os.environ.setdefault("HF_HOME", str(usual / "huggingface"))  # The models that are there stay in use.
    os.environ["XDG_CACHE_HOME"] = str(spare)
    fault = "is mounted noexec" if is_writable else "cannot be written"
    return [f"{usual} {fault}, so the cache is in {spare}; set XDG_CACHE_HOME to keep it in a lasting place."]


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def can_write(folder: Path) -> bool:
    """Whether the folder can be written, or created if it is missing."""
    found = nearest_existing(folder)
    return os.path.isdir(found) and os.access(found, os.W_OK | os.X_OK)


def can_execute(folder: Path) -> bool:
    return not os.statvfs(nearest_existing(folder)).f_flag & os.ST_NOEXEC


def nearest_existing(path: Path) -> Path:
    return next(each for each in [path, *path.absolute().parents] if os.path.exists(each))
