"""A checkpoint's own drafter. An MTP layer predicts a token from the token before it and the model's hidden state."""

from collections.abc import Callable

import torch
from torch import Tensor

from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.linear import Linear
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.residual.module import Stream
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.models.source import Source


class BundledDecoder(Decoder):
    """A decoder of a few layers. It shares the model's embedding and head, which the checkpoint only repeats for it."""

    def __init__(self, main: Decoder) -> None:
        # Its experts are placed like those of the model's last layer.
        cpu_experts = main.cpu_experts if main.has_cpu_experts(len(main.model.layers) - 1) else None
        super().__init__(main.model.mtp, main.kernels, main.ranks, main.context, cpu_experts, main.fp8_cache)
        self.main = main
        self.embedding = main.embedding
        self.head = main.head
        main.keeps_every_state = True

    def has_cpu_experts(self, layer: int) -> bool:
        return bool(self.cpu_experts)

    def load(self, source: Source, progress: Callable[[float], object] = bool) -> None:
        model = self.main.model
        rotary = self.model.mixers[0].rotary
        shared = [table for kind, table in enumerate(self.main.rotary_tables) if model.mixers[kind].rotary == rotary]
        self.rotary_tables = shared[:1] or [rotary.table(self.context).to(self.kernels.device)]
        specs = by_name([model.vocabulary.embedding_weight(self.shard), *model.mtp_weights(self.shard)])
        weights = Weights(source, self.kernels, specs)
        if not model.is_first_stage:
            self.embedding.load(weights, self.head)
        by_layer = [weights.under(model.mtp_kind.prefix(model, index)) for index in self.layers]
        for index, layer in self.layers.items():
            layer.load(by_layer[index], len(model.layers) + index)
        self.load_outer(by_layer[0], by_layer[-1])

    def load_outer(self, first: Weights, last: Weights) -> None:
        """Load `MtpSpec.outer_weights`, from among the tensors of the first and of the last layer."""
        raise NotImplementedError


class MtpDecoder(BundledDecoder):
    """DeepSeek V3's MTP layer, whose hidden states are those that the head reads."""

    def __init__(self, main: Decoder, max_tokens: int) -> None:
        super().__init__(main)
        self.given = self.new_rows(max_tokens, self.model.residual.width)  # A pass's input.
        self.served_states = self.watch(main)
        self.own_states = self.watch(self)  # A further draft reads these in place of the model's.

    def watch(self, decoder: Decoder) -> Tensor:
        """Return the buffer in which the decoder will leave each step's hidden states."""
        decoder.states = torch.zeros_like(self.given)
        return decoder.states

    def load_outer(self, first: Weights, last: Weights) -> None:
        self.token_norm = first.exact("enorm")
        self.state_norm = first.exact("hnorm")
        self.merge = Linear(self.kernels, "eh_proj")
        self.merge.load(first)
        self.norm = last.exact("shared_head.norm")

    def embed(self, ids: Tensor, batch: Batch) -> Stream:
        """Combine each token's embedding with its hidden state in `given`."""
        epsilon = self.model.residual.epsilon
        token = self.kernels.norm(self.embedding(ids), self.token_norm, epsilon)
        state = self.kernels.norm(self.given[: len(ids)], self.state_norm, epsilon)
        return Stream(self.merge(torch.cat([token, state], dim=1)))


class StreamsMtpDecoder(MtpDecoder):
    """DeepSeek V4's MTP layer, whose hidden states are all the residual streams, before the head collapses them."""

    def watch(self, decoder: Decoder) -> Tensor:
        states = torch.zeros_like(self.given)

        def keep(rows: Tensor, data_parallel: object) -> None:
            states[: len(rows)] = rows

        decoder.taps[len(decoder.model.layers)] = keep
        return states

    def load_outer(self, first: Weights, last: Weights) -> None:
        self.token_norm = first.exact("enorm")
        self.state_norm = first.exact("hnorm")
        self.project_token = Linear(self.kernels, "e_proj")
        self.project_token.load(first)
        self.project_state = Linear(self.kernels, "h_proj")
        self.project_state.load(first)
        self.norm = self.residual.load_final(last, 1.0)

    def embed(self, ids: Tensor, batch: Batch) -> Stream:
        """Add each token's embedding to every one of its streams in `given`."""
        hidden, epsilon = self.model.hidden, self.model.residual.epsilon
        token = self.project_token(self.kernels.norm(self.embedding(ids), self.token_norm, epsilon))
        streams = self.kernels.norm(self.given[: len(ids)].view(-1, hidden), self.state_norm, epsilon)
        return Stream((self.project_state(streams).view(len(ids), -1, hidden) + token[:, None]).flatten(1))
