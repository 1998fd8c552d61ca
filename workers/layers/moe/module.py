"""A mixture of experts, for one rank's experts or its columns of each."""

import dataclasses

import torch
from torch import Tensor

from latentserve.kernels.formats import WeightFormat
from latentserve.kernels.quantized import Weight, format_of
from latentserve.kernels.types import Matrices
from latentserve.workers.layers.block import FeedForward, LayerContext
from latentserve.workers.layers.linear import Linear, adapt
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Sites, Update
from latentserve.workers.layers.mlp.module import GatedUpdates, Mlp, adapt_gated, load_gated
from latentserve.workers.layers.moe.spec import LATENT_DOWN, LATENT_NORM, LATENT_UP, LatentMoeSpec, MoeSpec
from latentserve.workers.protocol.startup import StartupError

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Experts(FeedForward):
    def __init__(self, spec: MoeSpec, context: LayerContext) -> None:
        super().__init__(context)
        self.spec = spec
        self.cpu = context.cpu_experts
        self.own, _ = spec.own_experts(context.shard)
        self.routing = spec.routing
        self.matrices: tuple[Matrices, Matrices] | None = None
        self.picks: Tensor | None = None  # If set, each step leaves its tokens' experts here.
        self.shared = Mlp(spec.shared, context)
        self.updates: GatedUpdates | None = None
        self.gate_update: Update | None = None

    def load(self, weights: Weights) -> None:
        self.gate = self.kernels.pack_gate(weights.exact("gate"))
        self.bias = torch.zeros(self.spec.experts, device=self.kernels.device)
        if weights.has("gate", "e_score_correction_bias"):
            self.bias = weights.exact("gate", "e_score_correction_bias")
        self.table = self._load_table(weights) if self.spec.reads_token_ids else None
        self.picks_repeat = self.table is not None and has_repeats(self.table)
        routed = dataclasses.replace(weights, kernels=self.cpu.kernels) if self.cpu else weights
        experts = [routed.under(f"experts.{each}") for each in self.own]
        shared = weights.under("shared_experts")
        if self.can_join(experts, shared):
            self.routing = dataclasses.replace(self.routing, shared=True)
            self.matrices = load_gated([*experts, shared], self.spec.activation)
        else:
            self.matrices = load_gated(experts, self.spec.activation) if experts else None
            self.shared.load(shared)

    def adapt(self, sites: Sites) -> None:
        self.gate_update = sites.matrix("gate")
        blocks = [sites.under(f"experts.{each}") for each in self.own]
        if self.routing.shared:
            blocks.append(sites.under("shared_experts"))
        else:
            self.shared.adapt(sites.under("shared_experts"))
        self.updates = adapt_gated(blocks) if self.matrices and not self.cpu else None

    def can_join(self, experts: list[Weights], shared: Weights) -> bool:
        """Whether to stack the shared expert after the routed ones, so that it needs no launches of its own."""
        spec = self.spec
        alike = (spec.shared_width, spec.shared_activation) == (spec.width, spec.activation)
        if self.cpu or not alike or len(experts) < spec.experts or not self.kernels.joins_shared_expert:
            return False
        return all(layout_of(experts[0].read(name)) == layout_of(shared.read(name)) for name in PROJECTIONS)

    def forward(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        """Return the shared and the routed experts' outputs added together, so that one all-reduce serves both."""
        if self.matrices and self.routing.shared:
            return self.routed(x, *self.route(x, ids), *self.matrices)
        shared, routed = self.shared_and_routed(x, x, ids)
        return shared if routed is None else shared.add_(routed)

    def shared_and_routed(self, x: Tensor, inputs: Tensor, ids: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The router and the shared experts read `x`. The routed experts, if the rank has any, read `inputs`."""
        if not self.matrices:
            if self.picks is not None:
                self.route(x, ids)
            return self.shared.forward(x), None
        if not self.cpu:
            return self.shared.forward(x), self.routed(inputs, *self.route(x, ids), *self.matrices)
        finish = self.cpu.start(inputs, *self.route(x, ids), self.matrices)
        shared = self.shared.forward(x)  # The device works on this while the CPU works on the rest.
        return shared, finish()

    def routed(self, x: Tensor, experts: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        """`Kernels.moe`, with each token's adapter if there may be one."""
        if not self.updates:
            return self.kernels.moe(x, experts, weights, gate_up, down)
        (first, second), x = self.updates, x.contiguous()[:, None]
        both = self.kernels.expert_linear(x, experts, gate_up)
        if first:
            first.add(both, x.expand(*experts.shape, -1), experts)
        hidden = self.kernels.activate(both.flatten(0, 1), gate_up.activation).unflatten(0, experts.shape)
        results = self.kernels.expert_linear(hidden, experts, down)
        if second:
            second.add(results, hidden, experts)
        return self.kernels.mix_experts(results, experts, weights, down.count)

    def route(self, x: Tensor, ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each token's experts, counted from this rank's first, and their weights."""
        given = None if self.table is None else self.table[ids]
        update = self.gate_update
        offsets = update.add(self.bias.new_zeros(len(x), self.spec.experts), x) if update else None
        experts, weights = self.kernels.route(x, self.gate, self.bias, self.routing, given, offsets)
        if self.picks is not None:
            self.picks[: len(x)] = experts[:, : self.picks.shape[1]]
        if self.picks_repeat:
            experts, weights = merge_repeats(experts, weights)
        return experts - self.own.start if self.own.start else experts, weights

    def _load_table(self, weights: Weights) -> Tensor:
        table = weights.exact("gate", "tid2eid")
        if not table.is_meta and not torch.isin(table, torch.arange(self.spec.experts).to(table)).all():
            raise StartupError(f"The tensor {weights.prefix}gate.tid2eid names an expert that the model does not have.")
        return table.int().contiguous()


class LatentExperts(Experts):
    """The norm needs the sum of all the ranks' routed experts, so a layer has a second all-reduce."""

    def __init__(self, spec: LatentMoeSpec, context: LayerContext) -> None:
        super().__init__(spec, context)
        self.epsilon = spec.epsilon
        self.columns = context.shard.columns(spec.latent)
        self.down = Linear(self.kernels, LATENT_DOWN)
        self.up = Linear(self.kernels, LATENT_UP) if self.columns else None

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.down.load(weights)
        self.norm = weights.exact(LATENT_NORM)
        if self.up:
            self.up.load(weights)

    def adapt(self, sites: Sites) -> None:
        super().adapt(sites)
        adapt(sites, self.down, self.up)

    def can_join(self, experts: list[Weights], shared: Weights) -> bool:
        return False

    def forward(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        latent = self.down(x)
        shared, routed = self.shared_and_routed(x, latent, ids)
        routed = self.ranks.all_reduce(torch.zeros_like(latent) if routed is None else routed.to(x.dtype))
        if not self.up:
            return shared
        normed = self.kernels.norm(routed, self.norm, self.epsilon)
        return shared.add_(self.up(normed[:, self.columns.start : self.columns.stop]))


def has_repeats(table: Tensor) -> bool:
    return not table.is_meta and bool((table.sort().values.diff() == 0).any())


def merge_repeats(experts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """FlashInfer's kernels run an expert once for a token, so its first pick takes the weight of all its picks."""
    same = experts[:, :, None] == experts[:, None]
    return experts.masked_fill(same.tril(-1).any(2), -1), (same * weights[:, None]).sum(2)


def layout_of(weight: Weight) -> tuple[WeightFormat | None, tuple[int, ...]]:
    """What all the matrices of a stack must have in common."""
    return format_of(weight), tuple(weight.shape)
