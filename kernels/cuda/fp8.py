"""Matmuls whose activations are quantized to FP8 too, so that they run on the FP8 tensor cores."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda.cache_rows import IS_COMPILED
from latentserve.kernels.cuda.dequantize import Stack

BLOCK = tl.constexpr(128)  # Inputs that share a scale, as the weights' do.
BLOCKS_AT_ONCE = 8


class Rows(NamedTuple):
    """A matmul's activations, as one argument of a kernel."""

    data: Any  # The name `values` is taken: in compiled code it is the list inside the tuple.
    scales: Any = None  # [rows, blocks], if the data is FP8.


def rounded(x: Tensor) -> Rows:
    """Quantize x [rows, inputs] to FP8, with a scale for each block."""
    blocks = triton.cdiv(x.shape[1], BLOCK.value)
    rows = Rows(x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(len(x), blocks, dtype=torch.float32))
    quantize_rows[len(x), triton.cdiv(blocks, BLOCKS_AT_ONCE)](x, x.stride(0), rows, x.shape[1], BLOCKS_AT_ONCE)
    return rows


def as_floats(stack: Stack) -> Stack:
    """View the weights as FP8. Tensor cores then read them straight from shared memory, which a cast would prevent."""
    return stack._replace(data=stack.data.view(torch.float8_e4m3fn))


@triton.jit
def quantize_blocks(blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return blocks [count, BLOCK] in FP8, and their scales."""
    values = blocks.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / 448
    values *= (1 / scale)[:, None]
    if not IS_COMPILED:  # The interpreter's cast rounds wrongly, so round to four significant bits, with ties to even.
        bits = values.to(tl.int32, bitcast=True)
        values = ((bits + 0x7FFFF + (bits >> 20 & 1)) & -0x100000).to(tl.float32, bitcast=True)
    return values.to(tl.float8e4nv), scale


@triton.jit
def quantize_rows(x: tl.tensor, stride: int, rows: Rows, inputs: int, BLOCKS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    k = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values, scale = quantize_blocks(tl.load(x + row * stride + k, k < inputs, 0.0))
    tl.store(rows.data + row * inputs + k, values, k < inputs)
    blocks = tl.cdiv(inputs, BLOCK)
    tl.store(rows.scales + row * blocks + block, scale, block < blocks)


@triton.jit
def multiply_rounded(
    x: Rows, stride: int, row: tl.tensor, live: tl.tensor, stack: Stack, number: tl.tensor, column: tl.tensor,
    start: int, stop: int, outputs: int, inputs: int,
) -> tl.tensor:  # fmt: skip
    """Return float32 [rows, columns]. Blocks are summed outside the tensor cores, whose sums keep only 14 bits."""
    sums = tl.zeros([row.shape[0], column.shape[0]], tl.float32)
    blocks = tl.cdiv(inputs, BLOCK)
    inside = column < outputs
    for first in range(start, stop, BLOCK):
        k = first + tl.arange(0, BLOCK)
        block = first // BLOCK
        values = tl.load(x.data + row[:, None] * stride + k[None, :], live[:, None] & (k < inputs)[None, :], 0.0)
        at = stack.data + number * outputs * inputs + column[None, :] * inputs + k[:, None]
        weights = tl.load(at, inside[None, :] & (k < inputs)[:, None], 0.0)
        if x.scales is None:
            values, row_scale = quantize_blocks(values)
        else:
            row_scale = tl.load(x.scales + row * blocks + block, live, 0.0)
        column_scale = tl.load(stack.scales + (number * blocks + block) * outputs + column, inside, 0.0)
        sums += tl.dot(values, weights) * row_scale[:, None] * column_scale[None, :]
    return sums
