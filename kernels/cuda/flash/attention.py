"""FlashInfer's paged latent attention at the widths that it is tested at."""

import functools
import math

import torch
from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata
from torch import Tensor

from latentserve.kernels.cuda.backend import ATTENTION
from latentserve.kernels.cuda.flash.cute_decode import CuteDecode
from latentserve.kernels.cuda.flash.workspace import KernelsWithWorkspace
from latentserve.kernels.cuda.selection import Candidate
from latentserve.kernels.transfer import pinned, upload
from latentserve.kernels.types import NO_WINDOW, Attention, AttentionShape, Capacity, PageTable

MAX_TILES = 15000  # In tiles of 64 query rows. FlashInfer's planner holds 16,384, less what split keys add.


def offer(kernels: KernelsWithWorkspace) -> None:
    def open_attention(shape: AttentionShape, fixed: Capacity | None) -> Attention:
        return FlashInferAttention(kernels, shape, fixed, overflow=kernels.plain_attention(shape))

    def open_with_cute(shape: AttentionShape, fixed: Capacity | None) -> Attention:
        """Outside the graphs, the kernel would be compiled again for new sizes of batch."""
        open_other = functools.partial(open_attention, shape, fixed)
        return CuteDecode(kernels, shape, fixed, open_other) if fixed else open_other()

    def cute_takes(shape: AttentionShape) -> bool:
        return takes(shape, kernels.dtype) and shape.rope == 64

    candidates = kernels.selection.candidates[ATTENTION]
    candidates.append(Candidate("flashinfer", open_attention, lambda shape: takes(shape, kernels.dtype)))
    if kernels.chip.capability // 10 == 10 and kernels.dtype == torch.bfloat16:
        candidates.append(Candidate("flashinfer in CuTe DSL", open_with_cute, cute_takes))


def takes(shape: AttentionShape, dtype: torch.dtype) -> bool:
    """Whether FlashInfer takes the shape. Its causal mask is wrong if a 64- or 128-row tile splits a token's heads."""
    has_widths = (shape.latent, shape.latent_in_key, dtype.itemsize) == (512, True, 2) and shape.rope in (0, 64)
    fills_tiles = shape.heads > 0 and 128 % shape.heads == 0
    return has_widths and fills_tiles and shape.window == NO_WINDOW and not shape.fp8


class FlashInferAttention:
    def __init__(
        self, kernels: KernelsWithWorkspace, shape: AttentionShape, fixed: Capacity | None, overflow: Attention
    ) -> None:
        self.kernels, self.shape, self.overflow, self.fixed = kernels, shape, overflow, fixed
        self.buffers: dict[str, Tensor] = {}
        if fixed:
            sizes = {"qo_indptr": fixed.sequences + 1, "kv_indptr": fixed.sequences + 1}
            sizes |= {"kv_indices": fixed.pages + fixed.sequences, "kv_len_arr": fixed.sequences}
            for name, size in sizes.items():
                self.buffers[name] = torch.zeros(size, dtype=torch.int32, device=kernels.device)
            self.keyless = torch.zeros(fixed.sequences, dtype=torch.bool, device=kernels.device)
        self.wrapper = BatchMLAPagedAttentionWrapper(
            kernels.workspace, bool(fixed), backend=kernels.generation, **self.buffers
        )

    def plan(self, table: PageTable, causal: bool) -> None:
        shape, dtype, device = self.shape, self.kernels.dtype, self.kernels.device
        tiles = int(table.query_starts[-1]) * shape.heads // 64 + len(table.lengths)
        self.causal, self.overflowing = causal, tiles > MAX_TILES and not self.fixed
        if self.overflowing:
            return self.overflow.plan(table, causal)
        if not causal:
            keyless = upload((table.lengths == 0).repeat_interleave(table.query_starts.diff()), device)
            self.keyless = self.keyless.copy_(keyless) if self.fixed else keyless
            table = with_a_key_each(table)
        parts = table.query_starts, table.page_starts, table.pages, table.lengths
        self.wrapper.plan(
            metadata=MLAPlanMetadata.csr(*(pinned(part, device) for part in parts)),
            num_heads=shape.heads, head_dim_ckv=shape.latent, head_dim_kpe=shape.rope, page_size=shape.page_size,
            causal=causal, sm_scale=shape.scale, q_data_type=dtype, kv_data_type=dtype,
            query_layout="split", kv_cache_layout="packed", lse_mode="basee",
        )  # fmt: skip

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        if self.overflowing:
            return self.overflow.run(query, query_rope, cache)
        out, lse = self.wrapper.run(
            query=(query.contiguous(), query_rope), kv_cache=cache, return_lse=True, return_lse_base_on_e=True
        )
        if not self.causal:
            out.masked_fill_(self.keyless[:, None, None], 0)
            lse.masked_fill_(self.keyless[:, None], -math.inf)
        return out, lse


def with_a_key_each(table: PageTable) -> PageTable:
    """FlashInfer promises nothing for a sequence without keys. Lend it one from page 0, and drop the result."""
    counts, keyless = table.page_starts.diff(), table.lengths == 0
    pages = table.pages.new_zeros(len(table.pages) + int(keyless.sum()))
    pages[~keyless.repeat_interleave(counts + keyless)] = table.pages
    starts = torch.cat([counts.new_zeros(1), (counts + keyless).cumsum(0).int()])
    return PageTable(table.query_starts, table.lengths.clamp(min=1), starts, pages)
