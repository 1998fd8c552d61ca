"""A checkpoint's multi-token prediction layer: from the model's last state and the next token, to the token after."""

import torch
from torch import Tensor

from latentserve.workers.models.decoder import Decoder, Layer
from latentserve.workers.layers.vocabulary.module import Embedding
from latentserve.workers.layers.spec import prediction_parts, vocabulary_part
from latentserve.workers.layers.loading import Source, Weights


class MtpDecoder(Decoder):
    """A decoder of one layer. A checkpoint repeats the model's embedding and head for it, so it uses the model's."""

    def __init__(self, main: Decoder, source: Source, max_tokens: int) -> None:
        model = main.model
        self.arrange(model.prediction_layer, main.kernels, main.ranks, main.context, main.attention_shape.fp8)
        self.turns = main.turns
        self.head = main.head
        last = model.layers - 1  # Its experts go where that layer's are.
        self.host = main.host if main.host and last in main.host.layers else None

        shard = self.shards[self.ranks.rank]
        if model.is_first_stage:
            self.embedding = main.embedding
        else:
            table = Weights(source, self.kernels, {"model.embed_tokens.weight": vocabulary_part(model, shard)})
            self.embedding = Embedding(shard.vocabulary, table, main.head if model.tied else None)
        weights = Weights(source, self.kernels, prediction_parts(model, shard)).under(f"model.layers.{model.layers}")
        self.token_norm = weights.exact("enorm")
        self.state_norm = weights.exact("hnorm")
        self.merge = weights.pack(weights.read("eh_proj"))
        self.layers = [Layer(model, shard, last, weights, self.ranks, self.host)]
        self.norm = weights.exact("shared_head.norm")

        self.given = self.new_rows(max_tokens)
        self.states = self.new_rows(max_tokens)
        main.states = self.new_rows(max_tokens)
        main.keeps_every_state = True

    def embed(self, ids: Tensor) -> Tensor:
        """Each token goes with its row of `given`."""
        token = self.kernels.norm(super().embed(ids), self.token_norm, self.model.epsilon)
        state = self.kernels.norm(self.given[: len(ids)], self.state_norm, self.model.epsilon)
        return self.kernels.linear(torch.cat([token, state], dim=1), self.merge)
