"""A dense gated MLP, for one rank's columns."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.quantized import alternate
from latentserve.kernels.types import Activation, Matrices
from latentserve.workers.layers.block import FeedForward, LayerContext
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Sites, Update
from latentserve.workers.layers.mlp.spec import MlpSpec


class GatedUpdates(NamedTuple):
    gate_up: Update | None
    down: Update | None


class Mlp(FeedForward):
    def __init__(self, spec: MlpSpec, context: LayerContext) -> None:
        super().__init__(context)
        self.activation = spec.activation
        self.columns = context.shard.columns(spec.width)
        self.updates: GatedUpdates | None = None

    def load(self, weights: Weights) -> None:
        self.matrices = load_gated([weights], self.activation) if self.columns else None

    def adapt(self, sites: Sites) -> None:
        self.updates = adapt_gated([sites], self.matrices[0].halves) if self.matrices else None

    def forward(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        if not self.matrices:
            return torch.zeros_like(x)
        if not self.updates:
            return self.kernels.mlp(x, *self.matrices)
        (gate_up, down), (first, second) = self.matrices, self.updates
        both = self.kernels.linear(x, gate_up)
        hidden = self.kernels.activate(first.add(both, x) if first else both, gate_up.activation, gate_up.halves)
        out = self.kernels.linear(hidden, down)
        return second.add(out, hidden) if second else out


def load_gated(blocks: list[Weights], activation: Activation) -> tuple[Matrices, Matrices]:
    """Stack gated MLPs as the kernels take them: gate and up rows in alternation, and down."""
    first = blocks[0]
    pairs = ((block.read("gate_proj"), block.read("up_proj")) for block in blocks)
    downs = (block.read("down_proj") for block in blocks)
    pair = next(pairs)
    gate_up = first.kernels.pack_pairs(itertools.chain([pair], pairs), len(blocks), pair[0])
    gate_up = dataclasses.replace(gate_up, activation=activation)
    return first.kernels.arrange_gated(gate_up), first.pack_stack(downs, len(blocks))


def adapt_gated(blocks: list[Sites], halves: bool = False) -> GatedUpdates | None:
    """Open the updates for what `load_gated` stacked. `halves` is as `Matrices` has it."""
    arrange: Callable[..., Any] = (lambda gate, up: torch.cat([up, gate])) if halves else alternate
    gate_up = blocks[0].stack(blocks, ["gate_proj", "up_proj"], arrange)
    down = blocks[0].stack(blocks, ["down_proj"])
    return GatedUpdates(gate_up, down) if gate_up or down else None
