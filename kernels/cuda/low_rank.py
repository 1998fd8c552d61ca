"""Adapters' low-rank updates in Triton. The grids depend on shapes alone, so one graph serves any mix of adapters.

There is a program for each token. Among a tile's tokens that use the same factors, the first computes them all.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.types import Factors

TILE = tl.constexpr(16)  # Of tokens, and of a factor's rows.
COLUMNS = tl.constexpr(256)


def add_low_rank(y: Tensor, x: Tensor, factors: Factors, slots: Tensor, picks: Tensor | None) -> None:
    (tokens, members, outputs), (_, count, capacity, inputs) = y.shape, factors.a.shape
    low = x.new_empty(tokens, members, capacity)
    choice = factors.ranks, slots, picks, tokens, members, count
    shrink[tokens * members, triton.cdiv(capacity, TILE.value)](
        low, x, *x.stride()[:2], factors.a, *factors.a.stride()[:2], *choice, capacity, inputs
    )
    expand[tokens * members, triton.cdiv(outputs, COLUMNS.value)](
        low, y, *y.stride()[:2], factors.b, *factors.b.stride()[:2], *choice, capacity, outputs
    )


@triton.jit
def own_rows(
    ranks: tl.tensor, slots: tl.tensor, picks: tl.tensor | None, tokens: int, members: int, count: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the tile's tokens, which of them to compute, and the member, slot, pick and rank. If idle, that is 0."""
    own, member = (tl.program_id(0) // members).to(tl.int64), (tl.program_id(0) % members).to(tl.int64)
    token = own // TILE * TILE + tl.arange(0, TILE)
    slot, pick = tl.load(slots + own).to(tl.int64), member
    live = (token < tokens) & (tl.load(slots + token, token < tokens, -1) == slot)
    if picks is not None:
        pick = tl.load(picks + own * members + member).to(tl.int64)
        live &= tl.load(picks + token * members + member, token < tokens, -1) == pick
    is_first = tl.sum((live & (token < own)).to(tl.int32)) == 0
    rank = tl.load(ranks + slot, is_first & (slot >= 0) & (pick >= 0) & (pick < count), 0)
    return token[:, None], live[:, None], member, slot, pick, rank


@triton.jit(do_not_specialize=["tokens", "members", "count"])
def shrink(
    low: tl.tensor, x: tl.tensor, token_stride: int, member_stride: int, a: tl.tensor, slot_stride: int,
    pick_stride: int, ranks: tl.tensor, slots: tl.tensor, picks: tl.tensor | None, tokens: int, members: int,
    count: int, capacity: int, inputs: int,
) -> None:  # fmt: skip
    token, live, member, slot, pick, rank = own_rows(ranks, slots, picks, tokens, members, count)
    if tl.program_id(1) * TILE < rank:
        row = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
        values = x + token * token_stride + member * member_stride
        factor = a + slot * slot_stride + pick * pick_stride + row * inputs
        sums = tl.zeros([TILE, TILE], tl.float32)
        for first in range(0, inputs, COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            left = tl.load(values + column[None, :], live & (column < inputs)[None, :], 0.0)
            right = tl.load(factor + column[:, None], (row < rank) & (column < inputs)[:, None], 0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(low + (token * members + member) * capacity + row, sums, live & (row < rank))


@triton.jit(do_not_specialize=["tokens", "members", "count"])
def expand(
    low: tl.tensor, y: tl.tensor, token_stride: int, member_stride: int, b: tl.tensor, slot_stride: int,
    pick_stride: int, ranks: tl.tensor, slots: tl.tensor, picks: tl.tensor | None, tokens: int, members: int,
    count: int, capacity: int, outputs: int,
) -> None:  # fmt: skip
    token, live, member, slot, pick, rank = own_rows(ranks, slots, picks, tokens, members, count)
    if rank > 0:
        column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        values = low + (token * members + member) * capacity
        factor = b + slot * slot_stride + pick * pick_stride + column
        sums = tl.zeros([TILE, COLUMNS], tl.float32)
        for first in range(0, rank, TILE):
            row = first + tl.arange(0, TILE)
            left = tl.load(values + row[None, :], live & (row < rank)[None, :], 0.0)
            right = tl.load(factor + row[:, None] * outputs, (row < rank)[:, None] & (column < outputs), 0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        target, is_own = y + token * token_stride + member * member_stride + column, live & (column < outputs)
        tl.store(target, tl.load(target, is_own, 0.0).to(tl.float32) + sums, is_own)
