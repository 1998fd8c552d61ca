"""Multiplies by 4-bit weights, which it dequantizes two at a time, as the bfloat16 halves of a register.

Levels are exact in bfloat16, but most scales are not. `add_tile` and `scaled` say how they keep their precision.
"""

import triton
import triton.language as tl

from latentserve.kernels.cuda.dequantize import Stack, in_order, read_headers, read_words
from latentserve.kernels.formats import DOUBLED_E2M1, WeightFormat


@triton.constexpr_function
def takes(format: WeightFormat | None) -> bool:
    return format is not None and format.bits == 4 and not format.codebook


@triton.jit
def add_tile(
    sums: tl.tensor, values: tl.tensor, stack: Stack, number: tl.tensor, column: tl.tensor, first: tl.tensor,
    outputs: int, inputs: int, FORMAT: tl.constexpr, DEPTH: tl.constexpr, FEW_ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add values [rows, depth] times the weights from the input `first` on to sums [columns, rows]."""
    words = read_words(stack.data, number, column, first, outputs, inputs, DEPTH).to(tl.uint32)
    scale, step, zero, offset = read_headers(stack, number, column, first, outputs, inputs, FORMAT, DEPTH)
    if is_e2m1(FORMAT):
        levels = e2m1_levels(words, FORMAT)
    else:
        if FORMAT.has_offsets:  # Whole levels move from the offset to the zero, so that little is left to round.
            whole = tl.floor(tl.clamp(offset * rough_reciprocal(scale * step) + 0.5, -64.0, 64.0))
            zero, offset = zero + whole, offset - whole * (scale * step)
        levels = levels_over_64(words, zero, FORMAT)
    UNIT: tl.constexpr = 1 if is_e2m1(FORMAT) else 64
    SCALE_SUMS: tl.constexpr = FEW_ROWS and has_one_scale(FORMAT)  # If so, no weight is rounded at all.
    if not SCALE_SUMS:
        levels = scaled(levels, scale * step * UNIT, offset, FORMAT)
    elif FORMAT.step_bits > 0:
        levels *= step.to(tl.bfloat16)[:, :, None]
    weights = tl.reshape(levels, [column.shape[0], DEPTH])
    if FEW_ROWS:
        weights, values = by_chunk(weights, FORMAT), by_chunk(values, FORMAT)
    return sums + tl.dot(weights, values.T) * (scale * UNIT) if SCALE_SUMS else tl.dot(weights, values.T, sums)


@triton.constexpr_function
def is_e2m1(format: WeightFormat) -> bool:
    return format.table == DOUBLED_E2M1


@triton.constexpr_function
def has_one_scale(format: WeightFormat) -> bool:
    """Whether 128 weights of a row are one scale times numbers that bfloat16 holds exactly."""
    exact = format.step_bits == 0 or (format.e4m3_steps and format.table == DOUBLED_E2M1)
    return exact and format.block % 128 == 0 and not format.has_offsets


@triton.jit
def rough_reciprocal(x: tl.tensor) -> tl.tensor:
    """Within 0.3%, and finite at zero. A float's bits are close to its logarithm, and Newton's step does the rest."""
    guess = (0x7EF311C7 - x.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    return guess * (2 - x * guess)


@triton.jit
def e2m1_levels(words: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A product has each code twice: with its sign at the float's, and with the rest across the exponent's low end."""
    halves = tl.join(words, words >> 8)
    pairs = tl.join((halves & 0x000F000F) * 0x1040, (halves & 0x00F000F0) * 0x104) & 0x81C081C0
    return as_floats(pairs, FORMAT) * tl.full([], 2.0**127, tl.bfloat16)


@triton.jit
def levels_over_64(words: tl.tensor, zero: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Read as a bfloat16, a byte is itself times 2^-133, so no integer is converted."""
    factor = tl.full([words.shape[0], words.shape[1], 2], 0x7F007F00, tl.uint32)  # Two of 2^127.
    if len(FORMAT.table) > 0:
        firsts, seconds = look_up(words, FORMAT), look_up(words >> 16, FORMAT)
        halves = tl.join(pick_bytes(firsts, seconds, 0x5410), pick_bytes(firsts, seconds, 0x7632))
        pairs, factors = tl.join(halves & 0x00FF00FF, pick_bytes(halves, 0, 0x4341)), tl.join(factor, factor)
    else:  # A byte's high code is left where it is, and gets a factor that is 16 times smaller.
        halves = tl.join(words, words >> 8)
        pairs, factors = tl.join(halves & 0x000F000F, halves & 0x00F000F0), tl.join(factor, factor - 0x02000200)
    return tl.fma(as_floats(pairs, FORMAT), as_floats(factors, FORMAT), (zero * -(2.0**-6)).to(tl.bfloat16)[:, :, None])


@triton.jit
def look_up(words: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Return the table's entries plus 128 for a word's low four codes, as four bytes."""
    low = pick_bytes(table_word(FORMAT, 0), table_word(FORMAT, 4), words & 0x7777)
    high = pick_bytes(table_word(FORMAT, 8), table_word(FORMAT, 12), words & 0x7777)
    return pick_bytes(low, high, words >> 1 & 0x4444 | 0x3210)


@triton.constexpr_function
def table_word(format: WeightFormat, first: int) -> int:
    return int.from_bytes(bytes(entry + 128 for entry in format.table[first : first + 4]), "little")


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Each of the low four hexadecimal digits of `places` picks one of the eight bytes."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, places], tl.uint32, True, 1)


@triton.jit
def as_floats(pairs: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Read the halves of words as floats [columns, groups, inputs]. With casts, the compiler would move them apart."""
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.bfloat16, tl.bfloat16), True, 1
    )
    floats = in_order(tl.join(low, high))
    return tl.reshape(floats, [floats.shape[0], floats.shape[1] // FORMAT.group, FORMAT.group])


@triton.jit
def scaled(levels: tl.tensor, scale: tl.tensor, offset: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The scale is split into two bfloat16, and a fused multiply-add rounds the sum of their products once."""
    high = scale.to(tl.bfloat16)[:, :, None]
    low = (scale[:, :, None] - high.to(tl.float32)).to(tl.bfloat16)
    if FORMAT.has_offsets:
        weights = tl.fma(levels, high, tl.fma(levels, low, (-offset).to(tl.bfloat16)[:, :, None]))
    elif FORMAT.scale_dtype == "bfloat16" and FORMAT.step_bits == 0:
        weights = levels * high
    else:
        weights = tl.fma(levels, high, levels * low)
    return weights


@triton.jit
def by_chunk(tile: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Reorder 128 inputs so that a tensor core deals a whole chunk to each thread, which then needs few scales.

    Both operands are reordered alike, so `RUN` affects only speed. It counts the adjacent places that Triton deals to
    one thread, which depends on the narrowest part that the weights are made from.
    """
    RUN: tl.constexpr = 8 if FORMAT.has_zeros or FORMAT.step_bits > 0 else 4
    parts = tl.reshape(tile, [tile.shape[0], 4, 16 // RUN, RUN // 2, 2, 2])
    return tl.reshape(tl.permute(parts, [0, 2, 4, 1, 3, 5]), [tile.shape[0], 128])
