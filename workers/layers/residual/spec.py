"""The sizes and weights of a single residual stream."""

from dataclasses import dataclass
from typing import ClassVar

from latentserve.workers.layers.weight_spec import WeightSpec, vector


@dataclass(frozen=True)
class ResidualSpec:
    module: ClassVar[str] = "latentserve.workers.layers.residual.module:Residual"

    hidden: int
    epsilon: float

    @property
    def width(self) -> int:
        """The values for each token that cross from one pipeline stage to the next."""
        return self.hidden

    def layer_weights(self) -> tuple[WeightSpec, WeightSpec]:
        """The norms through which a layer's mixer and its MLP read the stream."""
        mixer = vector("input_layernorm", "attn_norm", self.hidden)
        return mixer, vector("post_attention_layernorm", "ffn_norm", self.hidden)

    def final_weight(self) -> WeightSpec:
        return vector("model.norm", "output_norm", self.hidden)
