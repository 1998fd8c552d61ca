"""Multi-head latent attention, for one rank's heads."""

import dataclasses
import functools
from typing import TypeVar

import torch
from torch import Tensor

from latentserve.kernels.prefill import merge
from latentserve.kernels.quantized import Weight, dequantize
from latentserve.kernels.types import NO_SLOT, Attention, AttentionShape, Capacity
from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.block import LayerContext, Mixer
from latentserve.workers.layers.linear import Linear, adapt
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Delta, Deltas, Sites, Stacked, Update
from latentserve.workers.layers.mla.expansion import Expansion, Keys, MlaPlan
from latentserve.workers.layers.mla.sharded import ShardedAttention
from latentserve.workers.layers.mla.spec import MlaSpec

Spec = TypeVar("Spec", bound=MlaSpec)


class LatentAttention(Mixer[Spec]):
    def __init__(self, spec: Spec, context: LayerContext, kind: int) -> None:
        super().__init__(spec, context, kind)
        self.shape = AttentionShape(self.heads, spec.latent, spec.rope, PAGE_SIZE, spec.scale, fp8=context.fp8_cache)
        query = "q_a_proj" if spec.query_latent else "q_proj"
        rows = ["kv_a_proj_with_mqa"] if spec.owner is None else []
        self.down = Linear(self.kernels, query, *rows, arrange=self._arrange_down)
        self.query_up = Linear(self.kernels, "q_b_proj", arrange=self._interleave_heads) if spec.query_latent else None
        self.gate = Linear(self.kernels, "g_proj") if spec.output_gates else None
        self.out = Linear(self.kernels, "o_proj")
        self.up_updates: tuple[Update, Update, Update] | None = None  # For `key_up`, `absorb` and `value_up`.

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.down.load(weights)
        self.down_bias = self._read_bias(weights) if self.spec.bias else None
        if self.query_up:
            self.query_norm = weights.exact("q_a_layernorm")
            self.query_up.load(weights)
        self.latent_norm = weights.exact("kv_a_layernorm") if self.spec.owner is None else None
        self.key_up, self.absorb, self.value_up = (weights.pack_stack(up, self.heads) for up in self._read_up(weights))
        if self.gate:
            self.gate.load(weights)
        self.out.load(weights)
        # Quantized weights lose far more than attention in 16 bits does.
        self.shape = dataclasses.replace(self.shape, rounded=self.out.is_quantized)

    def adapt(self, sites: Sites) -> None:
        adapt(sites, self.down, self.query_up, self.gate, self.out)

        def open_part(part: int, width: int) -> Update | None:
            build = functools.partial(self._up_factors, sites, part)
            return sites.open([sites.name("kv_b_proj")], build, (1, self.spec.latent), (self.heads, width))

        key, value = open_part(0, self.spec.nope), open_part(1, self.spec.value)
        self.up_updates = (key, key.transposed(), value) if key and value else None

    def open_plan(self, sharded_cache: bool, fixed: Capacity | None) -> MlaPlan:
        expansion = None if fixed else Expansion(self.spec, self.context, sharded_cache, self.shape.rounded)
        return MlaPlan(self.open_attention(sharded_cache, fixed), expansion)

    def open_attention(self, sharded_cache: bool, fixed: Capacity | None) -> Attention:
        """Make the kernel for the absorbed form."""
        if sharded_cache:
            return ShardedAttention(self.spec, self.context, self.shape, fixed)
        return self.kernels.attention(self.shape, fixed)

    def forward(self, x: Tensor, batch: Batch, cos_sin: Tensor, state: LayerState) -> Tensor:
        query, _ = self.project_and_store(x, batch, cos_sin, state)
        mixed = batch.attend(functools.partial(self.attend, state), self.heads * self.spec.value, query)
        return self.project_out(x, mixed)

    def project_out(self, x: Tensor, mixed: Tensor) -> Tensor:
        """Project the heads' outputs [tokens, heads * value], which the block's input `x` may first gate."""
        if self.gate:
            gates = self.kernels.sigmoid(self.gate(x))
            mixed = (mixed.unflatten(1, (gates.shape[1], -1)) * gates[..., None]).flatten(1)
        return self.out(mixed)

    def project_and_store(self, x: Tensor, batch: Batch, cos_sin: Tensor, state: LayerState) -> tuple[Tensor, Tensor]:
        """Write each token's row to the cache. Returns the queries [tokens, heads, nope + rope], and their latent."""
        spec = self.spec
        projected = self.down(x)
        if self.down_bias is not None:
            projected += self.down_bias
        if spec.owner is None:
            query, rows = projected.tensor_split([-spec.latent - spec.rope], dim=1)
            slots = batch.slots
        else:  # The kernel that rotates the queries is given nothing to store.
            query, rows = projected, projected.new_zeros(len(x), spec.latent + spec.rope)
            slots = torch.full_like(batch.slots, NO_SLOT)
        query_latent = query
        if self.query_up:
            query_latent = self.kernels.norm(query, self.query_norm, spec.latent_epsilon)
            query = self.query_up(query_latent)
        if spec.query_scaling:
            query.mul_(spec.query_scaling.factors(batch.positions)[:, None])
        query = query.view(x.shape[0], self.heads, -1)
        self.kernels.rotate_and_store(
            query[..., spec.nope :], rows, self.latent_norm, spec.latent_epsilon, cos_sin, slots, state["kv"]
        )
        return query, query_latent

    def attend(self, state: LayerState, batch: Batch, query: Tensor) -> Tensor:
        plan: MlaPlan = batch.plans[self.kind]
        parts = [self.absorbed(query[: plan.absorbed], plan.attention, state["kv"])] if plan.absorbed else []
        for prefill in plan.expanded:
            results = (self.expanded(query[prefill.tokens], keys, state["kv"]) for keys in prefill.parts)
            parts.append(functools.reduce(merge, results)[0].to(query.dtype))
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).flatten(1)

    def absorbed(self, query: Tensor, attention: Attention, cache: Tensor) -> Tensor:
        """Take the query into the latent space, attend to the cache as it is, and bring the result back."""
        nope, rope = query.tensor_split([self.spec.nope], dim=2)
        latent = self.kernels.head_linear(nope, self.absorb)
        if self.up_updates:
            self.up_updates[1].add(latent, nope)
        mixed, _ = attention.run(latent, rope, cache)
        out = self.kernels.head_linear(mixed, self.value_up)
        return self.up_updates[2].add(out, mixed) if self.up_updates else out

    def expanded(self, query: Tensor, keys: Keys, cache: Tensor) -> tuple[Tensor, Tensor | None]:
        latent, rope = keys.rows(cache)[:, None].expand(-1, self.heads, -1).tensor_split([self.spec.latent], dim=2)
        key = self.kernels.head_linear(latent, self.key_up)
        value = self.kernels.head_linear(latent, self.value_up)
        if self.up_updates:
            self.up_updates[0].add(key, latent, tokens=keys.tokens())
            self.up_updates[2].add(value, latent, tokens=keys.tokens())
        return keys.attention.run(query, key, rope, value)

    def _up_factors(self, sites: Sites, part: int, deltas: Deltas) -> Stacked:
        """Cut an adapter's `kv_b_proj` by head, for the keys (part 0) or the values. They share the first factor."""
        spec, name = self.spec, sites.name("kv_b_proj")
        if spec.key_up_transposed:
            a, b = deltas[name]
            keys, values = b.unflatten(0, (spec.heads, -1)).tensor_split([spec.nope], dim=1)
            own_values = sites.own(sites.name("v_b_proj"), Delta(a, values.flatten(0, 1))).b
            parts = keys[list(spec.own_heads(self.context.shard))], own_values.unflatten(0, (self.heads, -1))
            return a[None], parts[part].mT
        a, b = sites.own(name, deltas[name])
        return a[None], b.unflatten(0, (self.heads, -1)).tensor_split([spec.nope], dim=1)[part].mT

    def _read_bias(self, weights: Weights) -> Tensor:
        """Read the bias of `down`. A query that has no latent has no bias."""
        spec = self.spec
        none = torch.zeros(self.heads * (spec.nope + spec.rope), device=self.kernels.device)
        parts = [weights.exact("q_a_proj", "bias") if spec.query_latent else none]
        if spec.owner is None:
            parts.append(spec.rotary.interleave(weights.exact("kv_a_proj_with_mqa", "bias")[:, None]).flatten())
        return torch.cat(parts).to(self.kernels.activations)

    def _read_up(self, weights: Weights) -> tuple[list[Weight], list[Weight], list[Weight]]:
        """Each head's `key_up`, its transpose, and `value_up`."""
        if self.spec.key_up_transposed:
            absorb = self._by_head(weights.read("k_b_proj"))
            return [dequantize(head).T for head in absorb], absorb, self._by_head(weights.read("v_b_proj"))
        heads = self._by_head(weights.read("kv_b_proj"))
        key_up = [head[: self.spec.nope] for head in heads]
        return key_up, [dequantize(head).T for head in key_up], [head[self.spec.nope :] for head in heads]

    def _by_head(self, weight: Weight) -> list[Weight]:
        rows = len(weight) // self.heads
        return [weight[first : first + rows] for first in range(0, len(weight), rows)]

    def _arrange_down(self, query: Tensor, *key_value: Tensor) -> Tensor:
        query = query if self.spec.query_latent else self._interleave_heads(query)
        return torch.cat([query, *map(self.spec.rotary.interleave, key_value)])

    def _interleave_heads(self, query: Tensor) -> Tensor:
        return self.spec.rotary.interleave(query.unflatten(0, (self.heads, -1))).flatten(0, 1)
