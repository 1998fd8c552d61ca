"""Sparse attention on any backend: each token is a sequence of its own, whose pages are the single rows it chose."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import AttentionShape, Candidates, Capacity, IndexShape, PageTable


class SparseAttention:
    """An `Attention` that is always causal. `run` reads the rows of the latest `choose`."""

    def __init__(self, kernels: Kernels, shape: AttentionShape, index: IndexShape, fixed: Capacity | None) -> None:
        self.kernels = kernels
        self.index = index
        self.fixed = fixed
        self.inner = kernels.attention(dataclasses.replace(shape, page_size=1), fixed and Capacity(fixed.sequences, 0))
        if fixed:
            self.words = torch.zeros(2 * fixed.sequences + fixed.pages, dtype=torch.int32, device=kernels.device)

    def plan(self, table: PageTable, causal: bool) -> None:
        assert causal
        starts = table.query_starts.numpy()
        queries = np.diff(starts)
        lengths = np.arange(1, starts[-1] + 1) + np.repeat(table.lengths.numpy() - starts[1:], queries)
        parts = lengths, np.repeat(table.page_starts.numpy()[:-1], queries), table.pages.numpy()
        words = upload(torch.from_numpy(np.concatenate(parts, dtype=np.int32)), self.kernels.device)
        longest = int(lengths.max())
        if self.fixed:  # A graph keeps its addresses and sizes, whatever the lengths.
            words = self.words[: len(words)].copy_(words)
            longest = self.fixed.pages // self.fixed.sequences * self.index.page_size
        own_lengths, page_starts, pages = words.split([len(part) for part in parts])
        self.candidates = Candidates(own_lengths, page_starts, pages, longest)
        self.inner.plan(chosen_table(lengths, self.index.chosen), causal=False)

    def choose(self, query: Tensor, weights: Tensor, keys: Tensor) -> None:
        """See `Kernels.choose_rows`."""
        self.inner.use_pages(self.kernels.choose_rows(query, weights, keys, self.candidates, self.index).flatten())

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.run(query, query_rope, cache)


def chosen_table(lengths: np.ndarray, chosen: int) -> PageTable:
    """Build the page table of the chosen rows, without the pages, which only the device will know."""
    starts = np.arange(len(lengths) + 1)
    parts = starts, np.minimum(lengths, chosen), starts * chosen, starts[:0]
    return PageTable(*(torch.from_numpy(part.astype(np.int32)) for part in parts))
