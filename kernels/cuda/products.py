"""Matrix products in Triton: the tile that experts and FP8 layers share.

FP8 weights are widened as they are read, and activations are never quantised.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.types import Matrices


def linear(x: Tensor, weight: Matrices, chip: Chip) -> Tensor:
    out, tiles = x.new_empty(len(x), weight.outputs), tiling(len(x), x.element_size(), chip)
    if tiles["ROWS"] == 16 and weight.outputs < 64 * chip.processors:
        tiles["OUTPUTS"] = 16  # So that every processor has some to read.
    product[triton.cdiv(weight.outputs, tiles["OUTPUTS"]), triton.cdiv(len(x), tiles["ROWS"])](
        x, x.stride(0), len(x), weight.data, weight.parts["scales"], out, weight.outputs, weight.inputs, **tiles
    )
    return out


def tiling(rows: int, itemsize: int, chip: Chip) -> dict[str, Any]:
    """With few rows for each matrix, the time goes to reading weights, and narrow tiles keep more reads in flight."""
    rows, outputs, depth = (16, 64, 256 // itemsize) if rows <= 16 else (64, 128, 128 // itemsize)
    stages = min(4, chip.shared_memory // ((rows + outputs) * depth * itemsize))
    return {"ROWS": rows, "OUTPUTS": outputs, "DEPTH": depth, "HAS_FP8": chip.capability >= 89, "num_stages": stages}


@triton.jit(do_not_specialize=["tokens"])
def product(
    x: tl.tensor, stride: int, tokens: int, matrix: tl.tensor, scales: tl.tensor, out: tl.tensor, outputs: int,
    inputs: int, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, HAS_FP8: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, live = x + token * stride, token < tokens
    multiply(rows, live, matrix, scales, 0, out, token, outputs, inputs, False, ROWS, OUTPUTS, DEPTH, HAS_FP8)


@triton.jit
def multiply(
    rows: tl.tensor, live: tl.tensor, matrices: tl.tensor, scales: tl.tensor, number: tl.tensor, out: tl.tensor,
    places: tl.tensor, outputs: int, inputs: int,
    GATED: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, HAS_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """out[places] = rows times the matrix of that number. DEPTH divides 128, so one turn has one scale per column."""
    column, matrix = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), matrices + number * outputs * inputs
    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    for first in range(0, inputs, DEPTH):
        k = first + tl.arange(0, DEPTH)
        values = tl.load(rows[:, None] + k[None, :], live[:, None] & (k < inputs)[None, :], 0.0)
        at = matrix + column[None, :] * inputs + k[:, None]
        weights = tl.load(at, (column < outputs)[None, :] & (k < inputs)[:, None], 0)
        if scales is None:
            sums = tl.dot(values, weights, sums, input_precision="ieee")
        else:
            block = number * tl.cdiv(inputs, 128) + first // 128
            scale = tl.load(scales + block * outputs + column, column < outputs, 0.0)
            if HAS_FP8:
                wide = weights.to(tl.float8e4nv, bitcast=True).to(tl.float16)
            else:  # The same bits in a float16's places are the number over 256.
                bits = weights.to(tl.uint16)
                wide, scale = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True), scale * 256
            sums += tl.dot(values, wide.to(values.dtype), input_precision="ieee") * scale[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, [ROWS, OUTPUTS // 2, 2]))
        half = tl.program_id(0) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)[None, :]
        inside = live[:, None] & (half < outputs // 2)
        tl.store(out + places[:, None] * (outputs // 2) + half, gate * tl.sigmoid(gate) * up, inside)
    else:
        tl.store(out + places[:, None] * outputs + column[None, :], sums, live[:, None] & (column < outputs)[None, :])
