"""Where latentserve keeps its files."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def cache_folder() -> Path:
    """Where latentserve keeps what it can make again."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "latentserve")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def creating_folder(target: Path) -> Iterator[Path]:
    """An empty folder to fill, which then becomes `target` in one step, unless another process has made that first."""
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
