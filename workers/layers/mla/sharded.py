"""--shard-cache: page p is on rank p % N alone. Every rank attends over its own pages for all heads."""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.types import AttentionShape, Capacity, PageTable
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.layers.block import LayerContext
from latentserve.workers.layers.mla.spec import MlaSpec


def own_keys(table: PageTable, rank: int, size: int) -> PageTable:
    """Make each query a sequence of the local keys that it may see, so that no mask is needed despite the gaps."""
    query_starts = table.query_starts.numpy()
    pages = table.pages.numpy()
    is_own = pages % size == rank
    own_before = np.concatenate([[0], is_own.cumsum()])

    # For each query: its position, and where its sequence's first page and its own page are in the table.
    queries = np.diff(query_starts)
    positions = np.arange(query_starts[-1]) + np.repeat(table.lengths.numpy() - query_starts[1:], queries)
    first = np.repeat(table.page_starts.numpy()[:-1], queries)
    last = first + positions // PAGE_SIZE

    whole_pages = own_before[last] - own_before[first]
    lengths = whole_pages * PAGE_SIZE + is_own[last] * (positions % PAGE_SIZE + 1)
    page_starts = np.concatenate([[0], (whole_pages + is_own[last]).cumsum()])
    chosen = np.repeat(own_before[first] - page_starts[:-1], np.diff(page_starts)) + np.arange(page_starts[-1])
    local_pages = pages[is_own] // size
    parts = np.arange(len(lengths) + 1), lengths, page_starts, local_pages[chosen]
    return PageTable(*(torch.from_numpy(part.astype(np.int32)) for part in parts))


class ShardedAttention:
    """Causal attention for this rank's heads, over a cache that all the ranks hold together."""

    def __init__(self, spec: MlaSpec, context: LayerContext, shape: AttentionShape, fixed: Capacity | None) -> None:
        self.ranks = ranks = context.ranks
        self.shape = shape
        self.padded_heads = max(len(spec.own_heads(shard)) for shard in context.shard.of_every_rank())
        self.inner = context.kernels.attention(dataclasses.replace(shape, heads=self.padded_heads * ranks.size), fixed)

    def plan(self, table: PageTable, causal: bool) -> None:
        self.inner.plan(own_keys(table, self.ranks.rank, self.ranks.size), causal=False)

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        own = F.pad(torch.cat([query, query_rope], dim=2), (0, 0, 0, self.padded_heads - self.shape.heads))
        every = self.ranks.all_gather(own).transpose(0, 1).flatten(1, 2)
        out, lse = self.inner.run(every[..., : self.shape.latent], every[..., self.shape.latent :], cache)
        total = self.ranks.all_gather(lse).logsumexp(0)  # It is finite, as some rank holds the query's own key.
        out = self.ranks.all_reduce(out.mul_((lse - total).exp_()[..., None]))
        first = self.ranks.rank * self.padded_heads
        heads = slice(first, first + self.shape.heads)
        return out[:, heads], total[:, heads]
