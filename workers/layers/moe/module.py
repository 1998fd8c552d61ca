"""A mixture of experts, for one rank's experts or its columns of each."""

import dataclasses

import torch
from torch import Tensor

from latentserve.workers.layers.block import FeedForward, LayerContext
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.mlp.module import Mlp, load_gated
from latentserve.workers.layers.moe.spec import MoeSpec


class Experts(FeedForward):
    def __init__(self, spec: MoeSpec, context: LayerContext) -> None:
        super().__init__(context)
        self.spec = spec
        self.cpu = context.cpu_experts
        self.own, _ = spec.own_experts(context.shard)
        self.shared = Mlp(spec.shared, context)

    def load(self, weights: Weights) -> None:
        self.gate = self.kernels.pack_gate(weights.exact("gate"))
        self.bias = torch.zeros(self.spec.experts, device=self.kernels.device)
        if self.spec.routing.sigmoid:
            self.bias = weights.exact("gate", "e_score_correction_bias")
        routed = dataclasses.replace(weights, kernels=self.cpu.kernels) if self.cpu else weights
        experts = [routed.under(f"experts.{each}") for each in self.own]
        self.matrices = load_gated(experts, self.spec.activation) if experts else None
        self.shared.load(weights.under("shared_experts"))

    def forward(self, x: Tensor) -> Tensor:
        """Return the shared and the routed experts' outputs added together, so that one all-reduce serves both."""
        if not self.matrices:
            return self.shared.forward(x)
        if not self.cpu:
            return self.shared.forward(x).add_(self.kernels.moe(x, *self.route(x), *self.matrices))
        sent = self.cpu.send(x, *self.route(x))
        out = self.shared.forward(x)  # The device works on this while the CPU works on the rest.
        return out.add_(self.cpu.moe(sent, *self.matrices))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's experts, counted from this rank's first, and their weights."""
        experts, weights = self.kernels.route(x, self.gate, self.bias, self.spec.routing)
        return experts - self.own.start if self.own.start else experts, weights
