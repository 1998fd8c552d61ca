"""Attention over the C kernels.

Where the processor multiplies bf16, a query's element or a probability is the sum of one or two bf16 `terms`. Two keep
16 bits of it. With no terms, or on other processors, they stay in float32.
"""

import ctypes
import dataclasses

import torch
from torch import Tensor

from latentserve.kernels.cpu.results import Results
from latentserve.kernels.prefill import starts_of
from latentserve.kernels.types import AttentionShape, Capacity, PageTable, PrefillShape

CACHE_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.uint8: 2}  # As vector.h numbers them.


class CpuAttention:
    def __init__(
        self, native: ctypes.CDLL, pool: int, bf16: bool, shape: AttentionShape, fixed: Capacity | None,
        deterministic: bool, results: Results,
    ) -> None:  # fmt: skip
        self.deterministic = deterministic
        self.results = results
        self.native = native
        self.pool = pool
        self.shape = shape
        self.terms = (1 if shape.rounded else 2) if bf16 else 0
        self.buffers: list[Tensor] = []
        if fixed:
            sizes = fixed.sequences + 1, fixed.sequences, fixed.sequences + 1, fixed.pages, fixed.sequences
            self.buffers = [torch.zeros(size, dtype=torch.int32) for size in sizes]

    def plan(self, table: PageTable, causal: bool) -> None:
        parts = table.query_starts, table.lengths, table.page_starts, table.pages, table.skipped
        for buffer, part in zip(self.buffers, parts, strict=False):
            if part is not None:
                buffer[: len(part)] = part
        self.table = table
        if self.buffers:
            query_starts, lengths, page_starts, pages, skipped = self.buffers
            self.table = PageTable(query_starts, lengths, page_starts, pages, skipped=skipped)
        self.causal = causal

    def use_pages(self, pages: Tensor) -> None:
        self.table = dataclasses.replace(self.table, pages=pages)

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        shape, table, tokens = self.shape, self.table, query.shape[0]
        out, lse = self.results.new(tokens, shape.heads, shape.latent), torch.empty(tokens, shape.heads)
        skipped = None if table.skipped is None else table.skipped.data_ptr()
        self.native.attend(
            self.pool, *part(query), *part(query_rope), shape.heads,
            cache.data_ptr(), CACHE_TYPES[cache.dtype], shape.page_size, shape.groups, shape.latent + shape.rope,
            shape.latent, table.lengths.shape[0], table.query_starts.data_ptr(), table.lengths.data_ptr(),
            table.page_starts.data_ptr(), table.pages.data_ptr(), skipped, self.causal, shape.window, self.terms,
            self.deterministic, shape.scale, out.data_ptr(), lse.data_ptr(),
        )  # fmt: skip
        return out, lse


class CpuPrefill:
    def __init__(self, native: ctypes.CDLL, pool: int, bf16: bool, shape: PrefillShape) -> None:
        self.native = native
        self.pool = pool
        self.shape = shape
        # The bf16 kernel has one term for each key and value, and these have not been rounded as the cache's have.
        self.terms = int(bf16 and shape.rounded)

    def plan(self, queries: list[int], keys: list[int], causal: bool, with_lse: bool) -> None:
        self.counts = [torch.tensor(each, dtype=torch.int32) for each in (starts_of(queries), keys, starts_of(keys))]
        self.sequences = len(keys)
        self.causal = causal

    def run(self, query: Tensor, key: Tensor, key_rope: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
        shape = self.shape
        out, lse = torch.empty(len(query), shape.heads, shape.value), torch.empty(len(query), shape.heads)
        self.native.attend_expanded(
            self.pool, *part(query), *part(key), *part(key_rope), *part(value), shape.heads,
            self.sequences, *(each.data_ptr() for each in self.counts), self.causal, self.terms, shape.scale,
            out.data_ptr(), lse.data_ptr(),
        )  # fmt: skip
        return out, lse


def part(x: Tensor) -> tuple[int, int, int, int]:
    """Describe x [tokens, heads, width] as attention.h's `Part` does."""
    return x.data_ptr(), x.stride(0), x.stride(1), x.shape[2]
