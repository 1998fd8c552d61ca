"""The sizes and weights of a single residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from latentserve.workers.layers.weight_spec import WeightSpec, vector

# In every kind of stream, these norms come last before a block or the head. Quantization may rescale them.
MIXER_NORM = "input_layernorm"
MLP_NORM = "post_attention_layernorm"
FINAL_NORM = "model.norm"


@dataclass(frozen=True)
class ResidualSpec:
    module: ClassVar[str] = "latentserve.workers.layers.residual.module:Residual"
    reads_token_ids: ClassVar[bool] = False

    hidden: int
    epsilon: float

    @property
    def width(self) -> int:
        """The values for each token that cross from one pipeline stage to the next."""
        return self.hidden

    def layer_weights(self, index: int) -> Iterator[WeightSpec]:
        """The tensors through which the blocks of layer `index` read and write the stream, named within the layer."""
        yield vector(MIXER_NORM, "attn_norm", self.hidden)
        yield vector(MLP_NORM, "ffn_norm", self.hidden)

    def final_weights(self) -> Iterator[WeightSpec]:
        """The tensors through which the head reads the stream."""
        yield vector(FINAL_NORM, "output_norm", self.hidden)
