"""The sizes and weights of attention over depth."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.workers.layers.residual.spec import ResidualSpec
from latentserve.workers.layers.weight_spec import WeightSpec, vector

MIXER_QUERY = "self_attention_res"
MLP_QUERY = "mlp_res"
FINAL_QUERY = "model.output_attn_res"


@dataclass(frozen=True)
class DepthSpec(ResidualSpec):
    """Every `period` layers, from the first on, the running sum is put in a bank and starts again from zero."""

    module = "latentserve.workers.layers.depth.module:DepthAttention"

    layers: int
    period: int
    joined_queries: bool = False  # A query is a projection times a norm's weight. GGUF holds only the product.

    @property
    def width(self) -> int:
        return self.hidden * (1 + self.banked_before(self.layers))

    def banked_before(self, layer: int) -> int:
        return -(-layer // self.period)

    def layer_weights(self, index: int) -> Iterator[WeightSpec]:
        yield from super().layer_weights(index)
        yield from self._query_weights(MIXER_QUERY, "attn_res_score")
        yield from self._query_weights(MLP_QUERY, "ffn_res_score")

    def final_weights(self) -> Iterator[WeightSpec]:
        yield from super().final_weights()
        yield from self._query_weights(FINAL_QUERY, "output_res_score")

    def _query_weights(self, name: str, gguf: str) -> Iterator[WeightSpec]:
        yield vector(f"{name}_proj", gguf, self.hidden)
        if not self.joined_queries:
            yield vector(f"{name}_norm", f"{gguf}_norm", self.hidden)
