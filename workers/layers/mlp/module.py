"""A dense gated MLP, for one rank's columns."""

import dataclasses

import torch
from torch import Tensor

from latentserve.kernels.quantized import alternate
from latentserve.kernels.types import Activation, Matrices
from latentserve.workers.layers.block import FeedForward, LayerContext
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.mlp.spec import MlpSpec


class Mlp(FeedForward):
    def __init__(self, spec: MlpSpec, context: LayerContext) -> None:
        super().__init__(context)
        self.activation = spec.activation
        self.columns = context.shard.columns(spec.width)

    def load(self, weights: Weights) -> None:
        self.matrices = load_gated([weights], self.activation) if self.columns else None

    def forward(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        return self.kernels.mlp(x, *self.matrices) if self.matrices else torch.zeros_like(x)


def load_gated(blocks: list[Weights], activation: Activation) -> tuple[Matrices, Matrices]:
    """Stack gated MLPs as the kernels take them: gate and up rows in alternation, and down."""
    first = blocks[0]
    pairs = (alternate(block.read("gate_proj"), block.read("up_proj")) for block in blocks)
    downs = (block.read("down_proj") for block in blocks)
    gate_up = dataclasses.replace(first.pack_stack(pairs, len(blocks)), activation=activation)
    return first.kernels.arrange_gated(gate_up), first.pack_stack(downs, len(blocks))
