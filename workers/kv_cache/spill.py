"""Reusable pages on disk, a file each. Any number of groups and servers may share the folder."""

import contextlib
import hashlib
import itertools
import logging
import os
import re
import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from latentserve.workers.kv_cache.page_bytes import join_buffers, split_buffers
from latentserve.workers.kv_cache.spec import CacheSpec, Store
from latentserve.workers.protocol.startup import StartupError

VERSION = 1
OURS = re.compile(r"[0-9a-f]{40}\.page(\.[0-9a-f]{8})?")  # A file has the second suffix while it is written.
SLACK = 0.1  # This share of the cap is written between two scans of the whole folder.
MAX_KNOWN = 1 << 18  # Pages that are remembered as being here.
STORED_NAMES = {"kv": "rows"}  # In a file, any other buffer has its own name.
log = logging.getLogger(__name__)


@dataclass(slots=True)
class Room:
    """The bytes that may be written to a folder before its next scan. Pages and snapshots draw on the same ones."""

    left: int = 0


def open_spills(folder: Path, cap: int, weights: str, specs: dict[Store, CacheSpec]) -> dict[Store, "Spill"]:
    room = Room()
    spills = {Store.PAGES: Spill(folder, cap, room, weights, specs[Store.PAGES])}
    if specs[Store.STATES].buffers:  # A snapshot depends on how the pages before it were rounded.
        spills[Store.STATES] = Spill(folder, cap, room, spills[Store.PAGES].identity.decode(), specs[Store.STATES])
    return spills


class Spill:
    """A `KvConnector` that keeps pages in a folder. With a spec of fixed states, it keeps their snapshots."""

    def __init__(self, folder: Path, cap: int, room: Room, weights: str, spec: CacheSpec) -> None:
        self.folder = folder
        self.cap = cap
        self.spec = spec
        layouts = " ".join(f"torch.{buffer.dtype} {buffer.page_shape}" for buffer in spec.buffers.values())
        if any(buffer.dtype != spec.dtype for buffer in spec.buffers.values()):
            layouts += f" from {spec.dtype}"
        layouts += "".join(f" {buffer.readers}" for buffer in spec.buffers.values() if buffer.readers)
        self.identity = f"{VERSION} {weights} {layouts}".encode()
        self.room = room
        self.failing = False
        file_bytes = len(self._encode(b"", torch.zeros(spec.page_bytes, dtype=torch.uint8)))
        self.headroom = max(file_bytes, int(cap * SLACK))  # The bytes that a scan frees.
        self.survivors = max(0, cap - self.headroom) // file_bytes  # This many of the newest pages survive a scan.
        self.lost: dict[bytes, int] = {}  # When each page that `mark_used` did not find was used.
        self.known: OrderedDict[bytes, None] = OrderedDict()  # Pages recently seen on disk. A lookup does no I/O.
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"--spill-dir {folder} cannot be made: {error.strerror}.") from error

    def lookup(self, page_hash: bytes) -> bool:
        return page_hash in self.known

    def load(self, page_hash: bytes) -> Tensor | None:
        """Return a page's bytes, or None if its file is absent, damaged or holds another page."""
        rows = self._read(page_hash)
        if rows is None:
            self.known.pop(page_hash, None)
        else:
            self._remember(page_hash)
        return rows

    def mark_used(self, prefixes: list[list[bytes]]) -> list[bytes]:
        """A prefix is marked from its end to its start, so that its start, which the rest needs, is evicted last."""
        lost: dict[bytes, int | None] = {}  # In order of use; None for a page that is there.
        for prefix in prefixes:
            for page_hash in reversed(prefix):
                now = time.time_ns()
                lost.pop(page_hash, None)
                lost[page_hash] = None if self._touch(page_hash, now) else now
        # Saving more would only evict these again. On a failing disk, one page is enough to test for recovery.
        latest = itertools.islice(reversed(lost.items()), self.survivors)
        self.lost = {page_hash: used for page_hash, used in latest if used}
        return list(self.lost)[:1] if self.failing else list(self.lost)

    def save(self, page_hash: bytes, rows: Tensor) -> None:
        if self.load(page_hash) is not None:
            return
        data = self._encode(page_hash, rows)
        temporary = Path(f"{self._path(page_hash)}.{secrets.token_hex(4)}")
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # The folder may be deleted at any time.
            if self.room.left < len(data) <= self.cap:
                self._evict(self.headroom)
            if len(data) <= self.room.left:
                with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(data)
                temporary.replace(self._path(page_hash))
                used = self.lost.pop(page_hash, time.time_ns())  # A lost page keeps its prefix's time of use.
                self._touch(page_hash, used)
                self._remember(page_hash)
                self.room.left -= len(data)
                self.failing = False
        except OSError as error:
            if not self.failing:
                log.warning("Pages are not being spilled to %s: %s.", self.folder, error.strerror)
            self.failing = True
            with contextlib.suppress(OSError):
                temporary.unlink()

    def _read(self, page_hash: bytes) -> Tensor | None:
        try:
            tensors = load(self._path(page_hash).read_bytes())
            rows = join_buffers(tensors[STORED_NAMES.get(name, name)] for name in self.spec.buffers)
            if rows.shape == (self.spec.page_bytes,) and tensors["check"].tolist() == self._checksum(page_hash, rows):
                self._touch(page_hash, time.time_ns())
                return rows
        except OSError:
            return None
        except (SafetensorError, KeyError, ValueError, IndexError, RuntimeError):
            pass
        with contextlib.suppress(OSError):
            self._path(page_hash).unlink()  # This lets a good file take its place.
        return None

    def _remember(self, page_hash: bytes) -> None:
        self.known.pop(page_hash, None)
        self.known[page_hash] = None
        if len(self.known) > MAX_KNOWN:
            self.known.popitem(last=False)

    def _touch(self, page_hash: bytes, used: int) -> bool:
        """Set the file's time, as the system's own is too coarse to order pages. Return False if it is missing."""
        try:
            os.utime(self._path(page_hash), ns=(used, used))
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    def _evict(self, room: int) -> None:
        """Delete the least recently used files until there are `room` bytes under the cap."""
        files = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if OURS.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        excess = sum(size for _, size, _ in files) + room - self.cap
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            Path(path).unlink(missing_ok=True)
            excess -= size
        self.room.left = room

    def _path(self, page_hash: bytes) -> Path:
        return self.folder / f"{hashlib.blake2b(self.identity + page_hash, digest_size=20).hexdigest()}.page"

    def _encode(self, page_hash: bytes, rows: Tensor) -> bytes:
        tensors = {STORED_NAMES.get(name, name): part.clone() for name, part in split_buffers(self.spec, rows).items()}
        return save(tensors | {"check": torch.tensor(self._checksum(page_hash, rows), dtype=torch.uint8)})

    def _checksum(self, page_hash: bytes, rows: Tensor) -> list[int]:
        return list(hashlib.sha256(self.identity + page_hash + rows.numpy().tobytes()).digest())
