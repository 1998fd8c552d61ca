"""Memory for the kernels' results. The C library maps each large one afresh, and the system then clears every page."""

import math
import mmap
import weakref

import torch
from torch import Tensor

from latentserve.kernels.cpu.panels import huge_pages

MAPPED_BYTES = 32 << 20  # glibc keeps no freed block of this size.


class Results:
    """Keeps as many large blocks as were ever in use at once. A block is free when the last tensor on it is gone."""

    def __init__(self) -> None:
        self.free: list[mmap.mmap] = []

    def new(self, *shape: int) -> Tensor:
        """Return an uninitialised float32 tensor."""
        size = 4 * math.prod(shape)
        if size < MAPPED_BYTES:
            return torch.empty(shape)
        block = self._take(size)
        loan = memoryview(block)[:size]  # The result and all its views refer to this, so it dies when they do.
        weakref.finalize(loan, self.free.append, block).atexit = False
        return torch.frombuffer(loan, dtype=torch.float32).view(shape)

    def _take(self, size: int) -> mmap.mmap:
        """Take the smallest block that fits. If small results took large blocks, every block would end up large."""
        if fitting := [block for block in self.free if len(block) >= size]:
            self.free.remove(block := min(fitting, key=len))
            return block
        if self.free:
            self.free.remove(max(self.free, key=len))
        return huge_pages(size)
