"""Gated pooling, which turns every few tokens into one row, in plain torch; and where a step finds each pool's tokens.

A token's row is [values | gates]. Each column of a pool is its tokens' values, weighted by a softmax of their gates. A
pool may begin in an earlier step, so each sequence keeps its latest rows in a ring, at position % the ring's length.
"""

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.transfer import upload
from latentserve.kernels.types import NO_SLOT, Capacity, PageTable

FIRST_KEPT = -2  # As a pool's member, the rings' row r is `FIRST_KEPT - r`, and `NO_SLOT` is a row of zeros.


class Pools:
    """The pools that a step finishes, planned once for all layers."""

    members: Tensor  # [pools, size] in int32, each a token of the step or else as `FIRST_KEPT` says.
    ring_slots: Tensor  # [tokens] in int32, the row of the rings that keeps each token.

    def __init__(self, size: int, ring: int, device: torch.device, fixed: Capacity | None) -> None:
        self.size = size
        self.ring = ring
        self.device = device
        self.words = torch.zeros(fixed.sequences * (1 + size), dtype=torch.int32, device=device) if fixed else None

    def plan(self, table: PageTable) -> None:
        assert table.states is not None
        starts = table.query_starts.numpy()
        tokens = np.arange(starts[-1])
        by_sequence = starts[:-1], starts[1:], table.lengths.numpy(), table.states.numpy()
        first, end, length, state = (np.repeat(each, np.diff(starts)) for each in by_sequence)
        position = length - end + tokens
        is_kept = (state != NO_SLOT) & (end - tokens <= self.ring)
        ring_slots = np.where(is_kept, state * self.ring + position % self.ring, NO_SLOT)

        last = tokens[(position + 1) % self.size == 0, None]
        back = np.arange(1 - self.size, 1)
        kept = FIRST_KEPT - state[last] * self.ring - (position[last] + back) % self.ring
        members = np.where(last + back >= first[last], last + back, np.where(state[last] == NO_SLOT, NO_SLOT, kept))
        if self.words is not None:  # A graph has a pool for each token. Those that are not needed have no members.
            members = np.pad(members, ((0, len(tokens) - len(members)), (0, 0)), constant_values=NO_SLOT)

        words = upload(torch.from_numpy(np.concatenate([ring_slots, members.ravel()], dtype=np.int32)), self.device)
        words = words if self.words is None else self.words.copy_(words)
        self.ring_slots = words[: len(tokens)]
        self.members = words[len(tokens) :].view(-1, self.size)


def pool_rows(rows: Tensor, slots: Tensor, rings: Tensor, members: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """See `Kernels.pool_rows`."""
    kept = rings.flatten(0, 1)[(FIRST_KEPT - members).clamp(min=0)].where((members <= FIRST_KEPT)[..., None], 0)
    values, gates = rows[members.clamp(min=0)].float().where((members >= 0)[..., None], kept).chunk(2, dim=2)
    pooled = ((gates + bias).softmax(1) * values).sum(1)
    last = members[:, -1]
    return pooled.to(rows.dtype), (slots[last] // len(bias)).where(last != NO_SLOT, NO_SLOT)
