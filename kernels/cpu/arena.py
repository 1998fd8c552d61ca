"""Memory for a tape's intermediate tensors, so that each layer uses what the one before it has finished with."""

import weakref
from collections import defaultdict

import torch
from torch import Tensor


class Arena:
    """A block is free once the last tensor on it is gone. A replay keeps the order of uses, so sharing stays safe."""

    def __init__(self) -> None:
        self.blocks: dict[int, Tensor] = {}  # By address.
        self.free: defaultdict[int, list[Tensor]] = defaultdict(list)  # By size in bytes.

    def lend(self, like: Tensor) -> Tensor:
        """An uninitialised tensor with the same shape, strides and dtype."""
        size = like.untyped_storage().nbytes()
        if not size:
            return like
        free = self.free[size]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self.blocks[block.data_ptr()] = block
        loan = block.numpy()  # The lent tensor and all its views refer to this array, so it dies when they do.
        weakref.finalize(loan, free.append, block).atexit = False
        return laid_out(torch.from_numpy(loan), like)

    def alias(self, tensor: Tensor) -> Tensor:
        """Return a tensor on the same memory that does not keep the block from being freed."""
        block = self.blocks.get(tensor.untyped_storage().data_ptr())
        return tensor if block is None else laid_out(block, tensor)


def laid_out(memory: Tensor, like: Tensor) -> Tensor:
    return memory.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())
