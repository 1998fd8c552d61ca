"""The sizes and weights of a dense MLP."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.kernels.types import SWIGLU, Activation
from latentserve.workers.layers.shard import Shard
from latentserve.workers.layers.spec import BlockSpec
from latentserve.workers.layers.weight_spec import BLOCK_INPUT, WeightSpec, matrix


@dataclass(frozen=True, kw_only=True)
class MlpSpec(BlockSpec):
    module = "latentserve.workers.layers.mlp.module:Mlp"

    width: int
    activation: Activation = SWIGLU

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        return gated_weights(self.hidden, self.width, shard.columns(self.width), self.activation)

    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        return len(shard.columns(self.width))


def gated_weights(
    hidden: int, width: int, columns: range, activation: Activation, suffix: str = ""
) -> Iterator[WeightSpec]:
    """Declare a gated MLP's weights. `suffix` ends their names in GGUF."""
    if columns:
        for name, other in [("gate", "up"), ("up", "gate")]:
            names = f"{name}_proj", f"ffn_{name}{suffix}"
            yield matrix(*names, width, hidden, rows=columns, reads=BLOCK_INPUT, fused_with=f"{other}_proj")
        yield matrix(
            "down_proj", f"ffn_down{suffix}", hidden, width, columns=columns, reads="up_proj",
            reads_linearly=activation == SWIGLU, sortable=True,
        )  # fmt: skip
