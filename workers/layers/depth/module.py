"""Attention over depth. A token's row of the stream holds its running sum, and then each sum that was banked."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.workers.layers.depth.spec import FINAL_QUERY, MIXER_QUERY, MLP_QUERY, DepthSpec
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.residual.module import Residual, Stream


class Reader(NamedTuple):
    """How one block reads the stream."""

    query: Tensor
    norm: Tensor
    banked: int  # The sums that are in the bank by now.
    banks: bool = False  # Whether the running sum joins them once it has been read.


class DepthAttention(Residual):
    def __init__(self, spec: DepthSpec, kernels: Kernels) -> None:
        super().__init__(spec, kernels)
        self.spec = spec

    def load_layer(self, weights: Weights, index: int) -> tuple[Reader, Reader]:
        mixer_norm, mlp_norm = super().load_layer(weights, index)
        before, after = self.spec.banked_before(index), self.spec.banked_before(index + 1)
        mixer = Reader(self._query(weights, MIXER_QUERY), mixer_norm, before, banks=after > before)
        return mixer, Reader(self._query(weights, MLP_QUERY), mlp_norm, after)

    def load_final(self, weights: Weights, scale: float) -> Reader:
        norm = super().load_final(weights, scale)
        return Reader(self._query(weights, FINAL_QUERY), norm, self.spec.banked_before(self.spec.layers))

    def expand(self, embedded: Tensor) -> Stream:
        return Stream(F.pad(embedded, (0, self.spec.width - self.spec.hidden)))

    def read(self, stream: Stream, loaded: Reader) -> Tensor:
        update = stream.take_update()
        sums = stream.rows.unflatten(1, (-1, self.spec.hidden))
        x = self.kernels.attend_over_depth(
            sums[:, : 1 + loaded.banked], loaded.query, loaded.norm, self.epsilon, update
        )
        if loaded.banks:
            sums[:, 1 + loaded.banked].copy_(sums[:, 0])
            sums[:, 0].zero_()
        return x

    def settle(self, stream: Stream) -> Tensor:
        update = stream.take_update()
        assert update is not None
        stream.rows[:, : self.spec.hidden].add_(update)
        return stream.rows

    def _query(self, weights: Weights, name: str) -> Tensor:
        query = weights.exact(f"{name}_proj")
        return query if self.spec.joined_queries else query * weights.exact(f"{name}_norm")
