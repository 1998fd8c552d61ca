"""Sparse attention whose queries are scaled by their position, in attention and in the indexer."""

import functools

import torch.nn.functional as F
from torch import Tensor

from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.sparse.module import SparseLatentAttention


class Scaling:
    def __init__(self, weights: Weights) -> None:
        self.scale = weights.exact("softmax_scaling", "scale")
        self.bias = weights.exact("softmax_scaling", "bias")

    def apply(self, query: Tensor, log_lengths: Tensor) -> None:
        """Scale query [tokens, heads, width] in place. log_lengths: [tokens, 1]."""
        query.mul_(self.bias.addcmul(log_lengths, self.scale)[..., None])


class SsmaxAttention(SparseLatentAttention):
    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.scaling = Scaling(weights)
        if self.indexer:
            self.index_scaling = Scaling(weights.under("indexer"))
            self.index_norm = [weights.exact("indexer.q_input_norm", kind) for kind in ("weight", "bias")]

    def forward(self, x: Tensor, batch: Batch, cos_sin: Tensor, state: LayerState) -> Tensor:
        log_lengths = batch.positions[:, None].float().log1p_()
        query, _ = self.project_and_store(x, batch, cos_sin, state)
        self.scaling.apply(query, log_lengths)
        scoring: tuple[Tensor, ...] = ()
        if self.indexer:
            weight, bias = self.index_norm
            normed = F.layer_norm(x.float(), x.shape[1:], weight, bias, self.spec.index_epsilon).to(x.dtype)
            scoring = self.indexer(x, normed, cos_sin, batch.slots, state["index"])
            self.index_scaling.apply(scoring[0], log_lengths)
        work = functools.partial(self.choose_and_attend, state)
        return self.project_out(x, batch.attend(work, self.heads * self.spec.value, query, *scoring))
