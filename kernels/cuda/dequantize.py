"""Dequantizes a tile of weights in registers, from the layout of `stacks.py`. `WeightFormat` explains the parts."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from latentserve.kernels.formats import WeightFormat
from latentserve.kernels.types import Matrices

# Converting integers is slow. Shifted this far, a code's bits are already a float32: the subnormal code * 2^-134.
SHIFT = tl.constexpr(15)


class Stack(NamedTuple):
    """The tensors of `Matrices`, as one argument of a kernel. Those that the format lacks are None."""

    data: Any
    high: Any = None
    scales: Any = None
    zeros: Any = None
    offsets: Any = None
    steps: Any = None
    codebook: Any = None
    order: Any = None

    @classmethod
    def of(cls, matrices: Matrices) -> "Stack":
        return cls(matrices.data, **matrices.parts)


@triton.jit
def dequantize(
    stack: Stack, number: tl.tensor, column: tl.tensor, first: tl.tensor, outputs: int, inputs: int,
    FORMAT: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return float32 [columns, DEPTH] from the input `first` on. Values beyond the matrix are finite garbage."""
    if stack.codebook is not None:
        shifted = look_up(read_runs(stack, number, column, first, outputs, inputs, FORMAT, DEPTH), FORMAT) << SHIFT
    elif len(FORMAT.table) > 0:
        shifted = look_up(read_codes(stack, number, column, first, outputs, inputs, 0, DEPTH), FORMAT) << SHIFT
    else:
        shifted = read_codes(stack, number, column, first, outputs, inputs, SHIFT, DEPTH)
    shifted = tl.reshape(shifted, [column.shape[0], DEPTH // FORMAT.group, FORMAT.group])
    scale, step, zero, offset = read_headers(stack, number, column, first, outputs, inputs, FORMAT, DEPTH)
    # No float32 holds 2^134, so these are the levels over 2^7, exactly, and the scale makes up the rest.
    levels = shifted.to(tl.float32, bitcast=True) * 2.0**127 - (zero * 2.0**-7)[:, :, None]
    weights = levels * (scale * step * 2.0**7)[:, :, None] - offset[:, :, None]
    return tl.reshape(weights, [column.shape[0], DEPTH])


@triton.jit
def read_codes(
    stack: Stack, number: tl.tensor, column: tl.tensor, first: tl.tensor, outputs: int, inputs: int,
    LEFT: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return int32 codes [columns, DEPTH], shifted left. On Hopper, the thread that unpacks a word multiplies it."""
    low = read_words(stack.data, number, column, first, outputs, inputs, DEPTH)
    codes = cut(low) << LEFT
    if stack.high is not None:
        codes |= cut(read_words(stack.high, number, column, first, outputs, inputs, DEPTH)) << LEFT + low.dtype.itemsize
    return in_order(codes)


@triton.jit
def read_words(
    part: tl.tensor, number: tl.tensor, column: tl.tensor, first: tl.tensor, outputs: int, inputs: int,
    DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    words = tl.cdiv(inputs, 32) * 4
    word = first // 32 * 4 + tl.arange(0, DEPTH // 8)
    rows = part + (number * outputs + tl.minimum(column, outputs - 1)) * words  # This is cheaper than a mask.
    return tl.load(rows[:, None] + word[None, :], (word < words)[None, :], 0)


@triton.jit
def in_order(codes: tl.tensor) -> tl.tensor:
    """Turn [columns, words, 2, 2, 2], which is each word's four pairs, into [columns, inputs]."""
    dealt = tl.reshape(codes, [codes.shape[0], codes.shape[1] // 4, 4, 4, 2])
    return tl.reshape(tl.permute(dealt, [0, 1, 3, 2, 4]), [codes.shape[0], codes.shape[1] * 8])


@triton.jit
def read_runs(
    stack: Stack, number: tl.tensor, column: tl.tensor, first: tl.tensor, outputs: int, inputs: int,
    FORMAT: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return int32 codes [columns, DEPTH] from a codebook's keys. A key spans two words at most."""
    WIDTH: tl.constexpr = FORMAT.codebook.width
    SIGNS: tl.constexpr = FORMAT.codebook.signs
    INDEX_BITS: tl.constexpr = FORMAT.codebook.index_bits
    words = tl.cdiv(inputs // WIDTH * (INDEX_BITS + SIGNS), 32)
    start = (first // WIDTH + tl.arange(0, DEPTH // WIDTH))[None, :] * (INDEX_BITS + SIGNS)
    at = stack.data + (number * outputs + column.to(tl.int64))[:, None] * words + start // 32
    low = tl.load(at, (column < outputs)[:, None] & (start // 32 < words), 0).to(tl.uint32)
    high = tl.load(at + 1, (column < outputs)[:, None] & (start // 32 + 1 < words), 0).to(tl.uint64)
    keys = ((high << 32 | low) >> (start % 32).to(tl.uint64)).to(tl.int32)[:, :, None]
    place = tl.arange(0, WIDTH)[None, None, :]
    entries = tl.load(stack.codebook + (keys & (1 << INDEX_BITS) - 1) * WIDTH + place).to(tl.int32)
    signs = keys >> INDEX_BITS + place % SIGNS & 1
    return tl.reshape(entries | signs << 3, [column.shape[0], DEPTH])


@triton.jit
def cut(words: tl.tensor) -> tl.tensor:
    """Each word's eight codes, in three new dimensions of two. Joins, unlike a range of shifts, stay in registers."""
    WIDTH: tl.constexpr = words.dtype.itemsize
    halves = tl.join(words.to(tl.int32), (words >> 32).to(tl.int32) if WIDTH == 8 else words.to(tl.int32) >> 4 * WIDTH)
    pairs = tl.join(halves, halves >> 2 * WIDTH)
    return tl.permute(tl.join(pairs, pairs >> WIDTH) & (1 << WIDTH) - 1, [0, 1, 3, 4, 2])


@triton.jit
def look_up(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Return each code's table entry plus 128. The table's 16 bytes are two constants, so no memory is read."""
    low = tl.full([], table_half(FORMAT, 0), tl.uint64)
    high = tl.full([], table_half(FORMAT, 8), tl.uint64)
    return (tl.where(codes < 8, low, high) >> ((codes & 7) * 8).to(tl.uint64)).to(tl.int32) & 0xFF


@triton.constexpr_function
def table_half(format: WeightFormat, first: int) -> int:
    return int.from_bytes(bytes(entry + 128 for entry in format.table[first : first + 8]), "little")


@triton.jit
def read_headers(
    stack: Stack, number: tl.tensor, column: tl.tensor, first: tl.tensor, outputs: int, inputs: int,
    FORMAT: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Read the scales, steps, zeros, and offsets times their steps. Each broadcasts to [columns, groups]."""
    group = first // FORMAT.group + tl.arange(0, DEPTH // FORMAT.group)
    if FORMAT.block % DEPTH == 0:
        block = first // FORMAT.block + tl.arange(0, 1)
    else:
        block = group // (FORMAT.block // FORMAT.group)
    blocks = tl.cdiv(inputs, FORMAT.block)
    scale = read_part(stack.scales, number, column, block, outputs, blocks).to(tl.float32)
    zero = tl.full([1, 1], 128 if len(FORMAT.table) > 0 else FORMAT.zero, tl.float32)
    step, offset = tl.full([1, 1], 1, tl.float32), tl.zeros([1, 1], tl.float32)
    if FORMAT.has_zeros:
        zero = zero + read_part(stack.zeros, number, column, block, outputs, blocks).to(tl.float32)
    if FORMAT.has_offsets:
        offset = read_part(stack.offsets, number, column, block, outputs, blocks).to(tl.float32)
    if FORMAT.step_bits > 0:
        steps = read_steps(stack.steps, number, column, group, outputs, inputs, FORMAT)
        MASK: tl.constexpr = (1 << FORMAT.step_bits) - 1
        step = decode_step(steps & MASK, FORMAT)
        if FORMAT.has_offsets:
            offset = offset * (steps >> FORMAT.step_bits & MASK).to(tl.float32)
    return scale, step, zero, offset


@triton.jit
def read_steps(
    steps: tl.tensor, number: tl.tensor, column: tl.tensor, group: tl.tensor, outputs: int, inputs: int,
    FORMAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each group's step in the lowest bits, then its offset's, then whatever follows. They span two bytes at most."""
    WIDTH: tl.constexpr = FORMAT.step_bits * (2 if FORMAT.has_offsets else 1)
    length = tl.cdiv(tl.cdiv(inputs, FORMAT.group) * WIDTH, 8)
    byte = group * WIDTH // 8
    bits = read_part(steps, number, column, byte, outputs, length).to(tl.int32)
    if 8 % WIDTH > 0:
        bits |= read_part(steps, number, column, byte + 1, outputs, length).to(tl.int32) << 8
    if WIDTH % 8 > 0:
        bits >>= (group * WIDTH % 8)[None, :]
    return bits


@triton.jit
def decode_step(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.e4m3_steps:  # As a float16, the shifted bits give the value divided by 256.
        step = (codes << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif FORMAT.step_divisor > 0:
        step = (2 * codes + 1).to(tl.float32) * (1 / FORMAT.step_divisor)
    else:
        step = (codes - FORMAT.step_zero).to(tl.float32)
    return step


@triton.jit
def read_part(
    part: tl.tensor, number: tl.tensor, column: tl.tensor, index: tl.tensor, outputs: int, length: tl.tensor
) -> tl.tensor:
    """Read [columns, indices] of a part that is [count, length, outputs], with zeros outside it."""
    matrix = part + number * length * outputs
    inside = (column < outputs)[:, None] & (index < length)[None, :]
    return tl.load(matrix + (column[:, None] + index[None, :] * outputs), inside, 0)
