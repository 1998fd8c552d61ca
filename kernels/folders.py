"""Where latentserve keeps its files."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def cache_folder() -> Path:
    """Return the folder for files that latentserve can make again."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "latentserve")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def creating_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder to fill, and then rename it to `target`, unless another process has made that first."""
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        unfinished = Path(scratch, target.name)
        unfinished.mkdir()
        yield unfinished
        try:
            unfinished.rename(target)
        except OSError:
            if not target.exists():
                raise
