"""The Triton backend, with FlashInfer's kernels on offer as fast paths."""

import dataclasses
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from latentserve.kernels.cuda.backend import EXPERTS, MATMULS
from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.cuda.flash import attention, filters, fp4, fp8, prefill, sparse
from latentserve.kernels.cuda.flash import routing as router
from latentserve.kernels.cuda.flash.layouts import Layouts
from latentserve.kernels.cuda.flash.workspace import KernelsWithWorkspace
from latentserve.kernels.fast_paths import Operation
from latentserve.kernels.formats import WeightFormat
from latentserve.kernels.quantized import Quantized, Weight
from latentserve.kernels.types import AttentionShape, Matrices, PageTable, Routing


class FlashInferKernels(KernelsWithWorkspace):
    name = "flashinfer"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, chip: Chip | None = None, fp8_activations: bool = True
    ) -> None:
        super().__init__(device, dtype, chip, fp8_activations)
        for module in (attention, sparse, prefill, filters, fp8, router):
            module.offer(self)
        self.matmul_layouts = Layouts(self.selection.kinds[MATMULS])
        self.expert_layouts = Layouts(self.selection.kinds[EXPERTS])
        fp4.offer(self, self.matmul_layouts, self.expert_layouts)

    def fix_layouts(self) -> None:
        super().fix_layouts()
        self.matmul_layouts.offered.clear()
        self.expert_layouts.offered.clear()

    def operations(self, most_tokens: int) -> list[Operation]:
        in_own_layouts = self.matmul_layouts.operations(most_tokens) + self.expert_layouts.operations(most_tokens)
        return super().operations(most_tokens) + in_own_layouts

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
        input_scales = []

        def noted() -> Iterator[Weight]:
            for matrix in matrices:
                input_scales.append(float(matrix.input_scale) if isinstance(matrix, Quantized) else 0.0)
                yield matrix

        packed = super().pack(noted(), count, outputs, inputs, format)
        return fp8.with_block_scales(dataclasses.replace(packed, input_scales=tuple(input_scales)))

    def arrange_gated(self, gate_up: Matrices) -> Matrices:
        return fp8.with_block_scales(super().arrange_gated(gate_up))

    def lookup(self, rows: Tensor, table: Matrices) -> Tensor:
        self.matmul_layouts.exclude(table)  # It may be a tied head too.
        return super().lookup(rows, table)

    def linear(self, x: Tensor, weight: Matrices) -> Tensor:
        return (self.matmul_layouts.kernel(weight) or super().linear)(x, weight)

    def route(
        self, x: Tensor, gate: Tensor, bias: Tensor, routing: Routing, given: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        if given is not None or offsets is not None or len(x) > router.MOST_TOKENS:
            return super().route(x, gate, bias, routing, given, offsets)
        operands = gate, bias, routing
        return self.selection.kernel(router.ROUTER, "", (*gate.shape, routing), len(x), *operands)(x, *operands)

    def moe(self, x: Tensor, experts: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        kernel = self.expert_layouts.kernel(experts.shape[1], gate_up, down) or super().moe
        return kernel(x, experts, weights, gate_up, down)
