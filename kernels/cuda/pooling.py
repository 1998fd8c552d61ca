"""Gated pooling in Triton, as `kernels/pooling.py` defines it."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels import pooling

FIRST_KEPT = tl.constexpr(pooling.FIRST_KEPT)
NO_GATE = tl.constexpr(pooling.NO_GATE)
COLUMNS = 64


def pool_rows(rows: Tensor, slots: Tensor, rings: Tensor, members: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    size, width = bias.shape
    pooled, pooled_slots = rows.new_empty(len(members), width), slots.new_empty(len(members))
    pool_columns[len(members), triton.cdiv(width, COLUMNS)](
        rows, rows.stride(0), slots, rings, members, bias, pooled, pooled_slots,
        size, triton.next_power_of_2(size), width, COLUMNS,
    )  # fmt: skip
    return pooled, pooled_slots


@triton.jit(do_not_specialize_on_alignment=["slots", "members"])
def pool_columns(
    rows: tl.tensor, stride: int, slots: tl.tensor, rings: tl.tensor, members: tl.tensor, bias: tl.tensor,
    pooled: tl.tensor, pooled_slots: tl.tensor,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    pool, place = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE_BLOCK)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    member = tl.load(members + pool * SIZE + place, place < SIZE, -1).to(tl.int64)
    new, is_new = rows + member * stride + column, (member >= 0) & (column < WIDTH)
    kept, is_kept = rings + (FIRST_KEPT - member) * 2 * WIDTH + column, (member <= FIRST_KEPT) & (column < WIDTH)
    values = tl.load(new, is_new, 0.0) + tl.load(kept, is_kept, 0.0)
    gates = tl.load(new + WIDTH, is_new, 0.0) + tl.load(kept + WIDTH, is_kept, 0.0)
    gates += tl.load(bias + place * WIDTH + column, (place < SIZE) & (column < WIDTH), 0.0)
    gates = tl.where(member != -1, gates, NO_GATE)
    weights = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
    result = tl.sum(weights * values, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    tl.store(pooled + pool * WIDTH + column, result, column < WIDTH)

    last = tl.load(members + pool * SIZE + SIZE - 1)
    slot = tl.load(slots + last, last >= 0, -1)
    tl.store(pooled_slots + pool, tl.where(slot < 0, -1, slot // SIZE))
