"""Triton helpers that load and store a cache row's groups, in floats or FP8. `kernels/cache_rows.py` has the layout."""

import triton
import triton.language as tl

from latentserve.kernels import cache_rows

LEAST_EXPONENT = tl.constexpr(cache_rows.LEAST_EXPONENT)
IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # The interpreter runs no assembly.
# `moved_to_half` for four codes at once. Each `prmt` extends the signs of two.
MOVE_FOUR = tl.constexpr("""{
    .reg .b32 low, high;
    prmt.b32 low, $2, 0, 0x9180; shl.b32 low, low, 7; and.b32 $0, low, 0xBF80BF80;
    prmt.b32 high, $2, 0, 0xB3A2; shl.b32 high, high, 7; and.b32 $1, high, 0xBF80BF80;
}""")


@triton.jit
def group_at(cache: tl.tensor, number: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`number` counts groups from the cache's start, in int64."""
    if cache.dtype.element_ty == tl.uint8:
        return cache + number * ((WIDTH + 17) // 16 * 16)
    else:
        return cache + number * WIDTH


@triton.jit
def load_part(
    groups: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr,
    SCALE_AT: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load the latent or the rotary part of `groups` [keys, 1] as [keys, BLOCK], padded with zeros."""
    column = tl.arange(0, BLOCK)[None, :]
    stored = tl.load(groups + FIRST + column, live & (column < COUNT), 0)
    if stored.dtype == tl.uint8:
        scale = power_of_two(load_exponent(groups, live, SCALE_AT, False))
        return (moved_to_half(stored).to(tl.float32) * scale).to(DTYPE)
    else:
        return stored


@triton.jit
def load_unscaled(
    groups: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr, HAS_E4M3: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Like `load_part`, but FP8 codes are yet to be multiplied by 2 ** `load_exponent`.

    The assembly is marked impure so that it stays here. Otherwise Triton converts the codes again for each matmul that
    uses them, and transposes them a byte at a time. It cannot pipeline impure code into sm_100's matmuls of 64 rows.
    """
    column = tl.arange(0, BLOCK)[None, :]
    stored = tl.load(groups + FIRST + column, column < COUNT, 0)
    if stored.dtype != tl.uint8:
        return stored
    elif HAS_E4M3:
        values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        if IS_COMPILED:
            values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float16, is_pure=False, pack=2)
        return values.to(DTYPE)
    elif IS_COMPILED:
        return tl.inline_asm_elementwise(MOVE_FOUR, "=r,=r,r", [stored], tl.float16, is_pure=False, pack=4).to(DTYPE)
    else:
        return moved_to_half(stored).to(DTYPE)


@triton.jit
def moved_to_half(codes: tl.tensor) -> tl.tensor:
    """GPUs before Ada cannot convert e4m3. Moved to a float16's positions, the bits give the value divided by 2^8."""
    return (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x407F).to(tl.float16, bitcast=True)


@triton.jit
def load_exponent(groups: tl.tensor, live: tl.tensor, SCALE_AT: tl.constexpr, HAS_E4M3: tl.constexpr) -> tl.tensor:
    """Read the whole word that holds the scale, since Triton does not prefetch single bytes."""
    word = tl.load(groups.to(tl.pointer_type(tl.int32)) + SCALE_AT // 4, live, 0)
    return tl.maximum(word >> (SCALE_AT % 4 * 8) & 0xFF, LEAST_EXPONENT) - (127 if HAS_E4M3 else 127 - 8)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def store_part(
    group: tl.tensor, values: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, SCALE_AT: tl.constexpr
) -> None:
    """values: [block], with zeros beyond `COUNT`."""
    column = tl.arange(0, values.shape[0])
    if group.dtype.element_ty == tl.uint8:
        signed = values.to(tl.float32).to(tl.int32, bitcast=True)
        exponent = tl.maximum(((tl.max(signed & 0x7FFFFFFF) + 0x1FFFFF) >> 23) - 8, LEAST_EXPONENT)
        size = tl.abs(values.to(tl.float32)) * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20  # Ties go to even.
        small = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # The sum's last bit is worth 2^-9.
        codes = tl.where(size < 2.0**-6, small, normal) | (signed >> 24 & 0x80)
        tl.store(group + FIRST + column, codes.to(tl.uint8), column < COUNT)
        tl.store(group + SCALE_AT, exponent.to(tl.uint8))
    else:
        tl.store(group + FIRST + column, values, column < COUNT)
