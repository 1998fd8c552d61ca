"""The sizes and weights of a dense MLP."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.workers.layers.shard import Shard
from latentserve.workers.layers.spec import BlockSpec
from latentserve.workers.layers.weight_spec import BLOCK_INPUT, WeightSpec, matrix


@dataclass(frozen=True, kw_only=True)
class MlpSpec(BlockSpec):
    module = "latentserve.workers.layers.mlp.module:Mlp"

    width: int

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        return swiglu_weights(self.hidden, self.width, shard.columns(self.width))

    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        return len(shard.columns(self.width))


def swiglu_weights(hidden: int, width: int, columns: range, suffix: str = "") -> Iterator[WeightSpec]:
    """Declare a SwiGLU block's weights. `suffix` ends their names in GGUF."""
    if columns:
        for name, other in [("gate", "up"), ("up", "gate")]:
            names = f"{name}_proj", f"ffn_{name}{suffix}"
            yield matrix(*names, width, hidden, rows=columns, reads=BLOCK_INPUT, fused_with=f"{other}_proj")
        yield matrix("down_proj", f"ffn_down{suffix}", hidden, width, columns=columns, reads="up_proj", sortable=True)
