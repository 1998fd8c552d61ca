"""Puts a checkpoint's weights where the old ones are, so that every graph and tape stays valid.

Each part of the model is built again and loaded as at a start, and its tensors are then copied over the serving ones.
So no layer knows of updates, and the result is that of a fresh load.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator
from enum import Enum
from typing import Any

from torch import Tensor

from latentserve.kernels.types import Matrices
from latentserve.workers.checkpoint.validation import LAYER
from latentserve.workers.engine.speculation.loading import load_drafter
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Update
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.models.mtp import BundledDecoder
from latentserve.workers.models.source import Source
from latentserve.workers.protocol.startup import Options, StartupError

OUTER = -1  # A part is a layer's index, or this: the embedding, the final norm, the head and any MTP layer.
# These attributes lead to what the layers share.
NOT_WEIGHTS = {"kernels", "ranks", "context", "spec", "model", "main", "cpu", "cpu_experts", "adapters"}


class InPlace:
    def __init__(self, decoder: Decoder, drafter: Decoder | None, options: Options) -> None:
        self.decoder = decoder
        self.mtp = drafter if isinstance(drafter, BundledDecoder) else None
        self.options = options
        self.specs = by_name(decoder.model.weights(decoder.shard))
        if self.mtp:
            self.specs |= by_name([decoder.model.vocabulary.embedding_weight(decoder.shard)])
        self.parts = {OUTER, *decoder.layers}

    def parts_with(self, names: Iterable[str]) -> set[int]:
        """Return this rank's parts in which these weights are."""
        layers = {int(match[1]) if (match := LAYER.match(name)) else OUTER for name in names}
        return {layer if layer < len(self.decoder.model.layers) else OUTER for layer in layers} & self.parts

    def matrices(self) -> Iterator[Tensor]:
        """Yield the large tensors of all the parts. An MTP layer is left out, since a checkpoint may not restore it."""
        for _, leaf in leaves([outer_of(self.decoder), self.decoder.layers]):
            if isinstance(leaf, Matrices):
                yield from (leaf.data, *leaf.parts.values())
        if isinstance(table := getattr(self.decoder.embedding, "table", None), Tensor):
            yield table

    def load(self, source: Source, parts: Collection[int]) -> None:
        live = self.decoder
        if live.cpu_experts:
            live.cpu_experts.drop_copies()
        fresh = Decoder(live.model, live.kernels, live.ranks, live.context, live.cpu_experts, live.fp8_cache)
        layers, fresh.layers = fresh.layers, {}
        weights = Weights(source, live.kernels, self.specs)
        if OUTER in parts:
            self._load_outer(fresh, source, weights)
        del fresh
        for index in sorted(layers.keys() & set(parts)):
            if index + 1 in parts:
                weights.under(f"model.layers.{index + 1}").prefetch()
            layer = layers.pop(index)  # One layer at a time is held twice.
            with self._packing_over(live.layers[index]):
                layer.load(weights.under(f"model.layers.{index}"), index)
            overwrite(live.layers[index], layer, f"layer {index}")
            if (engram := live.layers[index].engram) and layer.engram and hasattr(layer.engram, "table"):
                engram.table = layer.engram.table  # The host reads it from its file, outside any graph.

    def _load_outer(self, fresh: Decoder, source: Source, weights: Weights) -> None:
        """transformers saves no MTP layer. The old one then goes on drafting, which cannot change a reply."""
        with self._packing_over(outer_of(self.decoder)):
            fresh.load(source)
        if self.mtp and source.has_mtp_layer():
            overwrite(self.mtp, load_drafter(fresh, source, None, self.options), "the MTP layer")
        elif self.mtp and not fresh.model.is_first_stage:
            fresh.embedding.load(weights, fresh.head)
        overwrite(outer_of(self.decoder), outer_of(fresh), "the embedding or the head")

    @contextlib.contextmanager
    def _packing_over(self, part: object) -> Iterator[None]:
        """Spare a part's stacks the second copy, if their backend can."""
        cpu_experts = self.decoder.cpu_experts
        backends = [self.decoder.kernels, *([cpu_experts.kernels] if cpu_experts else [])]
        for kernels in backends:
            kernels.pack_into(leaf for _, leaf in leaves(part) if isinstance(leaf, Tensor))
        try:
            yield
        finally:
            for kernels in backends:
                kernels.pack_into([])


def outer_of(decoder: Decoder) -> list[Any]:
    return [decoder.embedding, decoder.head, getattr(decoder, "norm", None), decoder.rotary_tables]


def overwrite(live: object, fresh: object, title: str) -> None:
    targets = dict(leaves(live))
    pairs = [(path, targets.get(path), leaf) for path, leaf in leaves(fresh)]
    for path, old, new in pairs:
        if layout_of(old) != layout_of(new):
            raise StartupError(f"The new weights of {title} need another layout ({path}); restart with them.")
    for _, old, new in pairs:
        if isinstance(old, Tensor) and isinstance(new, Tensor) and old is not new:
            old.copy_(new)


def layout_of(leaf: object) -> object:
    """What a graph may have been recorded for."""
    if isinstance(leaf, Matrices):
        return leaf.count, leaf.outputs, leaf.inputs, leaf.format, leaf.halves, leaf.block_scales is None
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Tensor | Matrices | bool]]:
    """Yield the tensors, stacks and flags that a module holds, however deep, each with the way to it."""
    if isinstance(value, Tensor | Matrices | bool):
        yield path, value
    for name, child in children(value):
        if name not in NOT_WEIGHTS:
            yield from leaves(child, f"{path}.{name}")


def children(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if not type(value).__module__.startswith("latentserve.") or isinstance(value, Enum | Update):
        return ()
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return vars(value).items()
