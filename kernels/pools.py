"""Gated pooling on any backend, across steps.

A pool may begin in an earlier step, so each sequence keeps its latest rows in a ring, at position % the ring's length.
"""

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.pooling import FIRST_KEPT
from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import NO_SLOT, Capacity, PageTable


class Pools:
    """The pools that a step finishes: planned once per step, run once per layer."""

    members: Tensor  # As `Kernels.pool_rows` takes them.
    ring_slots: Tensor  # [tokens] in int32, the row of the rings that keeps each token.

    def __init__(self, kernels: Kernels, size: int, ring: int, fixed: Capacity | None) -> None:
        self.kernels = kernels
        self.size = size
        self.ring = ring
        self.words: Tensor | None = None  # A graph's plan, which never moves.
        if fixed:
            self.words = torch.zeros(fixed.sequences * (1 + size), dtype=torch.int32, device=kernels.device)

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

        joined = np.concatenate([ring_slots, members.ravel()], dtype=np.int32)
        words = upload(torch.from_numpy(joined), self.kernels.device)
        words = words if self.words is None else self.words.copy_(words)
        self.ring_slots = words[: len(tokens)]
        self.members = words[len(tokens) :].view(-1, self.size)

    def run(self, rows: Tensor, slots: Tensor, rings: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return the finished pools as `Kernels.pool_rows` does, and keep the latest rows for the next step."""
        pooled = self.kernels.pool_rows(rows, slots, rings, self.members, bias)
        self.kernels.store(rows, self.ring_slots, rings)
        return pooled
