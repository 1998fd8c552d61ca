"""Dense and mixture-of-experts blocks. Each returns the sum over the ranks."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from latentserve.kernels.quantised import Weight, alternate, format_of
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import Matrices, Routing
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.layers.cpu_experts import Host
from latentserve.workers.layers.spec import Shard
from latentserve.workers.distributed.gather_scatter import GatherScatter
from latentserve.workers.layers.loading import Weights


class FeedForward(ABC):
    ranks: Collectives

    def __call__(self, x: Tensor, spread: GatherScatter | None = None) -> Tensor:
        if spread:
            return spread.reduce_scatter(self.partial(spread.all_gather(x)))
        return self.ranks.all_reduce(self.partial(x))

    @abstractmethod
    def partial(self, x: Tensor) -> Tensor:
        """What this rank adds to the sum."""


class Mlp(FeedForward):
    def __init__(self, columns: range, weights: Weights, ranks: Collectives) -> None:
        self.kernels = weights.kernels
        self.ranks = ranks
        self.matrices = load_blocks([weights]) if columns else None

    def partial(self, x: Tensor) -> Tensor:
        return self.kernels.mlp(x, *self.matrices) if self.matrices else torch.zeros_like(x)


class Experts(FeedForward):
    def __init__(
        self, model: ModelSpec, routing: Routing, shard: Shard, weights: Weights, ranks: Collectives,
        host: Host | None,
    ) -> None:  # fmt: skip
        """With a `host`, the routed experts stay there."""
        self.kernels = weights.kernels
        self.host = host
        self.ranks = ranks
        self.routing = routing
        self.first = shard.experts.start
        self.gate = self.kernels.pack_gate(weights.exact("gate"))
        self.bias = torch.zeros(model.experts, device=self.kernels.device)
        if routing.sigmoid:
            self.bias = weights.exact("gate", "e_score_correction_bias")
        routed = dataclasses.replace(weights, kernels=host.kernels) if host else weights
        experts = [routed.under(f"experts.{expert}") for expert in shard.experts]
        self.matrices = load_blocks(experts) if experts else None
        self.shared = Mlp(shard.shared, weights.under("shared_experts"), ranks)

    def partial(self, x: Tensor) -> Tensor:
        """One sum over the ranks serves both kinds of expert."""
        if not self.matrices:
            return self.shared.partial(x)
        if not self.host:
            return self.shared.partial(x).add_(self.kernels.moe(x, *self.route(x), *self.matrices))
        sent = self.host.send(x, *self.route(x))
        out = self.shared.partial(x)  # The device works on this while the host works on the rest.
        return out.add_(self.host.moe(sent, *self.matrices))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, counted from this rank's first, and their weights."""
        experts, weights = self.kernels.route(x, self.gate, self.bias, self.routing)
        return experts - self.first if self.first else experts, weights


def load_blocks(blocks: list[Weights]) -> tuple[Matrices, Matrices]:
    """Stack SwiGLU blocks as the kernels take them: gate and up rows in alternation, and down."""
    kernels = blocks[0].kernels
    pairs = (alternate(block.read("gate_proj"), block.read("up_proj")) for block in blocks)
    downs = (block.read("down_proj") for block in blocks)
    return kernels.arrange_gated(pack_all(kernels, pairs, len(blocks))), pack_all(kernels, downs, len(blocks))


def pack_all(kernels: Kernels, matrices: Iterator[Weight], count: int) -> Matrices:
    first = next(matrices)
    outputs, inputs = first.shape
    return kernels.pack(itertools.chain([first], matrices), count, outputs, inputs, format_of(first))
