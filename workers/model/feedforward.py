"""Dense and mixture-of-experts blocks. Each returns the sum over the ranks."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from latentserve.kernels.quantised import Weight, alternate, format_of
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import Matrices, Routing
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.model.architecture import Architecture
from latentserve.workers.model.slices import Shard
from latentserve.workers.model.weights import Weights


class Mlp:
    def __init__(self, columns: range, weights: Weights, ranks: Collectives) -> None:
        self.kernels = weights.kernels
        self.ranks = ranks
        self.matrices = load_blocks([weights]) if columns else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.ranks.all_reduce(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """What this rank's columns add to the sum."""
        return self.kernels.mlp(x, *self.matrices) if self.matrices else torch.zeros_like(x)


class Experts:
    def __init__(
        self, model: Architecture, routing: Routing, shard: Shard, weights: Weights, ranks: Collectives
    ) -> None:
        self.kernels = weights.kernels
        self.ranks = ranks
        self.routing = routing
        self.first = shard.experts.start
        self.gate = weights.exact("gate")
        biased = routing.sigmoid
        self.bias = weights.exact("gate", "e_score_correction_bias") if biased else self.gate.new_zeros(model.experts)
        experts = [weights.under(f"experts.{expert}") for expert in shard.experts]
        self.matrices = load_blocks(experts) if experts else None
        self.shared = Mlp(shard.shared, weights.under("shared_experts"), ranks)

    def __call__(self, x: Tensor) -> Tensor:
        out = self.shared.partial(x)  # One all-reduce serves both kinds of expert.
        if self.matrices:
            experts, weights = self.kernels.route(x, self.gate, self.bias, self.routing)
            out += self.kernels.moe(x, experts - self.first if self.first else experts, weights, *self.matrices)
        return self.ranks.all_reduce(out)


def load_blocks(blocks: list[Weights]) -> tuple[Matrices, Matrices]:
    """Stack SwiGLU blocks as the kernels take them: gate and up rows in alternation, and down."""
    kernels = blocks[0].kernels
    pairs = (alternate(block.read("gate_proj"), block.read("up_proj")) for block in blocks)
    downs = (block.read("down_proj") for block in blocks)
    return pack_all(kernels, pairs, len(blocks)), pack_all(kernels, downs, len(blocks))


def pack_all(kernels: Kernels, matrices: Iterator[Weight], count: int) -> Matrices:
    first = next(matrices)
    outputs, inputs = first.shape
    return kernels.pack(itertools.chain([first], matrices), count, outputs, inputs, format_of(first))
