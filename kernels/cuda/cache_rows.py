"""Triton helpers that load and store a cache row's groups, in floats or FP8. `kernels/cache_rows.py` has the layout."""

import triton
import triton.language as tl

from latentserve.kernels import cache_rows

LEAST_EXPONENT = tl.constexpr(cache_rows.LEAST_EXPONENT)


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
        # GPUs before Ada cannot convert e4m3. Moved to a float16's positions, the bits give the value divided by 2^8.
        codes = stored.to(tl.uint16)
        values = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        scale = (tl.load(groups + SCALE_AT, live, 0).to(tl.int32) + 8) << 23
        return (values.to(tl.float32) * scale.to(tl.float32, bitcast=True)).to(DTYPE)
    else:
        return stored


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
