"""The weights that scalable softmax adds to sparse attention's."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.workers.layers.mla.spec import MIN_EXPANDED_TOKENS
from latentserve.workers.layers.shard import Shard
from latentserve.workers.layers.sparse.spec import SparseSpec
from latentserve.workers.layers.weight_spec import BLOCK_INPUT, WeightSpec, parameter, under, vector


@dataclass(frozen=True, kw_only=True)
class SsmaxSpec(SparseSpec):
    """Each head's query grows with the logarithm of its position. The indexer's queries read a layer norm."""

    module = "latentserve.workers.layers.ssmax.module:SsmaxAttention"

    softmax_factor: float = 1.0  # An unrotated layer has its neighbours' too, so the rotary cannot tell it.

    @property
    def scale(self) -> float:
        return (self.nope + self.rope) ** -0.5 * self.softmax_factor

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        """Quantization must not rescale the norms: a layer norm reads the input, and later layers read the latent."""
        for weight in super().weights(shard):
            yield weight._replace(reads=None) if weight.reads in (BLOCK_INPUT, "kv_a_layernorm.weight") else weight
        if heads := self.own_heads(shard):
            yield from scaling_weights("attn_ssmax", self.heads, heads)

    def indexer_weights(self) -> Iterator[WeightSpec]:
        yield from super().indexer_weights()
        norm = [vector("q_input_norm", "q_norm", self.hidden, kind) for kind in ("weight", "bias")]
        yield from under("indexer.", [*norm, *scaling_weights("ssmax", self.index_heads)], "indexer.")

    def is_cheaper_expanded(self, tokens: int, keys: int, expansion_cost: float) -> bool:
        """Rotated and unrotated layers share choices, so they must agree. This rule ignores their widths."""
        return keys <= self.top_k and tokens >= max(MIN_EXPANDED_TOKENS, keys // 4)


def scaling_weights(gguf: str, heads: int, own: range | None = None) -> Iterator[WeightSpec]:
    yield parameter("softmax_scaling.scale", f"{gguf}.weight", heads, rows=own)
    yield parameter("softmax_scaling.bias", f"{gguf}.bias", heads, rows=own)
