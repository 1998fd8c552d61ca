"""FlashInfer's latent attention for Blackwell's tensor cores, in the decode graphs.

Of the kernels behind `trtllm_batch_decode_with_kv_cache_mla`, this takes the one in CuTe DSL. TensorRT-LLM's own needs
pages of 32 or 64 rows, and gives no log-sum-exp if the sequences differ in their counts of queries.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from flashinfer.mla import trtllm_batch_decode_with_kv_cache_mla
from torch import Tensor

from latentserve.kernels.cuda.flash.workspace import KernelsWithWorkspace
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import Attention, AttentionShape, Capacity, PageTable

TILE = 128  # The kernel takes this many query rows, and this many keys, at a time.


class CuteDecode:
    """The kernel is always causal, so `open_other` opens the attention that serves the other plans."""

    def __init__(
        self, kernels: KernelsWithWorkspace, shape: AttentionShape, fixed: Capacity, open_other: Callable[[], Attention]
    ) -> None:
        self.kernels, self.shape, self.other = kernels, shape, functools.cache(open_other)
        self.queries = min(fixed.queries, TILE // shape.heads)
        pages_to_a_tile = TILE // shape.page_size
        width = -(-fixed.pages // (fixed.sequences * pages_to_a_tile)) * pages_to_a_tile
        zeros = functools.partial(torch.zeros, dtype=torch.int32, device=kernels.device)
        self.pages, self.lengths = zeros(fixed.sequences, width), zeros(fixed.sequences)
        self.query_starts = zeros(fixed.sequences + 1)

    def plan(self, table: PageTable, causal: bool) -> None:
        self.causal = causal
        if not causal:
            return self.other().plan(table, causal)
        parts = *in_runs(table, self.queries), table.pages
        words = upload(torch.from_numpy(np.concatenate(parts, dtype=np.int32)), self.kernels.device)
        query_starts, lengths, page_starts, pages = words.split([len(part) for part in parts])
        self.query_starts.copy_(query_starts)
        self.lengths.copy_(lengths)
        # Past a sequence's end, its row names other pages of the step. The kernel masks those.
        columns = torch.arange(int(table.page_starts.diff().max()), device=self.kernels.device)
        self.pages[:, : len(columns)] = pages[(page_starts[:, None] + columns).clamp_(max=len(pages) - 1)]

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        if not self.causal:
            return self.other().run(query, query_rope, cache)
        shape = self.shape
        return trtllm_batch_decode_with_kv_cache_mla(
            torch.cat([query, query_rope], dim=2), cache, self.kernels.workspace,
            qk_nope_head_dim=128, kv_lora_rank=shape.latent, qk_rope_head_dim=shape.rope,  # It ignores the first.
            block_tables=self.pages, seq_lens=self.lengths, max_seq_len=self.pages.shape[1] * shape.page_size,
            cum_seq_lens_q=self.query_starts, max_q_len=self.queries, bmm1_scale=shape.scale,
            backend="cute-dsl", return_lse=True, return_lse_base="basee",
        )  # fmt: skip


def in_runs(table: PageTable, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut each sequence's queries into runs of at most `most`, the count that the kernel is compiled for.

    Return the runs' query starts, lengths and page starts. A graph has as many sequences as queries, so the runs fit,
    and those left over have one key and no query.
    """
    starts = table.query_starts.numpy()
    owners = np.repeat(np.arange(len(table.lengths)), np.diff(starts))
    firsts = np.flatnonzero((np.arange(len(owners)) - starts[owners]) % most == 0)
    owners, ends, spare = owners[firsts], np.append(firsts[1:], starts[-1]), (0, len(table.lengths) - len(firsts))
    lengths = table.lengths.numpy()[owners] - (starts[owners + 1] - ends)
    return (
        np.pad(np.append(0, ends), spare, "edge"),
        np.pad(lengths, spare, constant_values=1),
        np.pad(table.page_starts.numpy()[owners], spare),
    )
