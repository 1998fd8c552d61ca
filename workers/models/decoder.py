"""The decoder: one rank's share of its stage's layers. Each block does its own talking to the other ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import NO_WINDOW, AttentionShape, IndexShape
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.kv_cache.spec import CacheSpec
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.layers.mla.module import AttentionBlock, LatentAttention
from latentserve.workers.layers.batch import Batch, LayerCache
from latentserve.workers.layers.vocabulary.module import Embedding
from latentserve.workers.layers.moe.module import Experts, Mlp
from latentserve.workers.layers.gqa.module import GroupedAttention
from latentserve.workers.layers.cpu_experts import Host
from latentserve.workers.layers.spec import Shard, parts
from latentserve.workers.layers.loading import Source, Weights

ID_PADDING = 8  # Input IDs are gathered in multiples of this.


class Layer:
    def __init__(
        self, model: ModelSpec, shard: Shard, index: int, weights: Weights, ranks: Collectives, host: Host | None
    ) -> None:
        self.attention_norm = weights.exact("input_layernorm")
        sharing_heads = Collectives() if model.data_parallel else ranks
        self.attention = attention_class(model, shard)(model, shard, weights.under("self_attn"), sharing_heads)
        self.mlp_norm = weights.exact("post_attention_layernorm")
        self.mlp: Mlp | Experts
        if model.routing and index >= model.dense_layers:
            own_host = host if host and index in host.layers else None
            self.mlp = Experts(model, model.routing, shard, weights.under("mlp"), ranks, own_host)
        else:
            self.mlp = Mlp(shard.mlp, weights.under("mlp"), ranks)


def attention_class(model: ModelSpec, shard: Shard) -> type[AttentionBlock]:
    if not shard.heads:
        return AttentionBlock
    return GroupedAttention if model.grouped else LatentAttention


def index_shape(model: ModelSpec) -> IndexShape | None:
    if not model.indexing:
        return None
    return IndexShape(
        model.indexing.heads, model.indexing.width - model.rope, model.rope, PAGE_SIZE, model.indexing.chosen
    )


class Decoder:
    def __init__(
        self, model: ModelSpec, source: Source, kernels: Kernels, ranks: Collectives, context: int,
        progress: Callable[[float], object], host: Host | None = None, fp8_cache: bool = False,
    ) -> None:  # fmt: skip
        model = replace(model, tied=source.model.tied)
        self.arrange(model, kernels, ranks, context, fp8_cache)
        self.host = host
        self.turns = model.rotary.table(context).to(kernels.device)

        shard = self.shards[ranks.rank]
        weights = Weights(source, kernels, parts(model, shard))
        if model.is_last_stage:
            self.head = weights.pack(weights.read("model.embed_tokens" if model.tied else "lm_head"))
            self.norm = weights.exact("model.norm") * model.logit_scale
        if model.is_first_stage:
            tied_head = self.head if model.tied and model.is_last_stage else None
            self.embedding = Embedding(shard.vocabulary, weights, tied_head)
        self.layers = []
        for index in model.own_layers:
            weights.under(f"model.layers.{index + 1}").prefetch()
            self.layers.append(Layer(model, shard, index, weights.under(f"model.layers.{index}"), ranks, host))
            progress(len(self.layers) / len(model.own_layers))

    def arrange(self, model: ModelSpec, kernels: Kernels, ranks: Collectives, context: int, fp8_cache: bool) -> None:
        """All that needs no weights."""
        self.model = model
        self.kernels = kernels
        self.ranks = ranks
        self.context = context
        self.shards = [Shard.of(model, rank, ranks.size) for rank in range(ranks.size)]
        self.vocabulary_widths = [len(shard.vocabulary) for shard in self.shards]
        shard = self.shards[ranks.rank]
        self.cache_spec = CacheSpec.of(model, str(kernels.dtype).removeprefix("torch."), fp8_cache)
        self.own_cache_spec = self.cache_spec.on_rank(shard.groups)
        self.attention_shape = AttentionShape(
            len(shard.heads), model.latent, model.rope, PAGE_SIZE, model.scale,
            len(shard.groups), not model.grouped, model.window or NO_WINDOW, fp8_cache,
        )  # fmt: skip
        self.index_shape = index_shape(model)
        self.received: Tensor | None = None  # Where a step finds the rows of the stage before.
        self.states: Tensor | None = None  # Where it leaves its own, for the next stage or a prediction layer.
        self.keeps_every_state = False  # Otherwise only those of the tokens that need logits.

    def new_rows(self, tokens: int) -> Tensor:
        """For `received` or `states`. A recorded step needs them where they never move."""
        return torch.zeros(tokens, self.model.hidden, dtype=self.kernels.activations, device=self.kernels.device)

    def join_pipeline(self, max_tokens: int) -> None:
        if not self.model.is_first_stage:
            self.received = self.new_rows(max_tokens).normal_()  # Zeros would let any fast path pass its trial.
        if not self.model.is_last_stage:
            self.states = self.new_rows(max_tokens)
            self.keeps_every_state = True

    def __call__(self, ids: Tensor, batch: Batch, cache: list[LayerCache]) -> Tensor | None:
        """ids: [tokens]. The last stage's rank 0 gets float32 logits, if any."""
        if self.keeps_every_state:
            return self.finish(self.last_states(ids, batch, cache, None), batch.logit_rows)
        return self.finish(self.last_states(ids, batch, cache, batch.logit_rows), None)

    def finish(self, x: Tensor, rows: Tensor | None) -> Tensor | None:
        """From last states to the logits of those in `rows`, or of all."""
        wanted = x if rows is None else x[rows]
        if self.states is not None:
            kept = x if self.keeps_every_state else wanted
            self.states[: len(kept)] = kept
        return self.logits(wanted) if len(wanted) and self.model.is_last_stage else None

    def last_states(self, ids: Tensor, batch: Batch, cache: list[LayerCache], rows: Tensor | None) -> Tensor:
        """Of the tokens in `rows`, or of all."""
        norm = self.kernels.norm
        epsilon = self.model.epsilon
        spread = batch.spread
        stream = spread.own_rows(self.first_rows(ids)) if spread else self.first_rows(ids)
        turns = self.turns[batch.positions]
        update = None  # Each norm first adds the last block's result to the stream.
        for layer, pages in zip(self.layers, cache, strict=True):
            wanted = rows if layer is self.layers[-1] else None  # Once the cache is complete, no others matter.
            x = norm(stream, layer.attention_norm, epsilon, update)
            update = layer.attention(x, turns, batch, pages, None if spread else wanted)
            if spread and layer is self.layers[-1]:  # The rows that this MLP gathers stay, for what follows.
                stream = spread.all_gather(stream.add_(update))
                update = spread = None
            if wanted is not None:
                stream = stream[wanted]
                if not len(wanted):
                    return stream
            update = layer.mlp(norm(stream, layer.mlp_norm, epsilon, update), spread)
        assert update is not None
        return norm(stream, self.norm, epsilon, update) if self.model.is_last_stage else stream.add_(update)

    def first_rows(self, ids: Tensor) -> Tensor:
        if self.received is None:
            return self.embed(self.agree_on(ids))
        return self.ranks.broadcast(self.received[: len(ids)].clone())

    def real_tokens(self, count: int) -> AbstractContextManager[None]:
        """For steps in which nobody reads the results of the tokens after these, so that the host can skip them."""
        return self.host.only_first(count) if self.host else nullcontext()

    def agree_on(self, ids: Tensor) -> Tensor:
        """Every rank adds a padded row of IDs, and all use rank 0's."""
        return self.ranks.all_gather(F.pad(ids, (0, -len(ids) % ID_PADDING)))[0, : len(ids)]

    def embed(self, ids: Tensor) -> Tensor:
        found = self.embedding(ids)
        if self.model.embedding_scale != 1:
            found.mul_(self.model.embedding_scale)
        return self.ranks.all_reduce(found)

    def logits(self, x: Tensor) -> Tensor | None:
        own = self.kernels.linear(x, self.head)
        padding = max(self.vocabulary_widths) - own.shape[1]
        shares = self.ranks.gather(F.pad(own, (0, padding)) if padding else own)
        if shares is None:
            return None
        if len(self.shards) == 1:
            return own.float()
        unpadded = [share[:, :width] for share, width in zip(shares, self.vocabulary_widths, strict=True)]
        return torch.cat(unpadded, 1).float()
