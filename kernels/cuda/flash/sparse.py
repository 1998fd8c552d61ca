"""Sparse attention on FlashInfer's paged latent attention, with each chosen row, or pool of rows, for a page."""

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.cuda.backend import SPARSE_ATTENTION
from latentserve.kernels.cuda.flash.attention import MAX_TILES, FlashInferAttention, takes
from latentserve.kernels.cuda.flash.workspace import KernelsWithWorkspace
from latentserve.kernels.cuda.selection import Candidate
from latentserve.kernels.transfer import pinned, upload
from latentserve.kernels.types import AttentionShape, Capacity, PageTable


def offer(kernels: KernelsWithWorkspace) -> None:
    def open_attention(shape: AttentionShape, fixed: Capacity | None) -> FlashInferSparseAttention:
        return FlashInferSparseAttention(kernels, shape, bool(fixed))

    candidate = Candidate("flashinfer", open_attention, lambda shape: takes(shape, kernels.dtype))
    kernels.selection.candidates[SPARSE_ATTENTION].append(candidate)


class FlashInferSparseAttention:
    """Each sequence has one query and at least one key.

    FlashInfer plans from the lengths alone, and reads the pages as it runs. So it is planned with zeros for pages, in
    buffers of ours, and each layer writes its choice over those. It allows no gap between two sequences' pages.
    """

    def __init__(self, kernels: KernelsWithWorkspace, shape: AttentionShape, fixed: bool) -> None:
        self.kernels = kernels
        self.shape = shape
        self.fixed = fixed
        self.overflow = kernels.plain_attention(shape)
        self.dense: FlashInferAttention | None = None
        self.zeros = torch.zeros(0, dtype=torch.int32)

    def plan(self, table: PageTable, causal: bool) -> None:
        sequences = len(table.lengths)
        self.overflowing = sequences > MAX_TILES and not self.fixed
        if self.overflowing:
            return self.overflow.plan(table, causal)
        if not (self.dense and self.fixed):
            self._reserve(Capacity(sequences, int(table.page_starts[-1])))
        assert self.dense
        counts = -(-table.lengths // self.shape.page_size)
        starts = F.pad(counts.cumsum(0).int(), (1, 0))
        pages = int(starts[-1])
        # A sequence's only query sees all its keys either way, and this way none is checked for having no keys.
        self.dense.plan(PageTable(table.query_starts, table.lengths, starts, self.zeros[:pages]), causal=True)
        gaps, counts = upload(torch.stack([(table.page_starts - starts)[:-1], counts]), self.kernels.device)
        torch.arange(pages, out=self.sources[:pages]).add_(gaps.repeat_interleave(counts, output_size=pages))

    def use_pages(self, pages: Tensor) -> None:
        if self.overflowing:
            return self.overflow.use_pages(pages)
        assert self.dense
        torch.index_select(pages, 0, self.sources, out=self.dense.buffers["kv_indices"][: len(self.sources)])

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        if self.overflowing:
            return self.overflow.run(query, query_rope, cache)
        assert self.dense
        return self.dense.run(query, query_rope, cache.view(-1, self.shape.page_size, cache.shape[2]))

    def _reserve(self, capacity: Capacity) -> None:
        """FlashInfer takes buffers of ours for one number of sequences only."""
        device = self.kernels.device
        self.dense = FlashInferAttention(self.kernels, self.shape, capacity, self.overflow)
        self.sources = torch.zeros(capacity.pages, dtype=torch.int32, device=device)  # Indices into the gapped pages.
        if len(self.zeros) < capacity.pages:
            self.zeros = pinned(torch.zeros(capacity.pages, dtype=torch.int32), device)
