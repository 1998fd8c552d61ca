"""Reusable pages on disk, a file each. Any number of groups and servers may share the folder."""

import contextlib
import hashlib
import logging
import os
import re
import secrets
import time
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from latentserve.workers.messages import StartupError

VERSION = 1
OURS = re.compile(r"[0-9a-f]{40}\.page(\.[0-9a-f]{8})?")  # With the second suffix while it is being written.
SLACK = 0.1  # Of the cap. This much is written between two looks at the whole folder.
log = logging.getLogger(__name__)


class Spill:
    def __init__(self, folder: Path, cap: int, weights: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.folder, self.cap, self.shape, self.dtype = folder, cap, shape, dtype
        self.identity = f"{VERSION} {weights} {dtype} {shape}".encode()
        self.room, self.failing = 0, False  # `room` is the bytes that may be written before the next look.
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"--spill-dir {folder} cannot be made: {error.strerror}.") from error

    def read(self, name: bytes) -> Tensor | None:
        """None for a page that is absent, damaged or anything but this one."""
        try:
            tensors = load(self._path(name).read_bytes())
            rows = tensors["rows"]
            if (rows.shape, rows.dtype) == (self.shape, self.dtype) and tensors["check"].tolist() == self._check(
                name, rows
            ):
                self.touch(name)
                return rows
        except OSError:
            return None
        except (SafetensorError, KeyError, ValueError):
            pass
        with contextlib.suppress(OSError):
            self._path(name).unlink()  # So that a good one can take its place.
        return None

    def touch(self, name: bytes) -> None:
        """Mark a page as lately used. The system's own stamp is too coarse to order them."""
        with contextlib.suppress(OSError):
            os.utime(self._path(name), ns=(time.time_ns(),) * 2)

    def write(self, name: bytes, rows: Tensor) -> None:
        """For one thread alone."""
        if self.read(name) is not None:
            return
        data = save({"rows": rows, "check": torch.tensor(self._check(name, rows), dtype=torch.uint8)})
        draft = Path(f"{self._path(name)}.{secrets.token_hex(4)}")
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # It may be deleted at any time.
            if self.room < len(data) <= self.cap:
                self._evict(max(len(data), int(self.cap * SLACK)))
            if len(data) <= self.room:
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(data)
                draft.replace(self._path(name))
                self.room, self.failing = self.room - len(data), False
        except OSError as error:
            if not self.failing:
                log.warning("Pages are not being spilled to %s: %s.", self.folder, error.strerror)
            self.failing = True
            with contextlib.suppress(OSError):
                draft.unlink()

    def _evict(self, room: int) -> None:
        """The least recently used first, until there is that much room under the cap."""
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
        self.room = room

    def _path(self, name: bytes) -> Path:
        return self.folder / f"{hashlib.blake2b(self.identity + name, digest_size=20).hexdigest()}.page"

    def _check(self, name: bytes, rows: Tensor) -> list[int]:
        return list(hashlib.sha256(self.identity + name + rows.view(torch.uint8).numpy().tobytes()).digest())
