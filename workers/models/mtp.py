"""A checkpoint's MTP layer, which predicts a token from the token before it and the model's final hidden state."""

from collections.abc import Callable

import torch
from torch import Tensor

from latentserve.workers.layers.linear import Linear
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.models.source import Source


class MtpDecoder(Decoder):
    """A decoder of one layer. It shares the model's embedding and head, which the checkpoint only repeats for it."""

    def __init__(self, main: Decoder, max_tokens: int) -> None:
        # The layer's experts are placed like those of the model's last layer.
        cpu_experts = main.cpu_experts if main.has_cpu_experts(len(main.model.layers) - 1) else None
        super().__init__(main.model.mtp, main.kernels, main.ranks, main.context, cpu_experts, main.fp8_cache)
        self.main = main
        self.embedding = main.embedding
        self.head = main.head
        self.merge = Linear(self.kernels, "eh_proj")
        self.given = self.new_rows(max_tokens, self.model.hidden)
        self.states = self.new_rows(max_tokens, self.model.hidden)
        main.states = self.new_rows(max_tokens, self.model.hidden)
        main.keeps_every_state = True

    def has_cpu_experts(self, layer: int) -> bool:
        return bool(self.cpu_experts)

    def load(self, source: Source, progress: Callable[[float], object] = bool) -> None:
        model = self.main.model
        rotary = self.model.mixers[0].rotary
        shared = [table for kind, table in enumerate(self.main.rotary_tables) if model.mixers[kind].rotary == rotary]
        self.rotary_tables = shared[:1] or [rotary.table(self.context).to(self.kernels.device)]
        specs = by_name([model.vocabulary.embedding_weight(self.shard), *model.mtp_weights(self.shard)])
        if not model.is_first_stage:
            self.embedding.load(Weights(source, self.kernels, specs), self.head)
        weights = Weights(source, self.kernels, specs).under(f"model.layers.{len(model.layers)}")
        self.token_norm = weights.exact("enorm")
        self.state_norm = weights.exact("hnorm")
        self.merge.load(weights)
        self.layers[0].load(weights, len(model.layers))
        self.norm = weights.exact("shared_head.norm")

    def embed(self, ids: Tensor) -> Tensor:
        """Combine each token's embedding with its hidden state in `given`."""
        epsilon = self.model.residual.epsilon
        token = self.kernels.norm(self.embedding(ids), self.token_norm, epsilon)
        state = self.kernels.norm(self.given[: len(ids)], self.state_norm, epsilon)
        return self.merge(torch.cat([token, state], dim=1))
