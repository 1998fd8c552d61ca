"""The Triton backend, with FlashInfer's kernels on offer as fast paths."""

from collections.abc import Iterable

import torch

from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.cuda.flash import attention, filters, fp8, prefill, sparse
from latentserve.kernels.cuda.flash.workspace import KernelsWithWorkspace
from latentserve.kernels.formats import WeightFormat
from latentserve.kernels.quantized import Weight
from latentserve.kernels.types import AttentionShape, Matrices, PageTable


class FlashInferKernels(KernelsWithWorkspace):
    name = "flashinfer"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, chip: Chip | None = None, fp8_activations: bool = True
    ) -> None:
        super().__init__(device, dtype, chip, fp8_activations)
        for module in (attention, sparse, prefill, filters, fp8):
            module.offer(self)

    def prove(self) -> None:
        """FlashInfer compiles on first use, which fails on a machine without the CUDA toolkit."""
        super().prove()
        if self.dtype.itemsize == 2:
            shape = AttentionShape(16, 512, 64, 16, 1.0)
            table = PageTable(*(torch.tensor(part, dtype=torch.int32) for part in ([0, 1], [1], [0, 1], [0])))
            attention.FlashInferAttention(self, shape, None, self.plain_attention(shape)).plan(table, causal=True)

    def pack(
        self, matrices: Iterable[Weight], count: int, outputs: int, inputs: int, format: WeightFormat | None = None
    ) -> Matrices:
        return fp8.with_block_scales(super().pack(matrices, count, outputs, inputs, format))

    def arrange_gated(self, gate_up: Matrices) -> Matrices:
        return fp8.with_block_scales(super().arrange_gated(gate_up))
