"""A name for a checkpoint's content, the same on every machine and for any count of ranks."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout

from latentserve.kernels.folders import cache_folder

SAMPLES, SAMPLE_BYTES = 256, 1024
THREADS = 16
READ_BYTES = 1 << 20
READS_PER_TICK = 256
TICK_SECONDS = 5
SETTLED_SECONDS = 2  # Timestamps are coarse, so a file that is younger than this could change and keep its stamp.
SHA256 = re.compile("[0-9a-f]{64}")


def fingerprint(config: dict, files: list[Path], thorough: bool, progress: Callable[[int], object]) -> str:
    """Hash the checkpoint, every byte of it if `thorough`. Samples can miss a fine-tune, so they prove no equality."""
    digests = whole_digests(files, progress) if thorough else list(map(sampled, files))
    return hashlib.sha256(json.dumps([config, digests], sort_keys=True).encode()).hexdigest()[:32]


def sampled(path: Path) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        pieces = [os.pread(file.fileno(), SAMPLE_BYTES, size * number // SAMPLES) for number in range(SAMPLES)]
    return hashlib.sha256(b"".join(pieces)).hexdigest()


def stamp(path: Path) -> str:
    """Return a string that changes when the file may have changed: by a write, a rename or a redirected link."""
    stat = path.stat()
    return f"{path.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def whole_digests(files: list[Path], progress: Callable[[int], object]) -> list[str]:
    """Each file's SHA-256. `progress` is given a count that rises while the work goes on."""
    ticks = itertools.count(1)

    def digest(path: Path) -> str:
        return digest_from_hub(path) or remembered_digest(path, lambda: progress(next(ticks)))

    with ThreadPoolExecutor(THREADS, "fingerprint") as threads:
        return list(threads.map(digest, files))


def digest_from_hub(path: Path) -> str | None:
    """Return the SHA-256 that the hub's client recorded for a large file, unless the file was written to since."""
    blob = path.resolve()
    if path.is_symlink() and SHA256.fullmatch(blob.name) and "blobs" in blob.parts:
        return blob.name if blob.stat().st_mtime_ns <= path.lstat().st_ctime_ns else None
    for folder in path.parents[:2]:  # Look for the folder of `hf download --local-dir`. A split GGUF is one level down.
        record = folder / ".cache/huggingface/download" / f"{path.relative_to(folder)}.metadata"
        with contextlib.suppress(OSError, ValueError):
            _commit, digest, downloaded = record.read_text().split()
            if SHA256.fullmatch(digest) and max(path.stat().st_ctime, path.lstat().st_ctime) <= float(downloaded):
                return digest
    return None


def remembered_digest(path: Path, tick: Callable[[], object]) -> str:
    """Return the file's SHA-256. One process on a machine computes it, and others reuse it until the file changes."""
    note = cache_folder() / "digests" / hashlib.sha256(os.fsencode(stamp(path))).hexdigest()
    is_settled = abs(time.time() - path.stat().st_ctime) > SETTLED_SECONDS
    while is_settled:
        try:
            with FileLock(f"{note}.lock", TICK_SECONDS):
                if not (note.exists() and SHA256.fullmatch(note.read_text())):
                    note.write_text(read_digest(path, tick))
                return note.read_text()
        except Timeout:
            tick()
        except OSError:  # The cache's disk may be full or read-only.
            break
    return read_digest(path, tick)


def read_digest(path: Path, tick: Callable[[], object]) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for number, data in enumerate(iter(lambda: file.read(READ_BYTES), b"")):
            digest.update(data)
            if number % READS_PER_TICK == 0:
                tick()
    return digest.hexdigest()
