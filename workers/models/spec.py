"""The numbers that the decoder needs. `families.py` reads them from a config.json."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from latentserve.kernels.formats import WeightFormat
from latentserve.kernels.types import Routing
from latentserve.workers.layers.rotary import QueryScaling, Rotary
from latentserve.workers.protocol.startup import StartupError


@dataclass(frozen=True, slots=True)
class Quantisation:
    """How a checkpoint's matrices reach the kernels.

    A layer's routed experts share their formats, and so do a block's gate and up matrices, which are fused.
    """

    name: str  # As users know it.
    block: int  # Ranks divide columns in multiples of this, so that few blocks are cut. At most 128.
    format_of: Callable[[str], WeightFormat | None]  # By a tensor's name in `slices.parts`. None for plain floats.


@dataclass(frozen=True, slots=True)
class Indexing:
    """Sparse attention: an indexer scores the context, and a token attends to the best rows alone."""

    heads: int
    width: int  # Of a key. It begins with a rotary part, as wide as attention's.
    chosen: int  # Rows for each token.
    interleaved: bool  # As in `Rotary`.
    layers: tuple[int, ...]  # Those with an indexer. Any other uses the latest choice.


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    vocabulary: int
    context: int
    layers: int
    hidden: int
    epsilon: float
    tied: bool
    stored_dtype: str
    quantisation: Quantisation | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0

    # In grouped-query attention, the latent is one group's value and `rope` is its key.
    grouped: bool = False
    groups: int = 1
    heads: int
    query_latent: int | None = None
    latent: int
    nope: int = 0  # The part of a key that carries no position.
    rope: int
    value: int
    key_up_transposed: bool = False  # The file has `k_b_proj`, as decode wants it, and `v_b_proj` for `kv_b_proj`.
    rotary: Rotary
    query_scaling: QueryScaling | None = None
    indexing: Indexing | None = None
    window: int | None = None
    attention_bias: bool = False  # Of queries, keys and values; in latent attention, of the two latents.
    output_bias: bool = False  # Of `o_proj`.
    head_norms: bool = False  # Of each query and key.

    mlp_width: int
    dense_layers: int
    experts: int = 0
    expert_width: int = 0
    shared_width: int = 0
    routing: Routing | None = None
    predicts: bool = False  # Whether the config declares a prediction layer. Only the files say if it is there.

    # How a group has split it.
    stage: range | None = None  # The layers of one pipeline stage. None stands for all.
    data_parallel: bool = False  # Whether each rank has all the heads, and only some of the sequences.

    @property
    def own_layers(self) -> range:
        return range(self.layers) if self.stage is None else self.stage

    @property
    def is_first_stage(self) -> bool:
        """It has the embedding."""
        return self.own_layers.start == 0

    @property
    def is_last_stage(self) -> bool:
        """It has the head."""
        return self.own_layers.stop == self.layers

    @property
    def whole(self) -> "ModelSpec":
        return replace(self, stage=None)

    @property
    def indexed_layers(self) -> list[int]:
        """Those of its own that have an indexer."""
        return [layer for layer in self.indexing.layers if layer in self.own_layers] if self.indexing else []

    @property
    def prediction_layer(self) -> "ModelSpec":
        """As a model of its own, for its cache and its attention."""
        return replace(self.whole, layers=1, indexing=self.indexing and replace(self.indexing, layers=(0,)))

    @property
    def scale(self) -> float:
        return (self.nope + self.rope) ** -0.5 * self.rotary.softmax_factor

    def format_of(self, name: str) -> WeightFormat | None:
        return self.quantisation.format_of(name) if self.quantisation else None

    def context_under(self, max_context: int | None) -> int:
        if max_context and max_context > self.context:
            raise StartupError(f"--max-context is {max_context:,}, but the model's context is {self.context:,}.")
        return max_context or self.context
