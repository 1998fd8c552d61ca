"""What a model needs of each rank, from its config alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.kernels.cpu import TAPED_BATCHES
from latentserve.workers.cache.pages import pages_for
from latentserve.workers.cache.spec import DTYPE_BYTES, CacheSpec
from latentserve.workers.model.architecture import Architecture
from latentserve.workers.model.slices import Part, Shard, layer_parts, outer_parts
from latentserve.workers.protocol.startup import Options, StartupError

GIB = 1 << 30
USABLE = 0.9  # Of a device's memory. The rest is for activations, graphs and the driver.
MOST_RANKS = 256
CALL_BYTES = 32 << 10  # Of Python objects, for one layer's calls on one tape.


@dataclass(frozen=True, slots=True)
class Footprint:
    """One rank's."""

    parameters: int
    active_parameters: float  # That one token is multiplied by.
    weight_bytes: float
    active_bytes: float
    token_bytes: float  # Of cache.
    tape_bytes: int

    @classmethod
    def of(cls, model: Architecture, options: Options, rank: int, size: int) -> "Footprint":
        shard = Shard.of(model, rank, size)
        dtype = dtype_name(model, options)
        parameters = 0
        active_parameters = weight_bytes = active_bytes = 0.0
        for name, part, count in counted_parts(model, shard):
            weights = count * part.size
            stored = weights * bytes_per_weight(model, name, part, DTYPE_BYTES[dtype])
            used = share_used(model, name)
            copies = 2 if model.tied and "embed_tokens" in name else 1  # A packed copy is the head.
            parameters += weights
            active_parameters += weights * used
            weight_bytes += stored * copies
            active_bytes += stored * used
        token_bytes: float = CacheSpec.of(model, dtype).on_rank(shard.groups).token_bytes
        if options.shard_cache:
            token_bytes /= size
        tapes = tape_bytes(model, options, rank, size)
        return cls(parameters, active_parameters, weight_bytes, active_bytes, token_bytes, tapes)


def counted_parts(model: Architecture, shard: Shard) -> Iterator[tuple[str, Part, int]]:
    """A rank's tensors and how many there are of each. One dense layer and one sparse layer stand for all."""
    for name, part in outer_parts(model, shard):
        yield name, part, 1
    for name, part in layer_parts(model, shard, 0):
        yield name, part, model.dense_layers
    for name, part in layer_parts(model, shard, model.dense_layers):
        yield name, part, model.layers - model.dense_layers


def share_used(model: Architecture, name: str) -> float:
    """How much of a tensor one token is multiplied by, on average."""
    if ".experts." in name and model.routing:
        return model.routing.chosen / model.experts
    if "embed_tokens" in name and not model.tied:
        return 0.0  # A token looks up one row.
    return 1.0


def tape_bytes(model: Architecture, options: Options, rank: int, size: int) -> int:
    """The most that the CPU kernels' decode tapes hold. A tape's layers share their memory, so one layer counts."""
    if options.device == "cuda" or options.kernels not in ("auto", "cpu"):
        return 0
    shard = Shard.of(model, rank, size)
    row = CacheSpec.of(model, dtype_name(model, options)).kv.group_width
    stream = 8 * model.hidden
    projections = 2 * (model.query_latent or 0) + 2 * len(shard.groups) * row
    attention = len(shard.heads) * (model.nope + model.value + 3 * row)
    if options.shard_cache:  # Every head's query comes to every rank, and is copied once.
        attention += 4 * (model.heads + size) * row
    feedforward = len(shard.mlp) + len(shard.shared)
    if model.routing:
        feedforward += model.routing.chosen * (model.hidden + len(shard.expert_columns))
    logits = 2 * len(shard.vocabulary)
    if rank == 0 and size > 1:  # It gathers the shares, and joins them.
        logits += 3 * model.vocabulary
    page_table = pages_for(options.max_context or model.context)
    token_bytes = 4 * (stream + projections + attention + feedforward + logits + page_table)
    batches = [batch for batch in TAPED_BATCHES if batch <= options.max_num_seqs]
    return sum(batch * token_bytes + (model.layers + 1) * CALL_BYTES for batch in batches)


def dtype_name(model: Architecture, options: Options) -> str:
    if options.dtype != "auto":
        return options.dtype
    return "float32" if model.stored_dtype == "float32" else "bfloat16"


def bytes_per_weight(model: Architecture, name: str, part: Part, dtype_bytes: int) -> float:
    if len(part.shape) == 1 or name.endswith("gate.weight"):
        return 4
    if "kv_b_proj" in name:  # Its key part is kept both ways round.
        return dtype_bytes * (2 * model.nope + model.value) / (model.nope + model.value)
    if format := model.format_of(name):
        return format.row_bytes(part.shape[1]) / part.shape[1]
    return dtype_bytes


def footprints(model: Architecture, options: Options, size: int) -> list[Footprint]:
    return [Footprint.of(model, options, rank, size) for rank in range(size)]


def tokens_that_fit(ranks: list[Footprint], memory: float) -> int:
    usable = memory * USABLE
    return int(min((usable - rank.weight_bytes - rank.tape_bytes) / max(1, rank.token_bytes) for rank in ranks))


def check_layout(model: Architecture, options: Options, size: int) -> None:
    if options.shard_cache and model.grouped:
        raise StartupError(
            "--shard-cache is for latent attention; a grouped-query cache is split over the ranks already."
        )
    if options.shard_cache and not all(Shard.of(model, rank, size).heads for rank in range(size)):
        raise StartupError(f"--shard-cache needs a head on every rank, and the model has too few for {size} ranks.")


def check_fit(model: Architecture, options: Options, rank: int, size: int, memory: float) -> None:
    """`memory` is what this rank can have."""
    own = Footprint.of(model, options, rank, size)
    if tokens_that_fit([own], memory) < 1:
        held = "weights and decode tapes" if own.tape_bytes else "weights"
        raise StartupError(
            f"A rank needs {(own.weight_bytes + own.tape_bytes) / GIB:,.1f} GiB for its {held}, "
            "and more for the cache and a step, "
            f"but has {memory / GIB:,.1f} GiB. {remedy(model, options, size, memory)}"
        )


def remedy(model: Architecture, options: Options, size: int, memory: float) -> str:
    wanted = options.cache_tokens or min(model.context_under(options.max_context), 8192)
    for power in range(size.bit_length(), MOST_RANKS.bit_length()):
        count = 2**power
        ends = [Footprint.of(model, options, rank, count) for rank in (0, count - 1)]
        if tokens_that_fit(ends, memory) >= wanted:
            return f"--tensor-parallel {count} would fit, with that much for each rank."
    return f"No layout of up to {MOST_RANKS} ranks fits in that."


def report(model: Architecture, options: Options, memory: float, bandwidth: float) -> tuple[dict[str, str], str | None]:
    """The plan's rows, and what to do if it does not fit. `bandwidth` is each rank's, in bytes per second."""
    size = options.tensor_parallel
    check_layout(model, options, size)
    whole = Footprint.of(model, options, 0, 1)
    ranks = footprints(model, options, size)
    weights = [rank.weight_bytes / GIB for rank in ranks]
    fit = tokens_that_fit(ranks, memory)
    total = whole.parameters / 1e9
    kind = model.quantisation.name if model.quantisation else dtype_name(model, options)
    rows = {
        "total parameters": f"{total:.3g}B" if total < 999.5 else f"{total / 1e3:.3g}T",
        "active parameters": f"{whole.active_parameters / 1e9:.3g}B",
        "weights per rank": f"{min(weights):,.2f} to {max(weights):,.2f} GiB, in {kind}",
        "decode tapes per rank": f"{max(rank.tape_bytes for rank in ranks) / (1 << 20):,.1f} MiB, on a CPU",
        "cache bytes per token": f"{whole.token_bytes:,.0f}; {max(r.token_bytes for r in ranks):,.0f} on each rank",
        "tokens that fit": f"{max(0, fit):,}",
        "decode limit": f"{bandwidth / max(rank.active_bytes for rank in ranks):,.0f} tokens/s for one stream",
    }
    return rows, None if fit > 0 else f"The weights do not fit. {remedy(model, options, size, memory)}"
