"""What every kind of attention shares, and multi-head latent attention for one rank's heads."""

import functools

import torch
from torch import Tensor

from latentserve.kernels.prefill import merge
from latentserve.kernels.quantised import Weight, map_rows, widen
from latentserve.kernels.sparse import SparseAttention
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.layers.batch import Batch, Keys, LayerCache
from latentserve.workers.layers.sparse.module import Indexer
from latentserve.workers.layers.linear import Projection
from latentserve.workers.layers.spec import Shard
from latentserve.workers.layers.loading import Weights

LATENT_EPSILON = 1e-6  # The two inner norms do not follow rms_norm_eps.
MIN_EXPANDED_TOKENS = 64  # Expanding costs a few calls per sequence, which a short chunk does not repay.


def cheaper_expanded(model: ModelSpec, tokens: int, keys: int) -> bool:
    """Expanding projects every key instead of every query, and in return makes each pair's product narrower."""
    pairs = tokens * (keys - tokens // 2)
    projection = model.latent * (model.nope + model.value)
    saved = pairs * (2 * model.latent - model.nope - model.value)
    return (
        not model.grouped
        and tokens >= MIN_EXPANDED_TOKENS
        and not (model.indexing and keys > model.indexing.chosen)  # Past that, some keys are not chosen.
        and saved > (keys - tokens) * projection
    )


class AttentionBlock:
    """The sum over the ranks, and all that a rank with no heads needs."""

    def __init__(self, model: ModelSpec, shard: Shard, weights: Weights, ranks: Collectives) -> None:
        self.model = model
        self.heads = len(shard.heads)
        self.kernels = weights.kernels
        self.ranks = ranks
        self.output_bias = None
        if weights.has("o_proj", "bias"):
            self.output_bias = weights.exact("o_proj", "bias").to(self.kernels.activations)

    def __call__(self, x: Tensor, turns: Tensor, batch: Batch, cache: LayerCache, wanted: Tensor | None) -> Tensor:
        """Store every token's row, and return the result for the `wanted` tokens, or for all. x: [tokens, hidden]."""
        out = self.partial(x, turns, batch, cache)
        if self.output_bias is not None:
            out += self.output_bias
        if wanted is None:
            return self.ranks.all_reduce(out)
        return self.ranks.all_reduce(out[wanted]) if len(wanted) else out[:0]

    def partial(self, x: Tensor, turns: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """What this rank's heads add to the sum."""
        return torch.zeros_like(x)


class LatentAttention(AttentionBlock):
    def __init__(self, model: ModelSpec, shard: Shard, weights: Weights, ranks: Collectives) -> None:
        super().__init__(model, shard, weights, ranks)
        query = map_rows(self._interleave_heads, weights.read("q_b_proj" if model.query_latent else "q_proj"))
        self.query_up = None
        if model.query_latent:
            self.query_norm = weights.exact("q_a_layernorm")
            self.query_up = weights.pack(query)
            query = weights.read("q_a_proj")
        key_value = map_rows(model.rotary.interleave, weights.read("kv_a_proj_with_mqa"))
        self.down = Projection(weights, lambda *parts: torch.cat(parts), query, key_value)
        self.down_bias = self._read_bias(weights, len(query)) if model.attention_bias else None
        self.latent_norm = weights.exact("kv_a_layernorm")
        self.key_up, self.absorb, self.value_up = map(weights.pack_stack, self._read_up(weights))
        self.out = weights.pack(weights.read("o_proj"))
        self.indexer = None
        if model.indexing and weights.has("indexer.wk"):
            self.indexer = Indexer(model.indexing, model.rope, weights.under("indexer"))

    def partial(self, x: Tensor, turns: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        model = self.model
        kernels = self.kernels
        projected = self.down(x)
        if self.down_bias is not None:
            projected += self.down_bias
        query, rows = projected.tensor_split([-model.latent - model.rope], dim=1)
        indexed: tuple[Tensor, ...] = ()
        if self.query_up:
            query_latent = kernels.norm(query, self.query_norm, LATENT_EPSILON)
            query = kernels.linear(query_latent, self.query_up)
            if self.indexer and cache.index_keys is not None:
                indexed = self.indexer(x, query_latent, turns, batch, cache.index_keys)
        if model.query_scaling:
            query.mul_(model.query_scaling.factors(batch.positions)[:, None])
        query = query.view(x.shape[0], self.heads, -1)
        kernels.rotate_and_store(
            query[..., model.nope :], rows, self.latent_norm, LATENT_EPSILON, turns, batch.slots, cache.rows
        )
        mixed = batch.attend(functools.partial(self.attend, cache), self.heads * model.value, query, *indexed)
        return kernels.linear(mixed, self.out)

    def attend(self, cache: LayerCache, batch: Batch, query: Tensor, *indexed: Tensor) -> Tensor:
        parts = []
        if batch.absorbed:
            if indexed:
                assert isinstance(batch.attention, SparseAttention) and cache.index_keys is not None
                index_query, head_weights = (each[: batch.absorbed] for each in indexed)
                batch.attention.choose(index_query, head_weights, cache.index_keys)
            parts.append(self.absorbed(query[: batch.absorbed], batch, cache.rows))
        for prefill in batch.expanded:
            results = (self.expanded(query[prefill.tokens], keys, cache.rows) for keys in prefill.parts)
            parts.append(functools.reduce(merge, results)[0].to(query.dtype))
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).flatten(1)

    def absorbed(self, query: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Take the query into the latent space, attend to the cache as it is, and bring the result back."""
        nope, rope = query.tensor_split([self.model.nope], dim=2)
        mixed, _ = batch.attention.run(self.kernels.head_linear(nope, self.absorb), rope, cache)
        return self.kernels.head_linear(mixed, self.value_up)

    def expanded(self, query: Tensor, keys: Keys, cache: Tensor) -> tuple[Tensor, Tensor | None]:
        latent, rope = keys.rows(cache)[:, None].expand(-1, self.heads, -1).tensor_split([self.model.latent], dim=2)
        key = torch.cat([self.kernels.head_linear(latent, self.key_up), rope], dim=2)
        value = self.kernels.head_linear(latent, self.value_up)
        return keys.attention.run(query, key, value)

    def _read_bias(self, weights: Weights, query_width: int) -> Tensor:
        """For the outputs of `down`. A query that has no latent has no bias."""
        key_value = self.model.rotary.interleave(weights.exact("kv_a_proj_with_mqa", "bias")[:, None]).flatten()
        query = weights.exact("q_a_proj", "bias") if self.model.query_latent else key_value.new_zeros(query_width)
        return torch.cat([query, key_value]).to(self.kernels.activations)

    def _read_up(self, weights: Weights) -> tuple[list[Weight], list[Weight], list[Weight]]:
        """Each head's `key_up`, its transpose, and `value_up`. A transpose crosses the blocks, so it is widened."""
        if self.model.key_up_transposed:
            absorb = self._by_head(weights.read("k_b_proj"))
            return [widen(head).T for head in absorb], absorb, self._by_head(weights.read("v_b_proj"))
        heads = self._by_head(weights.read("kv_b_proj"))
        key_up = [head[: self.model.nope] for head in heads]
        return key_up, [widen(head).T for head in key_up], [head[self.model.nope :] for head in heads]

    def _by_head(self, weight: Weight) -> list[Weight]:
        rows = len(weight) // self.heads
        return [weight[first : first + rows] for first in range(0, len(weight), rows)]

    def _interleave_heads(self, query: Tensor) -> Tensor:
        return self.model.rotary.interleave(query.unflatten(0, (self.heads, -1))).flatten(0, 1)
