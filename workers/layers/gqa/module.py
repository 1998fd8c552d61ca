"""Grouped-query attention, for one rank's heads. A cache row is [value | key] for each of its groups."""

import functools

import torch
from torch import Tensor

from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.layers.mla.module import AttentionBlock
from latentserve.workers.layers.batch import Batch, LayerCache
from latentserve.workers.layers.linear import Projection
from latentserve.workers.layers.spec import Shard
from latentserve.workers.layers.loading import Weights


class GroupedAttention(AttentionBlock):
    def __init__(self, model: ModelSpec, shard: Shard, weights: Weights, ranks: Collectives) -> None:
        super().__init__(model, shard, weights, ranks)
        self.groups = len(shard.groups)
        self.projection = Projection(weights, self._fused, *(weights.read(f"{name}_proj") for name in "qkv"))
        self.bias = self.norms = None
        if model.attention_bias:
            bias = self._fused(*(weights.exact(f"{name}_proj", "bias")[:, None] for name in "qkv"))
            self.bias = bias.flatten().to(self.kernels.activations)
        if model.head_norms:
            self.norms = [model.rotary.interleave(weights.exact(f"{name}_norm")[:, None]).flatten() for name in "qk"]
        self.out = weights.pack(weights.read("o_proj"))

    def partial(self, x: Tensor, turns: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        kernels = self.kernels
        width = self.model.rope
        projected = self.projection(x)
        if self.bias is not None:
            projected += self.bias
        query, rows = projected.view(x.shape[0], -1, width).tensor_split([self.heads], dim=1)
        if self.norms:
            self._norm_in_place(query, self.norms[0])
            self._norm_in_place(rows[:, 1::2], self.norms[1])
        kernels.rotate_and_store(query, rows.flatten(1), None, 0.0, turns, batch.slots, cache.rows, self.groups)
        return kernels.linear(batch.attend(functools.partial(self.attend, cache), self.heads * width, query), self.out)

    def attend(self, cache: LayerCache, batch: Batch, query: Tensor) -> Tensor:
        return batch.attention.run(query[..., :0], query, cache.rows)[0].flatten(1)

    def _norm_in_place(self, heads: Tensor, weight: Tensor) -> None:
        rows = heads.reshape(-1, self.model.rope).contiguous()
        heads.copy_(self.kernels.norm(rows, weight, self.model.epsilon).view(heads.shape))

    def _fused(self, *projections: Tensor) -> Tensor:
        query, key, value = (each.unflatten(0, (-1, self.model.rope)) for each in projections)
        rows = torch.stack([value, self.model.rotary.interleave(key)], dim=1)
        return torch.cat([self.model.rotary.interleave(query).flatten(0, 1), rows.flatten(0, 2)])
