"""Weights as the C kernels read them: in panels of a few outputs, which are streamed from end to end."""

import contextlib
import ctypes
import itertools
import math
import mmap
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.cpu import narrow
from latentserve.kernels.formats import FP8, WeightFormat
from latentserve.kernels.quantized import Quantized, Weight, map_rows

NARROW = torch.int16  # The dtype that narrowed bf16 is held in.
LAYOUTS = {torch.float32: 0, torch.bfloat16: 1, FP8: 2, NARROW: 3}  # As in vector.h.
FP8_AS_BF16 = 6  # The layout of FP8 where activations may be rounded.
CHUNK = 32  # The inputs of a bf16 panel are padded to a multiple of this, as in codec.h.
FP8_SCALE_FACTOR = 2.0**80  # `tile_fp8` says why.
PANELS_AT_ONCE = 64  # This bounds the copies that packing makes.


class Packer:
    """Allocates stacks, and packs those of floats and of FP8."""

    def __init__(self, native: ctypes.CDLL, pool: int) -> None:
        self.native = native
        self.pool = pool
        self.numbers = itertools.count()
        self.stacks: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # In the order of their allocation.
        self.reusable: deque[Tensor] = deque()

    def reuse(self, stacks: Iterable[Tensor]) -> None:
        """Hand these stacks out again, in the order in which they were first allocated."""
        wanted = set(map(id, stacks))
        self.reusable = deque(stack for stack in self.stacks.values() if id(stack) in wanted)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.reusable and (self.reusable[0].shape, self.reusable[0].dtype) == (shape, dtype):
            return self.reusable.popleft()
        self.reusable.clear()  # The order is lost.
        self.stacks[next(self.numbers)] = stack = huge_empty(shape, dtype)
        return stack

    def pack(
        self, matrices: Iterable[Weight], count: int, outputs: int, inputs: int, kind: WeightFormat | torch.dtype,
        may_narrow: bool,
    ) -> Tensor:  # fmt: skip
        """Returns [count, panels, ..., width]."""
        width = self.native.panel_width()
        panels = -(-outputs // width)
        if isinstance(kind, WeightFormat):
            assert kind == FP8
            data = self.empty((count, panels, FP8.blocks(inputs), FP8.block + 4, width), torch.uint8)
            for piece in pieces(data, matrices):
                fill_fp8(*piece)
            return data
        # A stack arrives one matrix at a time, so packing could not start again if one of them failed to narrow.
        if may_narrow and kind == torch.bfloat16 and count == 1 and inputs and inputs % CHUNK == 0:
            matrices = list(matrices)
            data = self.empty((1, panels, narrow.length(inputs), width), NARROW)
            if all(self._fill_narrow(*piece) for piece in pieces(data, matrices)):
                return data
        padding = -inputs % CHUNK if kind == torch.bfloat16 else 0
        data = self.empty((count, panels, inputs + padding, width), kind)
        for target, rows in pieces(data, matrices):
            self._fill(target, rows[0::2], rows[1::2])
        return data

    def pack_pairs(self, pairs: Iterable[tuple[Any, Any]], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Pack the rows of each pair in alternation, with no copy between. `shape` is the result's."""
        data = self.empty(shape, dtype)
        for panels, pair in zip(data, pairs, strict=True):
            self._fill(panels, *pair)
        return data

    def _fill_narrow(self, panels: Tensor, rows: Tensor) -> bool:
        wide = torch.empty(len(panels), rows.shape[1], panels.shape[2], dtype=torch.bfloat16)
        self._fill(wide, rows[0::2], rows[1::2])
        return narrow.fill(panels, wide)

    def _fill(self, panels: Tensor, evens: Tensor, odds: Tensor) -> None:
        """panels: [panels, inputs, width]. The C code trusts the sizes, so they are checked here."""
        count, inputs, width = panels.shape
        evens, odds = (as_lanes(rows, inputs, panels.dtype) for rows in (evens, odds))
        if evens.stride() != odds.stride():
            evens, odds = evens.contiguous(), odds.contiguous()
        assert evens.shape == odds.shape == (count * width // 2, inputs)
        stride, lanes = (length * panels.itemsize // 4 for length in (evens.stride(0), inputs))
        self.native.fill_panels(self.pool, evens.data_ptr(), odds.data_ptr(), stride, count, lanes, panels.data_ptr())


def as_lanes(rows: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
    """Pad the rows to `inputs`, and copy them unless each is a run of whole 32-bit lanes."""
    rows = rows.to(dtype)
    if inputs == rows.shape[1] and rows.stride(1) == 1 and (rows.data_ptr() | rows.stride(0) * rows.itemsize) % 4 == 0:
        return rows
    return F.pad(rows, (0, inputs - rows.shape[1])).contiguous()


def pieces(data: Tensor, matrices: Iterable[Weight]) -> Iterator[tuple[Tensor, Any]]:
    """Yield a few panels at a time, with the rows that go into them."""
    width = data.shape[-1]

    def pad(rows: Tensor) -> Tensor:
        missing = -len(rows) % width
        return F.pad(rows, (0, 0, 0, missing)) if missing else rows

    for panels, matrix in zip(data, matrices, strict=True):
        for first in range(0, len(panels), PANELS_AT_ONCE):
            end = first + PANELS_AT_ONCE
            yield panels[first:end], map_rows(pad, matrix[first * width : end * width])


def fill_fp8(panels: Tensor, rows: Quantized) -> None:
    """panels: [panels, blocks, 4 + 128, width], in bytes, as `tile_fp8` reads them."""
    count, blocks, _, width = panels.shape
    scales = (rows.scales * FP8_SCALE_FACTOR).reshape(count, width // 2, 2, blocks).permute(0, 3, 2, 1)
    panels[:, :, :4] = scales.flatten().view(torch.uint8).view(count, blocks, 4, width)
    codes = F.pad(rows.codes, (0, -rows.shape[1] % FP8.block))
    codes = codes.reshape(count, width // 2, 2, blocks, FP8.block // 2, 2)
    panels[:, :, 4:] = codes.permute(0, 3, 4, 1, 5, 2).reshape(count, blocks, FP8.block, width)


def huge_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(huge_pages(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def huge_pages(size: int) -> mmap.mmap:
    """Ask for huge pages where the system has them: streaming weights through small ones thrashes the TLB."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
