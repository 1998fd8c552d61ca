"""The decoder: one rank's share of every layer, joined by two sums per layer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.types import AttentionShape
from latentserve.workers.collectives import Collectives
from latentserve.workers.model.architecture import Architecture
from latentserve.workers.model.attention import LatentAttention
from latentserve.workers.model.batch import Batch
from latentserve.workers.model.feedforward import Experts, Mlp
from latentserve.workers.model.shards import Shard
from latentserve.workers.model.weights import Weights
from latentserve.workers.pages import PAGE_SIZE

ID_PADDING = 8  # Input IDs are gathered in multiples of this.


class Layer:
    def __init__(self, model: Architecture, shard: Shard, index: int, weights: Weights) -> None:
        self.attention_norm = weights.exact("input_layernorm.weight")
        self.attention = LatentAttention(model, shard.heads, weights.under("self_attn")) if shard.heads else None
        self.mlp_norm = weights.exact("post_attention_layernorm.weight")
        dense, block = index < model.dense_layers, weights.under("mlp")
        self.mlp = Mlp(model, shard.mlp, block) if dense else Experts(model, shard, block)


class Decoder:
    def __init__(
        self, model: Architecture, weights: Weights, ranks: Collectives, context: int, progress: Callable[[float], None]
    ) -> None:
        self.model, self.kernels, self.ranks, self.context = model, weights.kernels, ranks, context
        shards = [Shard.of(model, rank, ranks.size) for rank in range(ranks.size)]
        shard, self.vocabulary_widths = shards[ranks.rank], [len(shard.vocabulary) for shard in shards]
        self.attention_shape = AttentionShape(len(shard.heads), model.latent, model.rope, PAGE_SIZE, model.scale)
        self.turns = model.rotary.table(context).to(self.kernels.device)

        self.first_token = shard.vocabulary.start
        self.head = weights.pack(weights.read("model.embed_tokens" if model.tied else "lm_head", shard.vocabulary))
        # A row of zeros at each end stands for the tokens of the other ranks.
        self.embedding = F.pad(weights.read("model.embed_tokens", shard.vocabulary), (0, 0, 1, 1))
        self.embedding = self.embedding.to(self.kernels.device, self.kernels.dtype)
        self.norm = weights.exact("model.norm.weight")
        self.layers = []
        for index in range(model.layers):
            self.layers.append(Layer(model, shard, index, weights.under(f"model.layers.{index}")))
            progress((index + 1) / model.layers)

    def __call__(self, ids: Tensor, batch: Batch, cache: Tensor) -> Tensor | None:
        """ids: [tokens]; cache: [layers, pages, page_size, latent + rope]. Rank 0 gets float32 logits, if any."""
        norm, add_up, epsilon = self.kernels.norm, self.ranks.all_reduce, self.model.epsilon
        stream, update, turns = add_up(self.embed(self.agree_on(ids))), None, self.turns[batch.positions]
        for layer, pages in zip(self.layers, cache, strict=True):
            x = norm(stream, layer.attention_norm, epsilon, update)
            update = layer.attention(x, turns, batch, pages) if layer.attention else torch.zeros_like(x)
            if layer is self.layers[-1] and batch.logit_rows is not None:
                # The cache is complete, so the rest matters only to the tokens that need logits.
                if not len(batch.logit_rows):
                    return None
                stream, update = stream[batch.logit_rows], update[batch.logit_rows]
            update = add_up(layer.mlp(norm(stream, layer.mlp_norm, epsilon, add_up(update))))
        return self.logits(norm(stream, self.norm, epsilon, update))

    def agree_on(self, ids: Tensor) -> Tensor:
        """Every rank adds a padded row of IDs, and all use rank 0's."""
        return self.ranks.all_gather(F.pad(ids, (0, -len(ids) % ID_PADDING)))[0, : len(ids)]

    def embed(self, ids: Tensor) -> Tensor:
        rows = (ids - (self.first_token - 1)).clamp_(0, len(self.embedding) - 1)
        return self.embedding[rows].to(self.kernels.activations)

    def logits(self, x: Tensor) -> Tensor | None:
        own, widths = self.kernels.linear(x, self.head), self.vocabulary_widths
        parts = self.ranks.gather(F.pad(own, (0, max(widths) - own.shape[1])) if own.shape[1] < max(widths) else own)
        if parts is None:
            return None
        return (
            torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], 1) if widths[1:] else own
        ).float()
