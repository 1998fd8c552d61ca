"""What the modules of all kinds of block share. A block is built without weights, and then loads them."""

import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import Attention, Capacity, PageTable
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.cpu_experts import CpuExperts
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Sites
from latentserve.workers.layers.shard import Shard
from latentserve.workers.layers.spec import MixerSpec

Spec = TypeVar("Spec", bound=MixerSpec)


@dataclass(frozen=True, slots=True)
class LayerContext:
    """Where a layer runs."""

    kernels: Kernels
    ranks: Collectives
    shard: Shard
    fp8_cache: bool = False
    cpu_experts: CpuExperts | None = None  # Set if this layer's routed experts stay in host memory.


class Plan:
    """What the mixers of one kind work out once for each step, and then share. This base class plans attention."""

    def __init__(self, attention: Attention) -> None:
        self.attention = attention

    def plan(self, table: PageTable) -> None:
        self.attention.plan(table, causal=True)


class Mixer(Generic[Spec]):
    """The base of attention blocks, whose outputs are summed over `ranks`. It alone serves a rank that has no heads."""

    def __init__(self, spec: Spec, context: LayerContext, kind: int) -> None:
        """`kind` is the index of this mixer's plan in `Batch.plans`."""
        self.spec = spec
        self.context = context
        self.kind = kind
        self.kernels = context.kernels
        self.heads = len(spec.own_heads(context.shard))
        self.ranks = Collectives() if context.shard.data_parallel else context.ranks  # The ranks that split the heads.
        self.output_bias: Tensor | None = None

    def load(self, weights: Weights) -> None:
        if weights.has("o_proj", "bias"):
            self.output_bias = weights.exact("o_proj", "bias").to(self.kernels.activations)

    def adapt(self, sites: Sites) -> None:
        """Open the updates of the loaded matrices. An adapter that changes any other matrix is refused."""

    def open_plan(self, sharded_cache: bool, fixed: Capacity | None) -> Plan | None:
        """With `fixed`, the plan is for decode graphs, so its buffers must never move."""
        return None

    def __call__(self, x: Tensor, batch: Batch, cos_sin: Tensor, state: LayerState, wanted: Tensor | None) -> Tensor:
        """Store every token's state, and return this rank's term for the `wanted` tokens, or for all of `x`."""
        out = self.forward(x, batch, cos_sin, state)
        if self.output_bias is not None:
            out += self.output_bias
        return out if wanted is None else out[wanted]

    def forward(self, x: Tensor, batch: Batch, cos_sin: Tensor, state: LayerState) -> Tensor:
        """Return what this rank's heads add to the sum. cos_sin: [tokens, rope / 2, 2]."""
        return torch.zeros_like(x)


def build_mixer(spec: MixerSpec, context: LayerContext, kind: int) -> Mixer:
    module = pkgutil.resolve_name(spec.module) if spec.own_heads(context.shard) else Mixer
    return module(spec, context, kind)


class FeedForward(ABC):
    """The base of MLP blocks, whose outputs are summed over `ranks`."""

    def __init__(self, context: LayerContext) -> None:
        self.kernels = context.kernels
        self.ranks = context.ranks

    @abstractmethod
    def load(self, weights: Weights) -> None: ...

    @abstractmethod
    def adapt(self, sites: Sites) -> None:
        """See `Mixer.adapt`."""

    @abstractmethod
    def forward(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        """Return what this rank adds to the sum. The tokens' IDs are given if its spec `reads_token_ids`."""
