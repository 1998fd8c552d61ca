"""Dense and mixture-of-experts blocks. Each returns this rank's share of the sum."""

import torch
from torch import Tensor

from latentserve.kernels.types import Matrices
from latentserve.workers.model.architecture import Architecture
from latentserve.workers.model.shards import Shard
from latentserve.workers.model.weights import Weights


class Mlp:
    def __init__(self, model: Architecture, columns: range, weights: Weights) -> None:
        self.kernels = weights.kernels
        self.matrices = load_blocks([weights], model.hidden, columns) if columns else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.mlp(x, *self.matrices) if self.matrices else torch.zeros_like(x)


class Experts:
    def __init__(self, model: Architecture, shard: Shard, weights: Weights) -> None:
        self.kernels, self.routing, self.first = weights.kernels, model.routing, shard.experts.start
        self.gate = weights.exact("gate.weight")
        biased = model.routing.sigmoid
        self.bias = weights.exact("gate.e_score_correction_bias") if biased else self.gate.new_zeros(model.experts)
        experts = [weights.under(f"experts.{expert}") for expert in shard.experts]
        self.matrices = load_blocks(experts, model.hidden, shard.expert_columns) if experts else None
        self.shared = Mlp(model, shard.shared, weights.under("shared_experts"))

    def __call__(self, x: Tensor) -> Tensor:
        out = self.shared(x)
        if self.matrices:
            experts, weights = self.kernels.route(x, self.gate, self.bias, self.routing)
            out += self.kernels.moe(x, experts - self.first if self.first else experts, weights, *self.matrices)
        return out


def load_blocks(blocks: list[Weights], hidden: int, columns: range) -> tuple[Matrices, Matrices]:
    """Stack SwiGLU blocks as the kernels take them: gate and up rows in alternation, and down."""
    pack = blocks[0].kernels.pack
    pairs = ([block.read("gate_proj", columns), block.read("up_proj", columns)] for block in blocks)
    gate_up = pack((torch.stack(pair, dim=1).flatten(0, 1) for pair in pairs), len(blocks), 2 * len(columns), hidden)
    down = pack((block.read("down_proj", columns=columns) for block in blocks), len(blocks), hidden, len(columns))
    return gate_up, down
