"""Collectives within one CPU host, through a file that every rank maps."""

import ctypes
import mmap
import os
import secrets
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from latentserve.workers.distributed.broadcast import GroupError
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.distributed.rendezvous import Rendezvous


class SharedMemory(Collectives):
    name = "shared memory"

    def __init__(self, native: ctypes.CDLL, memory: mmap.mmap, members: Rendezvous, deadline: float) -> None:
        super().__init__(members.rank, members.size, deadline)
        self.first = members.first
        self.native = native
        self.timeout = ctypes.c_double(deadline)  # A tape keeps this very object, so its replays see a change.
        self.memory = torch.frombuffer(memory, dtype=torch.uint8)
        native.exchange.errcheck = self._check  # This way a replayed call is checked too.

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        self._exchange(x, x, add=True)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        out = x.new_empty(self.size, *x.shape)
        self._exchange(x, out)
        return out

    def gather(self, x: Tensor) -> Tensor | None:
        x = x.contiguous()
        out = None if self.rank else x.new_empty(self.size, *x.shape)
        self._exchange(x, out)
        return out

    def _set_timeout(self, seconds: float) -> None:
        self.timeout.value = seconds

    def _exchange(self, x: Tensor, out: Tensor | None, add: bool = False) -> None:
        target = None if out is None else out.data_ptr()
        self.native.exchange(
            self.memory.data_ptr(), self.rank, self.size, x.data_ptr(), x.nbytes, add, target, self.timeout
        )

    def _check(self, late: Any, *_: Any) -> Any:
        if late >= 0:
            raise GroupError(f"Rank {self.first + late} did not join a collective within {self.deadline:g} s.")


def map_on_all_ranks(rendezvous: Rendezvous, length: int) -> mmap.mmap | None:
    """Map one file in every rank, or in none. A rank on another host cannot find the file, which reveals that case."""
    is_leader = rendezvous.rank == 0
    path = Path("/dev/shm", f"latentserve-{secrets.token_hex(8)}")
    memory = map_file(path, length, create=True) if length and is_leader else None
    offered = Path(rendezvous.all_gather("file", path)[0])
    if length and not is_leader:
        memory = map_file(offered, length, create=False)
    mapped = rendezvous.all_gather("mapped", "yes" if memory else "no")
    if is_leader:
        path.unlink(missing_ok=True)  # The memory now lasts exactly as long as the ranks do.
    return None if "no" in mapped else memory


def map_file(path: Path, length: int, create: bool) -> mmap.mmap | None:
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL if create else os.O_RDWR
    try:
        with open(os.open(path, flags, 0o600), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, length)  # A full /dev/shm fails here, not later with SIGBUS.
            return mmap.mmap(file.fileno(), length)
    except OSError:
        return None
