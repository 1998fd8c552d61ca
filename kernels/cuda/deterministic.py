"""The Triton kernels for --deterministic: one tiling for every batch, no splits, no cuBLAS and no fast paths."""

import dataclasses

import torch
from torch import Tensor

from latentserve.kernels.cuda import matmul
from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.cuda.kda import TritonKda
from latentserve.kernels.kda import Kda, KdaShape
from latentserve.kernels.types import Capacity, Matrices


class DeterministicTritonKernels(TritonKernels):
    deterministic = True
    max_expanded_keys = 0  # Expanded keys give other bits than the absorbed form, which a decode takes.

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip | None = None) -> None:
        super().__init__(device, dtype, dataclasses.replace(chip or Chip.of(device), deterministic=True), False)
        self.selection.candidates.clear()

    def plain_linear(self, x: Tensor, weight: Matrices) -> Tensor:
        return self.head_linear(x[:, None], weight)[:, 0]

    def head_linear(self, x: Tensor, weights: Matrices) -> Tensor:
        return matmul.head_linear(x, weights, self.chip)

    def kda(self, shape: KdaShape, fixed: Capacity | None = None) -> Kda:
        return TritonKda(shape, self.device, fixed, None)
