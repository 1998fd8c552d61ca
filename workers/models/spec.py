"""A model as its layers declare it. The loader, the cache and `plan` all follow this; it needs no torch."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import ClassVar

from latentserve.kernels.formats import WeightFormat
from latentserve.workers.kv_cache.spec import FP8, BufferSpec, CacheSpec, FixedState, PagedState, State, Store
from latentserve.workers.layers.engram.spec import EngramSpec
from latentserve.workers.layers.residual.spec import FINAL_NORM, MIXER_NORM, MLP_NORM, ResidualSpec
from latentserve.workers.layers.shard import WHOLE, Shard
from latentserve.workers.layers.spec import BlockSpec, MixerSpec
from latentserve.workers.layers.vocabulary.spec import VocabularySpec
from latentserve.workers.layers.weight_spec import WeightSpec, matrix, under, vector
from latentserve.workers.models.towers import TowerSpec
from latentserve.workers.protocol.startup import StartupError


@dataclass(frozen=True, slots=True)
class Quantization:
    """How a checkpoint's matrices reach the kernels."""

    name: str  # The name that users know.
    block: int  # Ranks divide columns in multiples of this, so that few blocks are cut. At most 128.
    format_of: Callable[[WeightSpec], WeightFormat | None]  # None for plain floats.


@dataclass(frozen=True, slots=True)
class LayerSpec:
    mixer: MixerSpec
    mlp: BlockSpec
    engram: EngramSpec | None = None  # It changes the stream before the mixer reads it.

    @property
    def experts(self) -> int:
        """The number of its routed experts."""
        return self.mlp.routed_experts

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        yield from under("self_attn.", self.mixer.weights(shard), norm=f"{MIXER_NORM}.weight")
        yield from under("mlp.", self.mlp.weights(shard), norm=f"{MLP_NORM}.weight")
        yield from self.engram.weights(shard) if self.engram else ()

    def states(self, store: Store, shard: Shard) -> Sequence[State]:
        if store is Store.PAGES:
            return self.mixer.state(shard)
        return [*self.mixer.fixed_state(shard), *([self.engram.fixed_state()] if self.engram else [])]

    def unused_weights(self) -> Iterator[WeightSpec]:
        yield from under("self_attn.", self.mixer.unused_weights())
        yield from under("mlp.", self.mlp.unused_weights())


@dataclass(frozen=True, kw_only=True)
class MtpSpec:
    """What feeds and reads the layers of a checkpoint's own drafter. This base class is DeepSeek V3's MTP layer."""

    module: ClassVar[str] = "latentserve.workers.models.mtp:MtpDecoder"
    title: ClassVar[str] = "MTP layer"

    depth: int = 1  # The number of its layers.
    taps: tuple[int, ...] = ()  # The model's layers whose inputs it reads. The head counts as a layer after the last.

    def prefix(self, model: "ModelSpec", index: int) -> str:
        """Where a checkpoint stores one of its layers."""
        return f"model.layers.{len(model.layers) + index}"

    def outer_weights(self, model: "ModelSpec", index: int, shard: Shard) -> Iterator[WeightSpec]:
        """The tensors that are stored with a layer, apart from its blocks. The embedding and head are the model's."""
        yield matrix("eh_proj", "nextn.eh_proj", model.hidden, 2 * model.hidden)
        yield from (vector(name, f"nextn.{name}", model.hidden) for name in ("enorm", "hnorm"))
        yield vector("shared_head.norm", "nextn.shared_head_norm", model.hidden)

    def held_values(self, model: "ModelSpec") -> int:
        """The values of hidden states that it holds for each token of the largest step."""
        return 4 * model.mtp.residual.width


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    vocabulary: VocabularySpec  # The embedding and the head.
    layers: tuple[LayerSpec, ...]
    residual: ResidualSpec
    context: int
    stored_dtype: str
    quantization: Quantization | None = None
    has_mtp: bool = False  # Whether the config declares an MTP layer. Only the files say if it is there.
    mtp_layer: LayerSpec | None = None  # Set if that layer is not like the model's last.
    mtp_residual: ResidualSpec | None = None  # Set if it has another kind of stream than the model.
    mtp_kind: MtpSpec = MtpSpec()
    tower: TowerSpec | None = None  # Set if images are served. Only rank 0, in the last stage, holds the tower.

    # The fields below say how a group has split the model.
    stage: range | None = None  # The layers of one pipeline stage. None stands for all.
    stage_starts: tuple[int, ...] = ()  # The first layer of every stage.
    data_parallel: bool = False

    @property
    def hidden(self) -> int:
        return self.residual.hidden

    @property
    def output_width(self) -> int:
        """The width of the last layer's output for each token, which goes to the head or to the next stage."""
        return self.hidden if self.is_last_stage else self.residual.width

    @property
    def experts(self) -> int:
        """The most routed experts in one layer."""
        return max(layer.experts for layer in self.layers)

    @property
    def window(self) -> int | None:
        """The largest sliding window, or None if any layer attends to the whole context."""
        windows = [state.window for layer in self.layers for state in layer.mixer.state(WHOLE)]
        return None if None in windows else max(filter(None, windows), default=None)

    @property
    def has_fixed_state(self) -> bool:
        return any(layer.states(Store.STATES, WHOLE) for layer in self.layers)

    @property
    def mapped_bytes(self) -> int:
        """The size of this stage's Engram tables, which all the ranks on a host map from the same files."""
        return sum(engram.mapped_bytes for index in self.own_layers if (engram := self.layers[index].engram))

    @property
    def reads_token_ids(self) -> bool:
        """Whether this stage needs the token IDs for more than the embedding."""
        return self.residual.reads_token_ids or any(self.layers[index].mlp.reads_token_ids for index in self.own_layers)

    @property
    def mixers(self) -> list[MixerSpec]:
        """One mixer of each kind that this stage's layers have."""
        return list(dict.fromkeys(self.layers[index].mixer.standalone for index in self.own_layers))

    @property
    def own_layers(self) -> range:
        return range(len(self.layers)) if self.stage is None else self.stage

    @property
    def is_first_stage(self) -> bool:
        """The first stage has the embedding."""
        return self.own_layers.start == 0

    @property
    def is_last_stage(self) -> bool:
        """The last stage has the head."""
        return self.own_layers.stop == len(self.layers)

    @property
    def whole(self) -> "ModelSpec":
        return replace(self, stage=None)

    @property
    def mtp(self) -> "ModelSpec":
        """The layers of the checkpoint's own drafter, as a model."""
        layer = self.mtp_layer or self.layers[-1]
        layers = (replace(layer, mixer=layer.mixer.standalone),) * self.mtp_kind.depth
        return replace(self.whole, layers=layers, residual=self.mtp_residual or self.residual)

    @property
    def mtp_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{self.mtp_kind.prefix(self, index)}." for index in range(self.mtp_kind.depth))

    def with_tied_head(self, tied: bool) -> "ModelSpec":
        return replace(self, vocabulary=replace(self.vocabulary, tied=tied))

    def shard(self, rank: int, size: int) -> Shard:
        return Shard(rank, size, self.data_parallel, self.quantization.block if self.quantization else None)

    def weights(self, shard: Shard = WHOLE) -> Iterator[WeightSpec]:
        """Every tensor that one rank of its stage reads."""
        yield from self.outer_weights(shard)
        for index in self.own_layers:
            yield from self.layer_weights(index, shard)

    def outer_weights(self, shard: Shard) -> Iterator[WeightSpec]:
        vocabulary = self.vocabulary
        head = vocabulary.head_weight(shard)
        yield from filter(None, dict.fromkeys(mixer.rotary.learned for mixer in self.mixers))
        if self.is_first_stage and self.is_last_stage and vocabulary.tied:
            head = head._replace(copied=0.0 if self.format_of(head) else 1.0)  # See `Embedding.load`.
        elif self.is_first_stage:
            yield vocabulary.embedding_weight(shard)
        if self.is_last_stage:
            yield from self.residual.final_weights()
            is_sole_reader = not (vocabulary.tied or self.has_mtp)  # Otherwise the head's columns cannot be rescaled.
            yield head._replace(reads=f"{FINAL_NORM}.weight" if is_sole_reader else None)

    def layer_weights(self, index: int, shard: Shard) -> Iterator[WeightSpec]:
        layer = self.layers[index]
        yield from in_layer(index, chain(self.residual.layer_weights(index), layer.weights(shard)))
        yield from layer.engram.table(f"model.layers.{index}.", shard) if layer.engram else ()

    def mtp_weights(self, shard: Shard = WHOLE) -> Iterator[WeightSpec]:
        mtp = self.mtp
        for index, (prefix, layer) in enumerate(zip(self.mtp_prefixes, mtp.layers, strict=True)):
            number = len(self.layers) + index
            outer = self.mtp_kind.outer_weights(self, index, shard)
            own = chain(mtp.residual.layer_weights(number), layer.weights(shard), outer)
            yield from under(prefix, own, f"blk.{number}.")

    def unused_weights(self) -> Iterator[WeightSpec]:
        for index, layer in enumerate(self.layers):
            yield from in_layer(index, layer.unused_weights())

    def cache_spec(self, dtype: str, fp8: bool = False, shard: Shard = WHOLE, store: Store = Store.PAGES) -> CacheSpec:
        """The state of its own layers that this shard holds."""
        names = self._buffer_names(store)
        held: dict[tuple[str, State], dict[int, int]] = {}  # For each buffer, whose rows each layer uses.
        for index in self.own_layers:
            states = self.layers[index].states
            for whole, own in zip(states(store, WHOLE), states(store, shard), strict=True):
                owner = index if isinstance(own, FixedState) or own.owner is None else own.owner
                held.setdefault((names[whole], own), {})[index] = owner
        buffers = {}
        for (name, own), owners in held.items():
            stored = "float32" if isinstance(own, FixedState) and own.float32 else FP8 if fp8 else dtype
            owners |= self._guests(list(owners), own.turns) if isinstance(own, PagedState) else {}
            layers = tuple(layer for layer, owner in owners.items() if layer == owner)
            readers = tuple((layer, owner) for layer, owner in owners.items() if layer != owner)
            buffers[name] = BufferSpec(own, layers, stored, readers)
        return CacheSpec(buffers, dtype)

    def _guests(self, layers: list[int], turns: int) -> dict[int, int]:
        """Map the layers that take turns in another's rows to that layer, which is in the same stage."""
        stages = (list(own) for _, own in groupby(layers, lambda index: bisect(self.stage_starts, index)))
        return {index: own[place - place % turns] for own in stages for place, index in enumerate(own) if place % turns}

    def _buffer_names(self, store: Store) -> dict[State, str]:
        """Name each state's buffer alike in all stages. Different states of one name are numbered from the second."""
        names: dict[State, str] = {}
        for state in dict.fromkeys(state for layer in self.layers for state in layer.states(store, WHOLE)):
            earlier = sum(other.name == state.name for other in names)
            names[state] = f"{state.name}.{earlier}" if earlier else state.name
        return names

    def format_of(self, weight: WeightSpec) -> WeightFormat | None:
        return self.quantization.format_of(weight) if self.quantization and weight.role.is_quantizable else None

    def context_under(self, max_context: int | None) -> int:
        if max_context and max_context > self.context:
            raise StartupError(
                f"--max-context is {max_context:,}, but the model's context is {self.context:,}. "
                "Lower that flag (also spelled -c or --max-model-len), or leave it out."
            )
        return max_context or self.context


def in_layer(index: int, weights: Iterator[WeightSpec]) -> Iterator[WeightSpec]:
    return under(f"model.layers.{index}.", weights, f"blk.{index}.")
