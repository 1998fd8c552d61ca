"""Kimi Delta Attention over the C kernel."""

import ctypes

import torch
from torch import Tensor

from latentserve.kernels.kda import KdaInputs, KdaShape, KdaState, KdaWeights
from latentserve.kernels.types import Capacity, PageTable


class CpuKda:
    def __init__(self, native: ctypes.CDLL, pool: int, shape: KdaShape, fixed: Capacity | None) -> None:
        self.native = native
        self.pool = pool
        self.shape = shape
        sizes = (fixed.sequences + 1, fixed.sequences, fixed.sequences) if fixed else ()
        self.buffers = [torch.empty(size, dtype=torch.int32) for size in sizes]

    def plan(self, table: PageTable) -> None:
        assert table.states is not None
        parts = [table.query_starts, table.lengths, table.states]
        for buffer, part in zip(self.buffers, parts, strict=False):
            buffer.copy_(part)
        self.table = self.buffers or parts

    def run(self, inputs: KdaInputs, weights: KdaWeights, state: KdaState) -> Tensor:
        shape = self.shape
        out = torch.empty(inputs.gate.shape)
        self.native.kda(
            self.pool, *(field for each in inputs for field in (each.data_ptr(), each.stride(0))),
            *(each.data_ptr() for each in (*weights, *state)),
            len(self.table[1]), *(each.data_ptr() for each in self.table),
            shape.heads, shape.width, shape.taps, shape.drafts,
            shape.lower_bound is not None, shape.lower_bound or 0.0, shape.epsilon, out.data_ptr(),
        )  # fmt: skip
        return out
