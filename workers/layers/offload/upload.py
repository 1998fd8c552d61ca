"""Copies experts from host memory to the device, which converts them. The host keeps them only in its own layout."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from latentserve.kernels import stacks
from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.cpu.unpack import unpack
from latentserve.kernels.quantized import Quantized, codebook_entries
from latentserve.kernels.transfer import Fence, SideStream, host_empty, upload
from latentserve.kernels.types import Matrices

PIECE_WEIGHTS = 1 << 26  # One copy has this many weights at most, or else one matrix.
ROW_BYTES = 16 << 10  # The kernels' threads stage a piece in rows this long. One thread would not keep PCIe busy.
SCRATCH_BYTES = 5  # About what converting a piece allocates for each of its weights.

Gated = tuple[Matrices, Matrices]  # A layer's stacks: gate and up, and down.
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Lane:
    """Pinned memory for one piece, and the stream that copies and converts it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.staging = host_empty((size,), device)
        self.stream = SideStream(device)
        self.copied = Fence(device)


class Uploader:
    """Pieces take turns in two lanes, so that one is copied while the other is converted and staged again."""

    def __init__(self, kernels: CpuKernels, device: torch.device, layers: list[Gated]) -> None:
        self.kernels = kernels
        self.device = device
        self.width = kernels.native.panel_width()
        pieces = [(host, piece_size(host)) for layer in layers for host in layer]
        size = max(host.data[:count].nbytes for host, count in pieces)
        self.lanes = itertools.cycle([Lane(size, device), Lane(size, device)])
        self.scratch_bytes = 2 * SCRATCH_BYTES * max(count * host.outputs * host.inputs for host, count in pieces)

    def expert_bytes(self, layer: Gated) -> int:
        """The size of one expert on the device."""
        parts = [part for host in layer for part in self._shapes(host).values()]
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)

    def new_stacks(self, layer: Gated, count: int, allocate: Allocate) -> Gated:
        """Make room on the device for `count` of a layer's experts."""

        def new_stack(host: Matrices) -> Matrices:
            parts = {name: allocate((count, *shape), dtype) for name, (shape, dtype) in self._shapes(host).items()}
            if host.format and host.format.codebook:
                parts["codebook"] = codebook_entries(host.format.codebook, self.device)
            return dataclasses.replace(host, data=parts.pop("codes"), count=count, parts=parts)

        return new_stack(layer[0]), new_stack(layer[1])

    def copy(self, layer: Gated, experts: range, targets: Gated, slot: int, unused: Fence) -> None:
        """Fill the targets from `slot` on, once the device has passed `unused`. Work that is queued next sees them."""
        written = {}
        for host, target in zip(layer, targets, strict=True):
            for start in range(0, len(experts), size := piece_size(host)):
                lane = next(self.lanes)
                piece = experts[start : start + size]
                written[lane] = self._copy_piece(lane, host, piece, target, slot + start, unused)
        for fence in written.values():
            fence.hold_stream()

    def _copy_piece(
        self, lane: Lane, host: Matrices, experts: range, target: Matrices, slot: int, unused: Fence
    ) -> Fence:
        panels = host.data[experts.start : experts.stop].flatten(0, 1)
        staged = lane.staging[: panels.nbytes].view(panels.dtype).view(panels.shape)
        row_bytes = math.gcd(panels.nbytes, ROW_BYTES)
        rows = torch.arange(panels.nbytes // row_bytes, dtype=torch.int32)
        lane.copied.wait()
        self.kernels.copy_rows(panels, rows, staged.view(torch.uint8).view(1, -1, row_bytes), rows)
        with lane.stream.current():
            arrived = staged.to(self.device, non_blocking=True)
            lane.copied = Fence(self.device)
            parts = self._convert(host, arrived.unflatten(0, (len(experts), -1)))
            if "order" in host.parts:
                parts["order"] = upload(host.parts["order"][experts.start : experts.stop], self.device)
            unused.hold_stream()
            for name, part in parts.items():
                (target.data if name == "codes" else target.parts[name])[slot : slot + len(experts)].copy_(part)
            return Fence(self.device)

    def _convert(self, host: Matrices, panels: Tensor) -> dict[str, Tensor]:
        """Turn [matrices, panels, ...] into the parts of a stack, as `Kernels.pack` makes them."""
        rows = unpack(panels.flatten(0, 1), host.format, host.inputs, self.width)
        parts = stacks.compact(rows, panels.device) if isinstance(rows, Quantized) else {"codes": rows}
        parts = {name: part.unflatten(0, (len(panels), -1))[:, : host.outputs] for name, part in parts.items()}
        return {name: part if name in stacks.BY_ROW else part.mT for name, part in parts.items()}

    def _shapes(self, host: Matrices) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Find the shape and the dtype of each part of one matrix, by converting its first panel."""
        shapes = {name: (tuple(part.shape[1:]), part.dtype) for name, part in host.parts.items()}
        for name, part in self._convert(host, host.data[:1, :1]).items():
            shape = (host.outputs, part.shape[2]) if name in stacks.BY_ROW else (part.shape[1], host.outputs)
            shapes[name] = shape, part.dtype
        return shapes


def piece_size(host: Matrices) -> int:
    """How many matrices of this stack are copied at a time."""
    return min(host.count, max(1, PIECE_WEIGHTS // (host.outputs * host.inputs)))
