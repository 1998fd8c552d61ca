"""Gated pooling on any backend, across steps.

A pool may begin in an earlier step, so each sequence keeps its latest rows in a ring, at position % the ring's length.
"""

import numpy as np
from torch import Tensor

from latentserve.kernels.pooling import FIRST_KEPT
from latentserve.kernels.reference import Kernels
from latentserve.kernels.tokens import Indices, Tokens
from latentserve.kernels.types import NO_SLOT, Capacity


class Pools:
    """The pools that a step finishes: planned once per step, run once per layer.

    If pools overlap, a token has two rows. The first goes into the next pool, and the second into the token's own.
    """

    members: Tensor  # As `Kernels.pool_rows` takes them.
    ring_slots: Tensor  # In int32, the row of the rings that keeps each of the step's rows.

    def __init__(self, kernels: Kernels, size: int, ring: int, fixed: Capacity | None, overlaps: bool = False) -> None:
        """`size` and `ring` count tokens."""
        self.kernels = kernels
        self.size = size
        self.ring = ring
        self.series = 2 if overlaps else 1
        self.is_fixed = fixed is not None
        self.indices = Indices(kernels.device, self.is_fixed)

    def last_tokens(self, tokens: Tokens) -> np.ndarray:
        """The token that finishes each pool."""
        return np.flatnonzero((tokens.position + 1) % self.size == 0)

    def padded(self, by_pool: np.ndarray, tokens: Tokens) -> np.ndarray:
        """A graph has a pool for each token. Those that are not needed get `NO_SLOT`."""
        if not self.is_fixed:
            return by_pool
        whole = np.full((tokens.count, *by_pool.shape[1:]), NO_SLOT, by_pool.dtype)
        whole[: len(by_pool)] = by_pool
        return whole

    def plan(self, tokens: Tokens) -> None:
        series = self.series
        slots = tokens.ring_slots(self.ring)[:, None]
        ring_slots = np.where(slots == NO_SLOT, NO_SLOT, slots * series + np.arange(series))

        last = self.last_tokens(tokens)[:, None]
        back = np.arange(1 - series * self.size, 1)
        row = np.arange(len(back)) // self.size
        position, state = tokens.position[last] + back, tokens.state[last]
        kept = FIRST_KEPT - (state * self.ring + position % self.ring) * series - row
        kept = np.where((state == NO_SLOT) | (position < 0), NO_SLOT, kept)
        members = np.where(position >= tokens.first[last], (last + back) * series + row, kept)
        self.ring_slots, self.members = self.indices.upload(ring_slots.ravel(), self.padded(members, tokens))

    def run(self, rows: Tensor, slots: Tensor, rings: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return the finished pools as `Kernels.pool_rows` does, and keep the latest rows for the next step."""
        pooled = self.kernels.pool_rows(rows, slots, rings, self.members, bias)
        self.kernels.store(rows, self.ring_slots, rings)
        return pooled
