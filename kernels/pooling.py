"""Gated pooling, which turns several tokens into one row, in plain torch.

A token's row is [values | gates]. Each column of a pool is its tokens' values, weighted by a softmax of their gates.
"""

from torch import Tensor

from latentserve.kernels.types import NO_SLOT

# A pool's member is a token of the step, `NO_SLOT` for none, or `FIRST_KEPT - r` for row r of the sequences' rings.
FIRST_KEPT = -2
NO_GATE = -1e30  # It stands in for -inf, so that a pool with no members gives zeros.


def pool_rows(rows: Tensor, slots: Tensor, rings: Tensor, members: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """See `Kernels.pool_rows`."""
    kept = rings.flatten(0, 1)[(FIRST_KEPT - members).clamp(min=0)].where((members <= FIRST_KEPT)[..., None], 0)
    values, gates = rows[members.clamp(min=0)].float().where((members >= 0)[..., None], kept).chunk(2, dim=2)
    pooled = ((gates + bias).where((members != NO_SLOT)[..., None], NO_GATE).softmax(1) * values).sum(1)
    last = members[:, -1]
    return pooled.to(rows.dtype), (slots[last] // len(bias)).where(last != NO_SLOT, NO_SLOT)
