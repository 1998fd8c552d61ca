"""Attention to a sliding window that is kept in a ring, on any backend.

A chunk of prefill would overwrite rows of the ring that its first tokens read. So each layer copies the ring to a
buffer of the step's `recent` rows, and each token attends to a list of those, as a sequence of its own.
"""

import numpy as np
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.sparse import chosen_table
from latentserve.kernels.tokens import Indices, Tokens
from latentserve.kernels.types import NO_SLOT, AttentionShape, Capacity


class Window:
    """For each sequence, `recent` has a spare row, the `size - 1` rows before the step, and the step's rows."""

    def __init__(self, kernels: Kernels, shape: AttentionShape, size: int, ring: int, fixed: Capacity | None) -> None:
        """`shape` has pages of one row."""
        self.kernels = kernels
        self.size = size
        self.ring = ring
        self.attention = kernels.plain_attention(shape, fixed and Capacity(fixed.sequences, 0))
        self.indices = Indices(kernels.device, fixed is not None)

    def spare_rows(self, tokens: Tokens) -> np.ndarray:
        """Each sequence's spare row."""
        starts = tokens.table.query_starts.numpy()[:-1]
        return starts + np.arange(len(starts)) * self.size

    def own_rows(self, tokens: Tokens) -> int:
        return tokens.count + len(tokens.table.lengths) * self.size

    def plan(self, tokens: Tokens, extra: np.ndarray | None = None, more_rows: int = 0) -> None:
        """A token may attend to one `extra` row of `recent`: a spare row, or one of `more_rows` after `own_rows`."""
        table, size = tokens.table, self.size
        assert table.states is not None
        self.rows = self.own_rows(tokens) + more_rows
        queries, state = np.diff(table.query_starts.numpy())[:, None], table.states.numpy()[:, None]
        back = np.arange(1 - size, 0)
        position = table.lengths.numpy()[:, None] - queries + back
        sources = np.where(state == NO_SLOT, NO_SLOT, state * self.ring + position % self.ring)
        targets = np.where((position >= 0) & (queries > 0), self.spare_rows(tokens)[:, None] + size + back, NO_SLOT)

        slots = np.arange(tokens.count) + (tokens.sequence + 1) * size
        seen = np.minimum(tokens.position + 1, size)
        lists = np.minimum((slots - seen + 1)[:, None] + np.arange(size + 1), slots[:, None])
        if extra is not None:
            lists[np.arange(tokens.count), seen] = extra.clip(min=0)
            seen += extra != NO_SLOT
        arrays = sources.ravel(), targets.ravel(), slots, tokens.ring_slots(self.ring), lists.ravel()
        self.sources, self.targets, self.slots, self.ring_slots, listed = self.indices.upload(*arrays)
        self.attention.plan(chosen_table(seen, size + 1), causal=False)
        self.attention.use_pages(listed)

    def gather(self, rows: Tensor, rings: Tensor) -> Tensor:
        """Return `recent` as a cache, given the step's rows [tokens, width], and keep the latest for the next step."""
        recent = rings.new_empty(self.rows, 1, rings.shape[2])
        self.kernels.copy_rows(rings, self.sources, recent, self.targets)
        self.kernels.store(rows, self.slots, recent)
        self.kernels.copy_rows(recent, self.slots, rings, self.ring_slots)
        return recent
