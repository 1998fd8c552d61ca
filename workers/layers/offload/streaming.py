"""Runs a long step's routed experts on the device, as they pass through two buffers on their way from host memory.

The host waits for no result of such a step, so it runs ahead of the device. It is therefore copying a layer's experts
into one buffer while the device still computes the layer before from the other.
"""

import math

import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import Fence
from latentserve.workers.layers.offload.upload import Gated, Uploader, piece_size

ALIGNMENT = 256  # Each part starts as a tensor of its own would.
PADDING = 16 * ALIGNMENT  # This is enough to align every part of two stacks.


class Buffer:
    """Device memory for a group of experts. Layers may differ in format, so each has its own views of it."""

    def __init__(self, uploader: Uploader, layers: list[Gated], group: int) -> None:
        size = group * max(map(uploader.expert_bytes, layers)) + PADDING
        self.memory = torch.empty(size, dtype=torch.uint8, device=uploader.device)
        self.views = {id(layer[1]): self._views(uploader, layer, group) for layer in layers}
        self.unused = Fence(uploader.device)

    def _views(self, uploader: Uploader, layer: Gated, group: int) -> Gated:
        end = 0

        def take(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            nonlocal end
            start = end + -end % ALIGNMENT
            end = start + math.prod(shape) * dtype.itemsize
            return self.memory[start:end].view(dtype).view(shape)

        return uploader.new_stacks(layer, group, take)


class ExpertStream:
    def __init__(self, kernels: Kernels, uploader: Uploader, layers: list[Gated], most: int) -> None:
        """A buffer has room for `most` experts. A layer that has more goes through in equal groups."""
        self.kernels = kernels
        self.uploader = uploader
        count = max(down.count for _, down in layers)
        self.group = math.ceil(count / math.ceil(count / most))
        self.buffers = [Buffer(uploader, layers, self.group) for _ in range(2)]
        self.threshold = 1  # The fewest tokens that are worth the copies.

    def begin_step(self) -> None:
        """Let no copy overtake what was queued between steps, such as waking from a sleep."""
        for buffer in self.buffers:
            buffer.unused = Fence(self.kernels.device)

    def moe(self, x: Tensor, experts: Tensor, weights: Tensor, layer: Gated, warming_up: bool = False) -> Tensor:
        """Return `Kernels.moe` in float32. A warm-up needs the same kernels and memory, but only a few experts."""
        count = min(self.group, piece_size(layer[1])) if warming_up else layer[1].count
        experts = experts.masked_fill(experts >= count, -1)  # The last group may not fill its buffer.
        out = torch.zeros_like(x, dtype=torch.float32)
        for first in range(0, count, self.group):
            self.buffers.reverse()
            buffer = self.buffers[0]
            views = buffer.views[id(layer[1])]
            self.uploader.copy(layer, range(first, min(count, first + self.group)), views, 0, buffer.unused)
            out += self.kernels.plain_moe(x, experts - first, weights, *views)
            buffer.unused = Fence(self.kernels.device)
        return out
