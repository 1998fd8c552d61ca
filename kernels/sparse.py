"""Sparse attention on any backend: each token is a sequence of its own, whose pages are the rows that it chose."""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import AttentionShape, Candidates, Capacity, IndexShape, PageTable


class SparseAttention:
    """An `Attention` that is always causal. `run` reads the rows of the latest `choose` or `use`.

    If the index has fewer keys to a page than the cache has rows, each key stands for a pool of rows. A token then
    chooses among the finished pools, and attends to its own unfinished pool as well.
    """

    def __init__(self, kernels: Kernels, shape: AttentionShape, index: IndexShape, fixed: Capacity | None) -> None:
        self.kernels = kernels
        self.index = index
        self.fixed = fixed
        self.slots: Tensor | None = None
        self.pool = shape.page_size // index.page_size
        shape = dataclasses.replace(shape, page_size=self.pool, sparse=True)
        self.inner = kernels.attention(shape, fixed and Capacity(fixed.sequences, 0))
        if fixed:
            self.words = torch.zeros(4 * fixed.sequences + fixed.pages, dtype=torch.int32, device=kernels.device)

    def plan(self, table: PageTable, causal: bool) -> None:
        assert causal
        index = self.index
        starts = table.query_starts.numpy()
        queries = np.diff(starts)
        lengths = np.arange(1, starts[-1] + 1) + np.repeat(table.lengths.numpy() - starts[1:], queries)
        page_starts, pages = np.repeat(table.page_starts.numpy()[:-1], queries), table.pages.numpy()
        keys, unfinished = np.divmod(lengths, self.pool)
        chosen = np.minimum(keys, index.chosen)
        page, row = np.divmod((lengths - 1) // self.pool, index.page_size)
        own_pools = pages[page_starts + page] * index.page_size + row

        parts = keys, page_starts, chosen, own_pools, pages
        words = upload(torch.from_numpy(np.concatenate(parts, dtype=np.int32)), self.kernels.device)
        longest = max(1, int(keys.max()))
        if self.fixed:  # A graph keeps its addresses and sizes, whatever the lengths.
            words = self.words[: len(words)].copy_(words)
            longest = self.fixed.pages // self.fixed.sequences * index.page_size
        counts, firsts, self.chosen, self.own_pools, listed = words.split([len(part) for part in parts])
        self.candidates = Candidates(counts, firsts, listed, longest)
        self.inner.plan(chosen_table(chosen * self.pool + unfinished, index.chosen + (self.pool > 1)), causal=False)

    def choose(self, query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        """See `Kernels.choose_rows`. The result suits the `use` of any instance that planned the same table."""
        slots = self.kernels.choose_rows(query, weights, keys, self.candidates, self.index)
        if self.pool > 1:
            slots = F.pad(slots, (0, 1)).scatter_(1, self.chosen[:, None].long(), self.own_pools[:, None])
        self.use(slots)
        return slots

    def use(self, slots: Tensor) -> None:
        if slots is not self.slots:
            self.slots = slots
            self.inner.use_pages(slots.flatten())

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.run(query, query_rope, cache)


def chosen_table(lengths: np.ndarray, pages: int) -> PageTable:
    """Build the table of the chosen rows, with room for each token's `pages`, which only the device will know."""
    starts = np.arange(len(lengths) + 1)
    parts = starts, lengths, starts * pages, starts[:0]
    return PageTable(*(torch.from_numpy(part.astype(np.int32)) for part in parts))
