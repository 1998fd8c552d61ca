"""A linear layer: one matrix, or several that multiply the same input."""

from collections.abc import Callable

import torch
from torch import Tensor

from latentserve.kernels.quantized import can_join, map_rows
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import Matrices
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Sites, Update


class Linear:
    """Several matrices are fused into one, unless their formats differ, as in most GGUF files."""

    def __init__(self, kernels: Kernels, *names: str, arrange: Callable[..., Tensor] | None = None) -> None:
        """`arrange` takes each matrix's rows, and joins them in the order in which the outputs are wanted."""
        self.kernels = kernels
        self.names = names
        self.arrange = arrange
        self.matrices: list[Matrices] = []
        self.order: Tensor | None = None  # The permutation of the outputs, if the matrices are not fused.
        self.update: Update | None = None

    def load(self, weights: Weights) -> None:
        matrices = [weights.read(name) for name in self.names]
        if self.arrange and can_join(*matrices):
            matrices = [map_rows(self.arrange, *matrices)]
        elif self.arrange:
            counts = [len(matrix) for matrix in matrices]
            row_numbers = torch.arange(sum(counts))[:, None].split(counts)
            self.order = self.arrange(*row_numbers).flatten().to(self.kernels.device)
        self.matrices = [weights.pack(matrix) for matrix in matrices]

    def adapt(self, sites: Sites) -> None:
        self.update = sites.matrix(*self.names, arrange=self.arrange)

    @property
    def is_quantized(self) -> bool:
        return any(matrix.format for matrix in self.matrices)

    def __call__(self, x: Tensor) -> Tensor:
        if self.order is None:
            y = self.kernels.linear(x, self.matrices[0])
        else:
            y = torch.cat([self.kernels.linear(x, matrix) for matrix in self.matrices], 1).index_select(1, self.order)
        return self.update.add(y, x) if self.update else y


def adapt(sites: Sites, *linears: Linear | None) -> None:
    for linear in filter(None, linears):
        linear.adapt(sites)
