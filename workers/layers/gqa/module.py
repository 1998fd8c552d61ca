"""Grouped-query attention, for one rank's heads. A cache row is [value | key] for each of its groups."""

import dataclasses
import functools

import torch
from torch import Tensor

from latentserve.kernels.types import NO_WINDOW, AttentionShape, Capacity
from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.block import LayerContext, Mixer, Plan
from latentserve.workers.layers.gqa.spec import GqaSpec
from latentserve.workers.layers.linear import Linear, adapt
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Sites


class GroupedAttention(Mixer[GqaSpec]):
    def __init__(self, spec: GqaSpec, context: LayerContext, kind: int) -> None:
        super().__init__(spec, context, kind)
        [state] = spec.state(context.shard)
        self.shape = AttentionShape(
            self.heads, spec.width, spec.width, PAGE_SIZE, spec.width**-0.5, groups=len(state.held),
            latent_in_key=False, window=spec.window or NO_WINDOW, fp8=context.fp8_cache,
        )  # fmt: skip
        self.projection = Linear(self.kernels, "q_proj", "k_proj", "v_proj", arrange=self._fused)
        self.out = Linear(self.kernels, "o_proj")
        self.bias: Tensor | None = None

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.projection.load(weights)
        self.out.load(weights)
        self.shape = dataclasses.replace(self.shape, rounded=self.out.is_quantized)
        if self.spec.bias:
            bias = self._fused(*(weights.exact(name, "bias")[:, None] for name in self.projection.names))
            self.bias = bias.flatten().to(self.kernels.activations)
        norms = (weights.exact(name) for name in ("q_norm", "k_norm") if weights.has(name))
        self.norms = [self.spec.rotary.interleave(norm[:, None]).flatten() for norm in norms]

    def adapt(self, sites: Sites) -> None:
        adapt(sites, self.projection, self.out)

    def open_plan(self, sharded_cache: bool, fixed: Capacity | None) -> Plan:
        return Plan(self.kernels.attention(self.shape, fixed))

    def forward(self, x: Tensor, batch: Batch, cos_sin: Tensor, state: LayerState) -> Tensor:
        width = self.spec.width
        projected = self.projection(x)
        if self.bias is not None:
            projected += self.bias
        query, rows = projected.view(x.shape[0], -1, width).tensor_split([self.heads], dim=1)
        if (epsilon := self.spec.head_norm_epsilon) is not None:
            for heads, weight in zip((query, rows[:, 1::2]), self.norms, strict=True):
                heads.copy_(self.kernels.norm(heads.reshape(-1, width).contiguous(), weight, epsilon).view(heads.shape))
        cache = state["kv"]
        self.kernels.rotate_and_store(query, rows.flatten(1), None, 0.0, cos_sin, batch.slots, cache, self.shape.groups)
        return self.out(batch.attend(functools.partial(self.attend, cache), self.heads * width, query))

    def attend(self, cache: Tensor, batch: Batch, query: Tensor) -> Tensor:
        return batch.plans[self.kind].attention.run(query[..., :0], query, cache)[0].flatten(1)

    def _fused(self, *projections: Tensor) -> Tensor:
        query, key, value = (each.unflatten(0, (-1, self.spec.width)) for each in projections)
        rows = torch.stack([value, self.spec.rotary.interleave(key)], dim=1)
        return torch.cat([self.spec.rotary.interleave(query).flatten(0, 1), rows.flatten(0, 2)])
