"""Weights as the C kernels read them: in panels of a few outputs, which are streamed from end to end."""

import contextlib
import math
import mmap
from collections.abc import Iterable, Iterator
from typing import Any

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
MAPPED_BYTES = 32 << 20  # glibc keeps no freed block of this size.


def pack(
    matrices: Iterable[Weight], count: int, outputs: int, inputs: int, kind: WeightFormat | torch.dtype, width: int,
    may_narrow: bool = True,
) -> Tensor:  # fmt: skip
    """Returns [count, panels, ..., width]."""
    panels = -(-outputs // width)
    if isinstance(kind, WeightFormat):
        assert kind == FP8
        data = huge_empty((count, panels, FP8.blocks(inputs), FP8.block + 4, width), torch.uint8)
        for piece in pieces(data, matrices):
            fill_fp8(*piece)
        return data
    # A stack arrives one matrix at a time, so packing could not start again if one of them failed to narrow.
    if may_narrow and kind == torch.bfloat16 and count == 1 and inputs and inputs % CHUNK == 0:
        matrices = list(matrices)
        data = huge_empty((1, panels, narrow.length(inputs), width), NARROW)
        if all(fill_narrow(*piece) for piece in pieces(data, matrices)):
            return data
    padding = -inputs % CHUNK if kind == torch.bfloat16 else 0
    data = huge_empty((count, panels, inputs + padding, width), kind)
    for piece in pieces(data, matrices):
        fill(*piece)
    return data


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


def fill_narrow(panels: Tensor, rows: Tensor) -> bool:
    wide = torch.empty(len(panels), rows.shape[1], panels.shape[2], dtype=torch.bfloat16)
    fill(wide, rows)
    return narrow.fill(panels, wide)


def fill(panels: Tensor, rows: Tensor) -> None:
    """panels: [panels, inputs, width]. A vector of the even columns comes before one of the odd columns."""
    count, inputs, width = panels.shape
    if inputs > rows.shape[1] or rows.storage_offset() % 2:  # The copy starts at a whole lane.
        rows = F.pad(rows, (0, inputs - rows.shape[1]))
    # A lane has 32 bits, so in bf16 it holds two neighbouring inputs.
    lanes = rows.to(panels.dtype).flatten().contiguous().view(torch.int32)
    ordered = lanes.view(count, width // 2, 2, inputs * panels.itemsize // 4).permute(0, 3, 2, 1)
    panels.view(torch.int32).view(ordered.shape).copy_(ordered)


def fill_fp8(panels: Tensor, rows: Quantized) -> None:
    """panels: [panels, blocks, 4 + 128, width], in bytes, as `tile_fp8` reads them."""
    count, blocks, _, width = panels.shape
    scales = (rows.scales * FP8_SCALE_FACTOR).reshape(count, width // 2, 2, blocks).permute(0, 3, 2, 1)
    panels[:, :, :4] = scales.flatten().view(torch.uint8).view(count, blocks, 4, width)
    codes = F.pad(rows.codes, (0, -rows.shape[1] % FP8.block))
    codes = codes.reshape(count, width // 2, 2, blocks, FP8.block // 2, 2)
    panels[:, :, 4:] = codes.permute(0, 3, 4, 1, 5, 2).reshape(count, blocks, FP8.block, width)


def huge_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Ask for huge pages where the system has them: streaming weights through small ones thrashes the TLB."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def new_result(*shape: int) -> Tensor:
    """Allocate a kernel's float32 result. The C library maps a large one afresh, so it would fault on every page."""
    return huge_empty(shape, torch.float32) if 4 * math.prod(shape) >= MAPPED_BYTES else torch.empty(shape)
