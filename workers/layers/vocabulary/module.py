"""One rank's rows of the embedding. A token of another rank gives zeros, so that the ranks' results can be added."""

import torch
from torch import Tensor

from latentserve.kernels.quantised import Quantised
from latentserve.kernels.types import Matrices
from latentserve.workers.layers.loading import Weights


class Embedding:
    def __init__(self, tokens: range, weights: Weights, tied_head: Matrices | None) -> None:
        self.kernels = weights.kernels
        self.first = tokens.start
        self.table: Matrices | Tensor
        if tied_head and tied_head.format:
            self.table = tied_head
            return
        rows = weights.read("model.embed_tokens")
        if isinstance(rows, Quantised):
            self.table = weights.pack(rows)
            return
        # A row of zeros at each end stands for the tokens of the other ranks.
        self.table = torch.zeros(len(rows) + 2, rows.shape[1], dtype=self.kernels.dtype, device=self.kernels.device)
        self.table[1:-1] = rows

    def __call__(self, ids: Tensor) -> Tensor:
        if isinstance(self.table, Matrices):
            return self.kernels.lookup(ids - self.first if self.first else ids, self.table)
        rows = (ids - (self.first - 1)).clamp_(0, len(self.table) - 1)
        return self.table[rows].to(self.kernels.activations)
