"""The sizes and weights of a mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.kernels.types import SWIGLU, Activation, Routing, Scoring
from latentserve.workers.layers.mlp.spec import MlpSpec, gated_weights
from latentserve.workers.layers.shard import ALIGNMENT, Shard
from latentserve.workers.layers.spec import BlockSpec
from latentserve.workers.layers.weight_spec import BLOCK_INPUT, Role, WeightSpec, matrix, under, vector

# Data-parallel ranks run large batches, where narrower slices make slow GEMMs. Slicing gives all ranks equal work.
MIN_DATA_PARALLEL_COLUMNS = 512
LATENT_DOWN = "routed_expert_down_proj"
LATENT_NORM = "routed_expert_norm"
LATENT_UP = "routed_expert_up_proj"


@dataclass(frozen=True, kw_only=True)
class MoeSpec(BlockSpec):
    module = "latentserve.workers.layers.moe.module:Experts"

    experts: int
    width: int  # The width of one routed expert.
    shared_width: int  # The width of all the shared experts together.
    routing: Routing
    activation: Activation = SWIGLU
    shared_activation: Activation = SWIGLU

    @property
    def shared(self) -> MlpSpec:
        return MlpSpec(hidden=self.hidden, width=self.shared_width, activation=self.shared_activation)

    @property
    def routed_experts(self) -> int:
        return self.experts

    def own_experts(self, shard: Shard) -> tuple[range, range]:
        """Return a rank's experts, and its columns of each. Experts too narrow to slice are assigned whole."""
        narrowest = MIN_DATA_PARALLEL_COLUMNS if shard.data_parallel else shard.block or ALIGNMENT
        if self.width >= shard.size * narrowest:
            return range(self.experts), shard.columns(self.width)
        return shard.split(self.experts), range(self.width)

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        yield matrix("gate", "ffn_gate_inp", self.experts, self.hidden, role=Role.FLOAT32, reads=BLOCK_INPUT)
        yield from self.choosing_weights()
        yield from self.routed_weights(shard)
        shared = gated_weights(
            self.hidden, self.shared_width, shard.columns(self.shared_width), self.shared_activation, "_shexp"
        )
        yield from (weight._replace(overlaps_experts=True) for weight in under("shared_experts.", shared))

    def choosing_weights(self) -> Iterator[WeightSpec]:
        """The tensors that decide the choice of experts, but not their weights."""
        if self.routing.scoring != Scoring.SOFTMAX:
            yield WeightSpec("gate.e_score_correction_bias", "exp_probs_b.bias", (self.experts,), role=Role.FLOAT32)

    def routed_weights(self, shard: Shard) -> Iterator[WeightSpec]:
        return self.expert_weights(shard, self.hidden, BLOCK_INPUT)

    def expert_weights(self, shard: Shard, inputs: int, producer: str) -> Iterator[WeightSpec]:
        """Declare experts that read `inputs` values, which the weight `producer` gives."""
        experts, columns = self.own_experts(shard)
        weights = gated_weights(inputs, self.width, columns, self.activation, "_exps")
        for weight in under("experts.{}.", weights, norm=producer):
            yield weight._replace(stack=self.experts, experts=experts, used=self.routing.chosen / self.experts)

    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        return len(shard.columns(self.shared_width)) + self.routed_activations(shard)

    def routed_activations(self, shard: Shard) -> int:
        _, columns = self.own_experts(shard)
        return self.routing.chosen * (self.hidden + len(columns))


@dataclass(frozen=True, kw_only=True)
class HashMoeSpec(MoeSpec):
    """A table gives the experts of each token ID. The router only weighs them."""

    reads_token_ids = True

    vocabulary: int

    def choosing_weights(self) -> Iterator[WeightSpec]:
        shape = self.vocabulary, self.routing.chosen
        yield WeightSpec("gate.tid2eid", "ffn_gate_tid2eid.weight", shape, role=Role.INDICES)


@dataclass(frozen=True, kw_only=True)
class LatentMoeSpec(MoeSpec):
    """The routed experts work on a projection of the input. Their sum is normed, and projected back."""

    module = "latentserve.workers.layers.moe.module:LatentExperts"

    latent: int
    epsilon: float

    def routed_weights(self, shard: Shard) -> Iterator[WeightSpec]:
        """Every rank holds the whole down projection, which saves an all-gather in each layer."""
        yield matrix(LATENT_DOWN, "ffn_routed_down", self.latent, self.hidden, role=Role.SENSITIVE, reads=BLOCK_INPUT)
        yield from self.expert_weights(shard, self.latent, f"{LATENT_DOWN}.weight")
        yield vector(LATENT_NORM, "ffn_routed_norm", self.latent)
        if columns := shard.columns(self.latent):
            names = LATENT_UP, "ffn_routed_up"
            yield matrix(*names, self.hidden, self.latent, columns=columns, role=Role.SENSITIVE, reads=LATENT_NORM)

    def routed_activations(self, shard: Shard) -> int:
        _, columns = self.own_experts(shard)
        return 3 * self.latent + self.routing.chosen * (self.latent + len(columns))
