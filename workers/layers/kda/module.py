"""Kimi Delta Attention, for one rank's heads."""

import functools
import itertools

import torch
from torch import Tensor

from latentserve.kernels.kda import Kda, KdaInputs, KdaShape, KdaState, KdaWeights
from latentserve.kernels.quantized import Weight, can_join, concatenate
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import Capacity, PageTable
from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.kv_cache.spec import STATE_DRAFTS
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.block import LayerContext, Mixer, Plan
from latentserve.workers.layers.kda.spec import KdaSpec
from latentserve.workers.layers.linear import Linear, adapt
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Sites, Update


class KdaPlan(Plan):
    def __init__(self, kda: Kda) -> None:
        self.kda = kda

    def plan(self, table: PageTable) -> None:
        self.kda.plan(table)


class Projections:
    """Matrices that multiply one input. Those of one format are fused, and their outputs are views of one result."""

    def __init__(self, kernels: Kernels, *names: str) -> None:
        self.kernels = kernels
        self.names = names
        self.updates: list[Update | None] = []  # One for each of `matrices`, if there are adapters.

    def load(self, weights: Weights) -> None:
        groups: list[dict[str, Weight]] = []
        for name in self.names:
            matrix = weights.read(name)
            if group := next((group for group in groups if can_join(*group.values(), matrix)), None):
                group[name] = matrix
            else:
                groups.append({name: matrix})
        self.matrices = [weights.pack(concatenate(*group.values())) for group in groups]
        self.widths = [{name: len(matrix) for name, matrix in group.items()} for group in groups]

    def adapt(self, sites: Sites) -> None:
        self.updates = [sites.matrix(*widths) for widths in self.widths]

    def __call__(self, x: Tensor) -> list[Tensor]:
        outputs: dict[str, Tensor] = {}
        for matrix, widths, update in itertools.zip_longest(self.matrices, self.widths, self.updates):
            y = self.kernels.linear(x, matrix)
            parts = (update.add(y, x) if update else y).split_with_sizes(list(widths.values()), dim=1)
            outputs.update(zip(widths, parts, strict=True))
        return [outputs[name] for name in self.names]


class DeltaAttention(Mixer[KdaSpec]):
    def __init__(self, spec: KdaSpec, context: LayerContext, kind: int) -> None:
        super().__init__(spec, context, kind)
        self.shape = KdaShape(self.heads, spec.width, spec.taps, STATE_DRAFTS, spec.lower_bound, spec.epsilon)
        decay = "f_proj" if spec.full_decay else "f_a_proj"
        gate = "g_proj" if spec.full_gate else "g_a_proj"
        # Beta comes last, since its few rows would leave those after it unaligned.
        self.projections = Projections(self.kernels, "q_proj", "k_proj", "v_proj", decay, gate, "b_proj")
        self.decay_up = None if spec.full_decay else Linear(self.kernels, "f_b_proj")
        self.gate_up = None if spec.full_gate else Linear(self.kernels, "g_b_proj")
        self.out = Linear(self.kernels, "o_proj")

    def load(self, weights: Weights) -> None:
        spec = self.spec
        self.projections.load(weights)
        for linear in filter(None, [self.decay_up, self.gate_up, self.out]):
            linear.load(weights)
        taps = [weights.exact(f"{part}_conv1d").reshape(self.heads, spec.width, spec.taps) for part in "qkv"]
        self.weights = KdaWeights(
            convolution=torch.cat(taps, dim=1).mT.contiguous(),
            decay_rate=weights.exact("A_log", "").exp(),
            decay_bias=weights.exact("dt_bias", "").view(self.heads, spec.width),
            norm=weights.exact("o_norm"),
        )

    def adapt(self, sites: Sites) -> None:
        self.projections.adapt(sites)
        adapt(sites, self.decay_up, self.gate_up, self.out)

    def open_plan(self, sharded_cache: bool, fixed: Capacity | None) -> KdaPlan:
        return KdaPlan(self.kernels.kda(self.shape, fixed))

    def forward(self, x: Tensor, batch: Batch, cos_sin: Tensor, state: LayerState) -> Tensor:
        query, key, value, decay, gate, beta = self.projections(x)
        decay = self.decay_up(decay) if self.decay_up else decay
        gate = self.gate_up(gate) if self.gate_up else gate
        inputs = KdaInputs(query, key, value, decay, beta, gate)
        return self.out(batch.attend(functools.partial(self.attend, state), self.heads * self.spec.width, *inputs))

    def attend(self, state: LayerState, batch: Batch, *inputs: Tensor) -> Tensor:
        own = KdaState(state["matrix"], state["recent"], state["folded"])
        return batch.plans[self.kind].kda.run(KdaInputs(*inputs), self.weights, own)
