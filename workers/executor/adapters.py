"""A rank's LoRA adapters: it checks each against the model, and keeps its own slices ready for a slot."""

import threading
from pathlib import Path

import torch
from torch import Tensor

from latentserve.kernels.quantized import dequantize
from latentserve.workers.checkpoint.adapter import EMBEDDING, HEAD, Adapter, AdapterReader
from latentserve.workers.checkpoint.adapter_config import MERGE
from latentserve.workers.executor.memory import memory_for
from latentserve.workers.layers.lora import Basis, Deltas, Sites
from latentserve.workers.layers.weight_spec import WeightSpec, by_name
from latentserve.workers.models.adapter_slots import AdapterSlots
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.models.source import Source
from latentserve.workers.protocol.startup import AdapterError, Options

SAMPLED_COLUMNS = 32  # Of the embedding and the head, to compare with the copies that peft saves beside their factors.
ROUNDING, QUANTIZING = 0.01, 0.6  # The largest relative change in a sampled row that each of these explains.


class Adapters:
    def __init__(self, decoder: Decoder, source: Source, options: Options) -> None:
        model, shard = decoder.model, decoder.shard
        self.is_quantized = model.quantization is not None
        vocabulary = model.vocabulary
        self.tables = {EMBEDDING: vocabulary.embedding_weight(shard)} if model.is_first_stage else {}
        self.tables |= {HEAD: vocabulary.head_weight(shard)} if model.is_last_stage else {}
        whole = by_name([*model.whole.weights(), *model.unused_weights()])
        shapes: dict[str, tuple[int, ...]] = {name: spec.shape for name, spec in whole.items() if len(spec.shape) == 2}
        shapes |= dict.fromkeys([EMBEDDING, HEAD], (vocabulary.size, vocabulary.hidden))
        self.reader = AdapterReader(shapes, source.renames, model.experts, options.max_lora_rank, bool(model.tower))
        own = by_name(spec for index in model.own_layers for spec in model.layer_weights(index, shard)) | self.tables

        max_tokens = max(options.step_tokens, options.decode_rows)
        self.slots = AdapterSlots(options.max_loras, max_tokens, decoder.kernels.device)
        limits = options.max_loras, options.max_lora_rank, options.lora_target_modules
        self.sites = Sites(decoder.kernels, own, *limits, self.slots.step, opened=self.slots.sites)
        decoder.adapt(self.sites, self.slots)
        self.covered = {name for site in self.slots.sites for name in site.names}
        self.kept: dict[int, Deltas] = {}  # Only over a quantized base, whose basis an update of it may change.
        self.lock = threading.Lock()
        self.rebase(source)

    def add(self, number: int, folder: Path) -> None:
        """Read an adapter that steps may then name by this number. Any thread may call this."""
        adapter = self.reader.read(folder)
        with self.lock:
            self._check(adapter)
            self._prepare(number, adapter.deltas)
            if self.is_quantized:
                self.kept[number] = adapter.deltas

    def remove(self, number: int) -> None:
        """Forget an adapter. No step that is yet to run may name it."""
        with self.lock:
            self.kept.pop(number, None)
            self.slots.prepared.pop(number, None)

    def rebase(self, source: Source) -> None:
        """Follow the weights that the decoder has loaded from this source."""
        with self.lock:
            for name, spec in self.sites.specs.items():
                if len(spec.shape) == 2:
                    self.sites.bases[name] = source.basis(spec.name if name in self.tables else name)
            self.samples = {name: sample_of(source, spec) for name, spec in self.tables.items()}
            for number, deltas in self.kept.items():
                self._prepare(number, deltas)

    def _prepare(self, number: int, deltas: Deltas) -> None:
        self.slots.prepared[number] = [
            None if deltas.keys().isdisjoint(site.names) else site.prepare(deltas) for site in self.slots.sites
        ]

    def _check(self, adapter: Adapter) -> None:
        """Each rank answers for the matrices of which it holds a part."""
        for name in adapter.deltas:
            module = name.removesuffix(".weight")
            if not self.sites.is_target(name):
                raise AdapterError(f"The adapter changes {module}, which --lora-target-modules leaves out.")
            if name in self.sites.specs and self.sites.specs[name].size and name not in self.covered:
                where = " with --cpu-experts" if self.sites.specs[name].stack else ""
                raise AdapterError(f"The adapter changes {module}, which cannot take an adapter{where}; {MERGE}.")
        for name, table in adapter.tables.items():
            if table.shape != self.reader.shapes[name] or not self._is_the_models(name, table):
                raise AdapterError(f"The adapter has a whole {name} that is not the model's; {MERGE}.")

    def _is_the_models(self, name: str, table: Tensor) -> bool:
        if name not in self.samples or not len(own := self.samples[name]):
            return True
        rows, shifts = self.tables[name].rows or range(0), self.sites.bases.get(name, Basis()).column_shifts
        theirs = table[rows.start : rows.stop, :SAMPLED_COLUMNS].float()
        theirs = theirs if shifts is None else theirs.ldexp(shifts[:SAMPLED_COLUMNS])
        sizes = own.norm(dim=1).maximum(own.norm(dim=1).mean())
        return bool(((theirs - own).norm(dim=1) <= sizes * (QUANTIZING if self.is_quantized else ROUNDING)).all())


def sample_of(source: Source, spec: WeightSpec) -> Tensor:
    columns = range(min(SAMPLED_COLUMNS, spec.shape[1]))
    return dequantize(source.read(spec.name, spec.rows, columns)).to("cpu", torch.float32, copy=True)


def open_adapters(decoder: Decoder, source: Source, options: Options) -> Adapters | None:
    """Give a loaded decoder its slots, if adapters are enabled. This must come before any graph is captured."""
    if not options.enable_lora:
        return None
    with memory_for("the adapters' slots", "lower --max-loras or --max-lora-rank, or set --lora-target-modules"):
        return Adapters(decoder, source, options)
