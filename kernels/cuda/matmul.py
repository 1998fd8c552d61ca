"""Matmuls in Triton: the tile that experts and quantized layers share.

Weights are dequantized as they are read, and activations are never quantized.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda import four_bits, split_k
from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.cuda.dequantize import Stack, dequantize
from latentserve.kernels.cuda.fp8 import Rows, as_floats, multiply_rounded, rounded
from latentserve.kernels.formats import WeightFormat
from latentserve.kernels.types import Matrices

FEW_ROWS = tl.constexpr(16)
# Quantizing in the matmul saves a launch, but each tile of outputs does it again, which would slow down larger steps.
QUANTIZED_IN_MATMUL = 128


def head_linear(x: Tensor, weights: Matrices, chip: Chip, dtype: torch.dtype | None = None) -> Tensor:
    """Multiply x [tokens, heads, inputs] by each head's matrix, by default into x's dtype. A linear is one head."""
    tokens, heads, _ = x.shape
    out = x.new_empty(tokens, heads, weights.outputs, dtype=dtype)
    strides = x.stride(0), x.stride(1) if heads > 1 else 0
    launch(Rows(x), strides, Stack.of(weights), weights, out, chip)
    return out


def fp8_linear(x: Tensor, weight: Matrices, chip: Chip) -> Tensor:
    """Multiply x [tokens, inputs] by an FP8 matrix, with `x` quantized to FP8 too."""
    out = x.new_empty(len(x), 1, weight.outputs)
    rows = Rows(x) if len(x) <= QUANTIZED_IN_MATMUL else rounded(x)
    launch(rows, (rows.data.stride(0), 0), as_floats(Stack.of(weight)), weight, out, chip)
    return out[:, 0]


def launch(x: Rows, strides: tuple[int, int], stack: Stack, weights: Matrices, out: Tensor, chip: Chip) -> None:
    tokens, heads, outputs = out.shape
    inputs = weights.inputs
    if stack.data.dtype == torch.float8_e4m3fn and x.scales is None and tokens > FEW_ROWS.value:
        # It has FP8's tile, but 16-bit rows in shared memory, which leave room for one stage fewer.
        tiles = tiling(tokens, 1, weights.format, chip, dense=True) | {"num_stages": 3}
    else:
        tiles = tiling(tokens, x.data.element_size(), weights.format, chip, dense=True)
    across = triton.cdiv(outputs, tiles["OUTPUTS"]) * heads
    down = triton.cdiv(tokens, tiles["ROWS"])
    splits, count = split_k.plan(out, across * down, inputs, tiles, chip)
    product[across, down, count](x, *strides, tokens, heads, stack, out, splits, outputs, inputs, **tiles)


def is_packed(format: WeightFormat | None) -> bool:
    return format is not None and not format.e4m3


def tiling(rows: int, itemsize: int, format: WeightFormat | None, chip: Chip, dense: bool = False) -> dict[str, Any]:
    """With few rows for each matrix, the time goes to reading weights, and narrow tiles keep more reads in flight."""
    few = FEW_ROWS.value
    rows = 64 if chip.deterministic else rows
    if rows <= few and itemsize == 2 and four_bits.takes(format):
        # Two warps get `mma.sync` on every chip, and each thread has enough weights to repay a turn of the loop.
        rows, outputs, depth, warps = few, 128, 128, 2
    elif rows <= few:
        rows, outputs, depth, warps = few, 64, min(128, 256 // itemsize), 4  # An FP8 scale covers 128 inputs.
    elif itemsize == 1 and chip.capability != 90:  # Only on Hopper can a thread hold twice these sums with no spill.
        rows, outputs, depth, warps = 64, 128, 128, 8
    elif itemsize == 1 and rows > 128 and dense:  # Each expert would pad its last tile.
        rows, outputs, depth, warps = 128, 128, 128, 8
    else:
        spills_with_4 = chip.capability >= 120 and format is not None and format.codebook is not None
        rows, outputs, depth, warps = 64, 128, 128 // itemsize, 8 if spills_with_4 else 4
    stages = min(4, chip.shared_memory // ((rows + outputs) * depth * itemsize))
    if warps == 2:
        stages = max(3, stages)  # Weights are a quarter of that size.
    shape = {"ROWS": rows, "OUTPUTS": outputs, "DEPTH": depth}
    if warps == 2:
        shape["maxnreg"] = 255  # Otherwise ptxas may spill in order to fit more blocks on a processor.
    return shape | {"FORMAT": format, "HAS_FP8": chip.capability >= 89, "num_stages": stages, "num_warps": warps}


@triton.jit(do_not_specialize=["tokens", "heads"])
def product(
    x: Rows, token_stride: int, head_stride: int, tokens: int, heads: int, stack: Stack, out: tl.tensor,
    splits: split_k.Splits, outputs: int, inputs: int,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr, HAS_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile. Split-K is decided at run time, so that no count of tokens needs a kernel of its own."""
    token = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    head = (tl.program_id(0) % heads).to(tl.int64)
    column = tl.program_id(0) // heads * OUTPUTS + tl.arange(0, OUTPUTS)
    live = token < tokens
    start, stop = split_k.own_inputs(inputs)
    if not stack.data.dtype.element_ty.is_fp8():
        rows = x.data + token * token_stride + head * head_stride
        sums = multiply(rows, live, stack, head, column, start, stop, outputs, inputs, DEPTH, FORMAT, HAS_FP8)
    else:
        sums = multiply_rounded(x, token_stride, token, live, stack, head, column, start, stop, outputs, inputs)
    sums, last = split_k.add_splits(sums, live, splits)
    if last:
        at = out + (token * heads + head)[:, None] * outputs + column[None, :]
        tl.store(at, sums, live[:, None] & (column < outputs)[None, :])


@triton.jit
def multiply(
    rows: tl.tensor, live: tl.tensor, stack: Stack, number: tl.tensor, column: tl.tensor, start: int, stop: int,
    outputs: int, inputs: int, DEPTH: tl.constexpr, FORMAT: tl.constexpr, HAS_FP8: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply rows by matrix `number` over the inputs from `start` to `stop`, into float32 [rows, columns]."""
    if FORMAT is None or FORMAT.e4m3:
        sums = tl.zeros([rows.shape[0], column.shape[0]], tl.float32)
        for first in range(start, stop, DEPTH):
            values = read_values(rows, live, stack, number, first, inputs, DEPTH)
            sums = add_floats(sums, values, stack, number, first, column, outputs, inputs, HAS_FP8)
    else:
        # Weights go on the left, the only side that Hopper's tensor cores take from registers.
        turned = tl.zeros([column.shape[0], rows.shape[0]], tl.float32)
        for first in range(start, stop, DEPTH):
            values = read_values(rows, live, stack, number, first, inputs, DEPTH)
            if four_bits.takes(FORMAT) and values.dtype == tl.bfloat16:
                turned = four_bits.add_tile(
                    turned,
                    values,
                    stack,
                    number,
                    column,
                    first,
                    outputs,
                    inputs,
                    FORMAT,
                    DEPTH,
                    rows.shape[0] == FEW_ROWS,
                )
            else:
                weights = dequantize(stack, number, column, first, outputs, inputs, FORMAT, DEPTH).to(values.dtype)
                turned = tl.dot(weights, values.T, turned, input_precision="ieee")
        sums = turned.T
    return sums


@triton.jit
def read_values(
    rows: tl.tensor, live: tl.tensor, stack: Stack, number: tl.tensor, first: tl.tensor, inputs: int,
    DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    k = first + tl.arange(0, DEPTH)
    inside = k < inputs
    if stack.order is not None:
        k = tl.load(stack.order + number * inputs + k, inside, 0)
    return tl.load(rows[:, None] + k[None, :], live[:, None] & inside[None, :], 0.0)


@triton.jit
def add_floats(
    sums: tl.tensor, values: tl.tensor, stack: Stack, number: tl.tensor, first: tl.tensor, column: tl.tensor,
    outputs: int, inputs: int, HAS_FP8: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add one K tile of plain or FP8 weights. Its depth divides 128, so it has one scale per column."""
    k = first + tl.arange(0, values.shape[1])
    at = stack.data + number * outputs * inputs + column[None, :] * inputs + k[:, None]
    weights = tl.load(at, (column < outputs)[None, :] & (k < inputs)[:, None], 0)
    if stack.scales is None:
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    else:
        block = number * tl.cdiv(inputs, 128) + first // 128
        scale = tl.load(stack.scales + block * outputs + column, column < outputs, 0.0)
        if HAS_FP8:
            wide = weights.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:  # Moved to a float16's positions, the bits give the value divided by 256.
            bits = weights.to(tl.uint16)
            wide, scale = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True), scale * 256
        sums += tl.dot(values, wide.to(values.dtype), input_precision="ieee") * scale[None, :]
    return sums


@triton.jit
def store(tile: tl.tensor, out: tl.tensor, places: tl.tensor, live: tl.tensor, width: int) -> None:
    """out[places] = tile, in this program's columns."""
    column = tl.program_id(0) * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + places[:, None] * width + column, tile, live[:, None] & (column < width))
