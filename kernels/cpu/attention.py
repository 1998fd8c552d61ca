"""Attention over the C kernels."""

import ctypes
import dataclasses

import torch
from torch import Tensor

from latentserve.kernels.types import AttentionShape, Capacity, PageTable

CACHE_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.uint8: 2}  # As vector.h numbers them.


class CpuAttention:
    def __init__(self, native: ctypes.CDLL, pool: int, shape: AttentionShape, fixed: Capacity | None) -> None:
        self.native = native
        self.pool = pool
        self.shape = shape
        self.buffers: list[Tensor] = []
        if fixed:
            sizes = fixed.sequences + 1, fixed.sequences, fixed.sequences + 1, fixed.pages
            self.buffers = [torch.empty(size, dtype=torch.int32) for size in sizes]

    def plan(self, table: PageTable, causal: bool) -> None:
        parts = table.query_starts, table.lengths, table.page_starts, table.pages
        for buffer, part in zip(self.buffers, parts, strict=False):
            buffer[: len(part)] = part
        self.table = PageTable(*self.buffers) if self.buffers else table
        self.causal = causal

    def use_pages(self, pages: Tensor) -> None:
        self.table = dataclasses.replace(self.table, pages=pages)

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        shape, table, tokens = self.shape, self.table, query.shape[0]
        out, lse = torch.empty(tokens, shape.heads, shape.latent), torch.empty(tokens, shape.heads)
        self.native.attend(
            self.pool, query.data_ptr(), *query.stride()[:2], query.shape[2],
            query_rope.data_ptr(), *query_rope.stride()[:2], shape.rope, shape.heads,
            cache.data_ptr(), CACHE_TYPES[cache.dtype], shape.page_size, shape.groups, shape.latent + shape.rope,
            shape.latent, table.lengths.shape[0], table.query_starts.data_ptr(), table.lengths.data_ptr(),
            table.page_starts.data_ptr(), table.pages.data_ptr(), self.causal, shape.window, shape.scale,
            out.data_ptr(), lse.data_ptr(),
        )  # fmt: skip
        return out, lse
