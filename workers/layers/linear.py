"""Several matrices that multiply the same input."""

from collections.abc import Callable

import torch
from torch import Tensor

from latentserve.kernels.quantised import Weight, format_of, map_rows
from latentserve.workers.layers.loading import Weights


class Projection:
    """They are fused into one, unless their formats differ, as in most GGUF files."""

    def __init__(self, weights: Weights, arrange: Callable[..., Tensor], *matrices: Weight) -> None:
        """`arrange` joins the matrices' rows, in the order in which the outputs are wanted."""
        self.kernels = weights.kernels
        self.order: Tensor | None = None
        if len({format_of(matrix) for matrix in matrices}) == 1:
            self.matrices = [weights.pack(map_rows(arrange, *matrices))]
            return
        self.matrices = [weights.pack(matrix) for matrix in matrices]
        counts = [len(matrix) for matrix in matrices]
        row_numbers = torch.arange(sum(counts))[:, None].split(counts)
        self.order = arrange(*row_numbers).flatten().to(self.kernels.device)

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [self.kernels.linear(x, matrix) for matrix in self.matrices]
        return outputs[0] if self.order is None else torch.cat(outputs, dim=1).index_select(1, self.order)
