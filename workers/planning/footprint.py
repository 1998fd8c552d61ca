"""What a model needs of each rank, from its config alone."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from latentserve.kernels.cpu import TAPED_BATCHES
from latentserve.workers.kv_cache.pages import pages_for
from latentserve.workers.kv_cache.spec import DTYPE_BYTES, CacheSpec
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.layers.spec import Part, Shard, layer_parts, outer_parts, prediction_parts, vocabulary_part
from latentserve.workers.protocol.startup import Options

CALL_BYTES = 32 << 10  # Of Python objects, for one layer's calls on one tape.
ROUTED = ".mlp.experts."
SHARED = ".mlp.shared_experts."


class Counted(NamedTuple):
    """A rank's part of a tensor, and how many like it there are."""

    name: str
    part: Part
    copies: int = 1
    layer: int | None = None


@dataclass(slots=True)
class Footprint:
    """One rank's. What is `active` is what one token is multiplied by, on average."""

    token_bytes: float  # Of cache.
    tape_bytes: int
    host_step_bytes: int  # For the largest step of the experts on the host.
    parameters: int = 0
    active_parameters: float = 0
    weight_bytes: float = 0  # On its device.
    active_bytes: float = 0
    routed_bytes: float = 0  # Of `weight_bytes`, those of routed experts.
    host_bytes: float = 0  # Of the experts that --cpu-experts keeps on the host.
    host_active_bytes: float = 0
    overlapped_bytes: float = 0  # Of `active_bytes`, those that the device reads while the host works.

    @classmethod
    def of(cls, model: ModelSpec, options: Options, rank: int, size: int) -> "Footprint":
        shard = Shard.of(model, rank, size)
        dtype = dtype_name(model, options)
        on_host = host_layers(model, options)
        token_bytes = CacheSpec.of(model, dtype, options.fp8_cache).on_rank(shard.groups).token_bytes
        own = cls(
            token_bytes / size if options.shard_cache or model.data_parallel else token_bytes,
            tape_bytes(model, options, rank, size),
            host_step_bytes(model, options, shard) if on_host else 0,
        )
        for name, part, copies, layer in counted_parts(model, shard):
            held, read = tensor_bytes(model, name, part, DTYPE_BYTES[dtype])
            used = copies * share_used(model, name)
            own.parameters += copies * part.size
            own.active_parameters += used * part.size
            if ROUTED in name and layer in on_host:
                own.host_bytes += copies * held
                own.host_active_bytes += used * read
            else:
                own.weight_bytes += copies * held
                own.active_bytes += used * read
                own.routed_bytes += copies * held if ROUTED in name else 0
            if SHARED in name and layer in on_host:
                own.overlapped_bytes += read
        return own

    @classmethod
    def of_prediction_layer(cls, model: ModelSpec, options: Options, rank: int, size: int) -> "Footprint":
        """What --speculate mtp adds to the weights and the cache."""
        shard = Shard.of(model, rank, size)
        dtype = dtype_name(model, options)
        token_bytes = CacheSpec.of(model.prediction_layer, dtype, options.fp8_cache).on_rank(shard.groups).token_bytes
        own = cls(token_bytes / size if options.shard_cache or model.data_parallel else token_bytes, 0, 0)
        own.weight_bytes = 4 * options.step_tokens * model.hidden * 4  # The states that it reads, and their ring.
        on_host = model.layers - 1 in host_layers(model, options)
        parts = prediction_parts(model, shard)
        if not model.is_first_stage:
            parts["model.embed_tokens.weight"] = vocabulary_part(model, shard)
        for name, part in parts.items():
            held, _ = tensor_bytes(model, name, part, DTYPE_BYTES[dtype])
            if on_host and ROUTED in name:
                own.host_bytes += held
            else:
                own.weight_bytes += held
        return own

    def with_drafter(self, drafter: "Footprint") -> "Footprint":
        return dataclasses.replace(
            self,
            token_bytes=self.token_bytes + drafter.token_bytes,
            tape_bytes=self.tape_bytes + drafter.tape_bytes,
            weight_bytes=self.weight_bytes + drafter.weight_bytes,
            host_bytes=self.host_bytes + drafter.host_bytes,
        )

    def token_seconds(self, bandwidth: float, host_bandwidth: float) -> float:
        """The least for one stream. Device and host take turns, but for the shared experts."""
        together = max(self.overlapped_bytes / bandwidth, self.host_active_bytes / host_bandwidth)
        return (self.active_bytes - self.overlapped_bytes) / bandwidth + together


def runs_on_cpu_kernels(options: Options) -> bool:
    return options.kernels == "cpu" or (options.kernels == "auto" and options.device == "cpu")


def host_layers(model: ModelSpec, options: Options) -> range:
    """Those of its own that --cpu-experts moves. It counts from the model's first layer that has experts."""
    if not options.cpu_experts or not model.routing or runs_on_cpu_kernels(options):
        return range(0)
    sparse = range(model.dense_layers, model.layers)
    moved = sparse if options.cpu_experts == "all" else sparse[: int(options.cpu_experts)]
    return range(max(moved.start, model.own_layers.start), min(moved.stop, model.own_layers.stop))


def counted_parts(model: ModelSpec, shard: Shard) -> Iterator[Counted]:
    """Formats may differ from layer to layer, but one routed expert stands for all of its layer's."""
    for name, part in outer_parts(model, shard):
        yield Counted(name, part)
    one_expert = dataclasses.replace(shard, experts=shard.experts[:1])
    for layer in model.own_layers:
        for own_name, part in layer_parts(model, one_expert, layer):
            name = f"model.layers.{layer}.{own_name}"
            yield Counted(name, part, len(shard.experts) if ROUTED in name else 1, layer)


def tensor_bytes(model: ModelSpec, name: str, part: Part, dtype_bytes: int) -> tuple[float, float]:
    """What a rank holds for its part of a tensor, and how much of that a decode reads."""
    size = part.size
    if len(part.shape) == 1 or name.endswith("mlp.gate.weight"):
        return 4 * size, 4 * size
    format = model.format_of(name)
    if format and part.columns:
        format = format.from_column(part.columns.start)
    inputs = part.shape[1] if part.columns is None else len(part.columns)
    wide = size * dtype_bytes
    packed = size // inputs * format.row_bytes(inputs) if format else wide
    if "kv_b_proj" in name:  # Its key part is also kept widened and transposed, and decode reads that one.
        keys = model.nope / (model.nope + model.value)
        return packed + keys * wide, keys * wide + (1 - keys) * packed
    if "k_b_proj" in name:  # Its widened transpose is for prefill.
        return packed + wide, packed
    serves_twice = model.tied and model.is_first_stage and model.is_last_stage
    if "embed_tokens" in name and serves_twice and not format:  # Only a quantised head serves as the table too.
        return 2 * wide, wide
    return packed, packed


def share_used(model: ModelSpec, name: str) -> float:
    """How much of a tensor one token is multiplied by, on average."""
    if ROUTED in name and model.routing:
        return model.routing.chosen / model.experts
    if "embed_tokens" in name and not (model.tied and model.is_last_stage):
        return 0.0  # A token looks up one row.
    return 1.0


def host_step_bytes(model: ModelSpec, options: Options, shard: Shard) -> int:
    """The buffers in and out, and the CPU kernels' rows for each token's experts. All are float32."""
    assert model.routing
    width = 3 * model.hidden + model.routing.chosen * (model.hidden + len(shard.expert_columns))
    return 4 * width * max(options.step_tokens, options.max_num_seqs)


def tape_bytes(model: ModelSpec, options: Options, rank: int, size: int) -> int:
    """The most that the CPU kernels' decode tapes hold. A tape's layers share their memory, so one layer counts."""
    if options.device == "cuda" or options.kernels not in ("auto", "cpu") or host_layers(model, options):
        return 0
    shard = Shard.of(model, rank, size)
    row = model.latent + model.rope
    stream = 8 * model.hidden
    projections = 2 * (model.query_latent or 0) + 2 * len(shard.groups) * row
    attention = len(shard.heads) * (model.nope + model.value + 3 * row)
    if indexing := model.indexing:  # A choice lasts until the next is made.
        attention += (indexing.heads + 4) * indexing.width + 2 * indexing.chosen
    if options.shard_cache:  # Every head's query comes to every rank, and is copied once.
        attention += 4 * (model.heads + size) * row
    feedforward = len(shard.mlp) + len(shard.shared)
    if model.routing:
        feedforward += model.routing.chosen * (model.hidden + len(shard.expert_columns))
    logits = 2 * len(shard.vocabulary)
    if rank == 0 and size > 1:  # It gathers the shares, and joins them.
        logits += 3 * model.vocabulary
    page_table = pages_for(options.max_context or model.context)
    pooled = size if model.data_parallel else 1  # For each token of its own, a tape has this many of the step's.
    token_bytes = 4 * (projections + attention + page_table + pooled * (stream + feedforward + logits))
    batches = [batch for batch in TAPED_BATCHES if batch <= options.decode_rows]
    return sum(batch * token_bytes + (len(model.own_layers) + 1) * CALL_BYTES for batch in batches)


def dtype_name(model: ModelSpec, options: Options) -> str:
    if options.dtype != "auto":
        return options.dtype
    return "float32" if model.stored_dtype == "float32" else "bfloat16"
