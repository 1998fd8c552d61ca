"""FlashInfer's attention over expanded keys: one launch for all of a step's sequences."""

import torch
from flashinfer.prefill import BatchPrefillWithRaggedKVCacheWrapper
from torch import Tensor

from latentserve.kernels.cuda.backend import PREFILL_ATTENTION
from latentserve.kernels.cuda.flash.workspace import KernelsWithWorkspace
from latentserve.kernels.cuda.selection import Candidate
from latentserve.kernels.prefill import starts_of
from latentserve.kernels.transfer import pinned
from latentserve.kernels.types import PrefillShape

WIDTHS = {(128, 128), (192, 128), (256, 256)}  # The supported (key, value) widths. Each is its own module.


def offer(kernels: KernelsWithWorkspace) -> None:
    def open_attention(shape: PrefillShape) -> FlashInferPrefill:
        return FlashInferPrefill(kernels, shape)

    def takes(shape: PrefillShape) -> bool:
        return (shape.key, shape.value) in WIDTHS and kernels.dtype.itemsize == 2

    kernels.selection.candidates[PREFILL_ATTENTION].append(Candidate("flashinfer", open_attention, takes))


class FlashInferPrefill:
    def __init__(self, kernels: KernelsWithWorkspace, shape: PrefillShape) -> None:
        self.kernels = kernels
        self.shape = shape
        # By default FlashInfer would take cuDNN on Blackwell, which plans for each new length.
        self.wrapper = BatchPrefillWithRaggedKVCacheWrapper(kernels.workspace, "NHD", backend=kernels.generation)

    def plan(self, queries: list[int], keys: list[int], causal: bool, with_lse: bool) -> None:
        shape = self.shape
        self.with_lse = with_lse
        self.wrapper.plan(
            self._starts(queries), self._starts(keys), num_qo_heads=shape.heads, num_kv_heads=shape.heads,
            head_dim_qk=shape.key, head_dim_vo=shape.value, causal=causal, sm_scale=shape.scale,
            q_data_type=self.kernels.dtype,
        )  # fmt: skip

    def run(self, query: Tensor, key: Tensor, key_rope: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
        key = torch.cat([key, key_rope], dim=2)
        if self.with_lse:
            return self.wrapper.run(query, key, value, return_lse=True, lse_base="ln")
        return self.wrapper.run(query, key, value), None

    def _starts(self, counts: list[int]) -> Tensor:
        return pinned(torch.tensor(starts_of(counts), dtype=torch.int32), self.kernels.device)
