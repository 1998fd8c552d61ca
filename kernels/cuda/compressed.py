"""The Triton kernels around compressed attention. `Kernels` defines each, and paged attention does the rest."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda.chip import block
from latentserve.kernels.cuda.rows import rotated
from latentserve.kernels.reference import Partial

TILE = 8  # The heads, or the rows, that one program takes.


def norm_and_rotate(x: Tensor, weight: Tensor | None, epsilon: float, cos_sin: Tensor) -> None:
    tokens, heads, width = x.shape
    tile = min(TILE, triton.next_power_of_2(heads))
    norm_and_rotate_heads[tokens, triton.cdiv(heads, tile)](
        x, *x.stride()[:2], weight, epsilon, cos_sin, heads, tile, width, block(width), 2 * cos_sin.shape[1]
    )


def copy_rows(source: Tensor, source_slots: Tensor, target: Tensor, target_slots: Tensor) -> None:
    count, width = len(source_slots), source.shape[2]
    copy_slots[(triton.cdiv(count, TILE),)](
        source, source_slots, target, target_slots, count, TILE, width, block(width)
    )


def merge_heads(first: Partial, second: Partial | None, sinks: Tensor, cos_sin: Tensor) -> Tensor:
    out, lse = (part.contiguous() for part in first)
    other = [part.contiguous() for part in second] if second else [None, None]
    tokens, heads, width = out.shape
    merge_with_sinks[tokens, triton.cdiv(heads, TILE)](
        out, lse, *other, sinks, cos_sin, heads, TILE, width, block(width), 2 * cos_sin.shape[1]
    )
    return out


@triton.jit
def last_columns(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A block that ends with the row, so that the rotary pairs are the block's pairs. Negative columns are padding."""
    return tl.arange(0, BLOCK)[None, :] + (WIDTH - BLOCK)


@triton.jit
def load_cos_sin(cos_sin: tl.tensor, token: tl.tensor, ROPE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[1, BLOCK]: the token's rotation of the last columns, after pairs that change nothing."""
    column = last_columns(ROPE, BLOCK)
    return tl.where(column >= 0, tl.load(cos_sin + token * ROPE + column, column >= 0, 0.0), 1 - (column & 1))


@triton.jit
def norm_and_rotate_heads(
    x: tl.tensor, token_stride: int, head_stride: int, weight: tl.tensor, epsilon: float, cos_sin: tl.tensor,
    HEADS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROPE: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    column = last_columns(WIDTH, BLOCK)
    at, inside = x + token * token_stride + head * head_stride + column, (head < HEADS) & (column >= 0)
    values = tl.load(at, inside, 0.0).to(tl.float32)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
        values *= tl.load(weight + column, column >= 0, 0.0)
    result = rotated(values, load_cos_sin(cos_sin, token, ROPE, BLOCK))
    tl.debug_barrier()  # Other threads may read the values that this one overwrites.
    tl.store(at, result, inside)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["source_slots", "target_slots"])
def copy_slots(
    source: tl.tensor, source_slots: tl.tensor, target: tl.tensor, target_slots: tl.tensor, count: int,
    TILE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, BLOCK)[None, :]
    read = tl.load(source_slots + row, row < count, -1).to(tl.int64)
    written = tl.load(target_slots + row, row < count, -1).to(tl.int64)
    live = (written >= 0) & (column < WIDTH)
    tl.store(target + written * WIDTH + column, tl.load(source + read * WIDTH + column, live & (read >= 0), 0), live)


@triton.jit
def merge_with_sinks(
    out: tl.tensor, lse: tl.tensor, other: tl.tensor, other_lse: tl.tensor, sinks: tl.tensor, cos_sin: tl.tensor,
    HEADS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROPE: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    row, column = token * HEADS + head, last_columns(WIDTH, BLOCK)
    place, inside = row * WIDTH + column, (head < HEADS) & (column >= 0)
    sink, first = tl.load(sinks + head, head < HEADS, 0.0), tl.load(lse + row, head < HEADS, 0.0)
    peak = tl.maximum(sink, first)
    if other is not None:
        second = tl.load(other_lse + row, head < HEADS, 0.0)
        peak = tl.maximum(peak, second)
    mass = tl.exp(sink - peak) + tl.exp(first - peak)
    mixed = tl.exp(first - peak) * tl.load(out + place, inside, 0.0)
    if other is not None:
        mass += tl.exp(second - peak)
        mixed += tl.exp(second - peak) * tl.load(other + place, inside, 0.0)
    backwards = load_cos_sin(cos_sin, token, ROPE, BLOCK) * (1 - 2 * (tl.arange(0, BLOCK)[None, :] & 1))
    result = rotated(mixed / mass, backwards)
    tl.debug_barrier()  # Other threads may read the values that this one overwrites.
    tl.store(out + place, result, inside)
