"""The rows that `plan` prints for one split."""

import dataclasses
import itertools
import math
from collections.abc import Callable

from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.planning.capacity import (
    GIB,
    MIB,
    Room,
    cache_room,
    holds_drafter,
    host_need,
    host_shortage,
    needed_host_layers,
    remedy,
    sequences_that_fit,
    tokens_that_fit,
)
from latentserve.workers.planning.expert_memory import expert_memory, reserved_tokens
from latentserve.workers.planning.footprint import HOST_SHARE, Footprint, dtype_name, host_layers, tower_bytes
from latentserve.workers.planning.host_cache import host_cache_size, host_cache_to_come
from latentserve.workers.planning.layout import check_layout
from latentserve.workers.planning.stages import split_model
from latentserve.workers.protocol.startup import Options


def report(
    model: ModelSpec, options: Options, memory: float, bandwidth: float,
    host_memory: float = math.inf, host_bandwidth: float = math.inf,
) -> tuple[dict[str, str], str | None]:  # fmt: skip
    """The plan's rows, and what to do if it does not fit. All four figures are each rank's, in bytes."""
    size = options.tensor_parallel
    check_layout(model, options, size)
    on_cpu = options.device == "cpu"
    host_cache = host_cache_to_come(options) / options.ranks
    room = Room.of(model, options, max(0, memory - on_cpu * host_cache), max(0, host_memory - host_cache))
    chosen = 0
    if options.cpu_experts is None and not on_cpu and host_memory < math.inf:
        chosen = needed_host_layers(model, options, size, room)
        options = dataclasses.replace(options, cpu_experts=chosen)
    stages = split_model(model, options, size)
    by_stage = [[Footprint.of(stage, options, rank, size) for rank in range(size)] for stage in stages]
    ranks = list(itertools.chain(*by_stage))
    fit = cache_tokens(ranks, options, room.device)
    longest = fit // size if stages[0].data_parallel else fit
    rows = size_rows(model, options, ranks) | {"tokens that fit": f"{fit:,}"}
    if stages[0].data_parallel:
        rows["tokens that fit"] += f"; {longest:,} in one sequence"
    if model.has_fixed_state:
        whole = Footprint.of(model, options, 0, 1).state_bytes / MIB
        own = max(rank.state_bytes for rank in ranks) / MIB
        rows["state per sequence"] = f"{whole:,.1f} MiB; {own:,.1f} MiB on each rank"
        rows["sequences at once"] = f"{max(0, sequences_that_fit(ranks, options, room.device)):,}"
    if options.enable_prefix_caching:
        rows["host cache"] = host_cache_row(model, options, ranks, host_memory)
    if len(stages) > 1:
        rows["layers of each stage"] = ", ".join(f"{each.own_layers[0]} to {each.own_layers[-1]}" for each in stages)
    if model.has_mtp and fit:
        rows[model.mtp_kind.title] = mtp_row(stages[-1], options, ranks, size, room.for_context(options, size))
    if model.mapped_bytes:
        rows["host memory for Engram"] = f"{model.mapped_bytes / GIB:,.1f} GiB, which a node's ranks map from the files"
    if chosen:
        rows["experts on the host"] = f"--cpu-experts {chosen}, which `serve` chooses by itself"
    if layers := host_layers(model, options):
        held = span([rank.host_bytes + rank.host_step_bytes for rank in ranks])
        rows["host memory per rank"] = f"{held}, for the routed experts of layers {layers[0]} to {layers[-1]}"
        rows["experts' copies"] = copies_row(stages[0], options, ranks[0], room.device)
    if not fit:
        problem = "The weights do not fit."
    elif host_need(ranks) > room.host:
        problem = host_shortage(ranks, room.host)
    elif longest < (options.max_context or 0):
        problem = f"--max-context is {options.max_context:,}, but the cache holds a sequence of {longest:,} tokens."
        problem += "" if options.fp8_cache else " --kv-cache-dtype fp8 holds more."
    else:
        return rows | speed_rows(by_stage, bandwidth, host_bandwidth), None
    room = room.for_context(options, size)
    if on_cpu and options.max_context:  # Only a share of the room goes to the cache.
        options = dataclasses.replace(options, cache_tokens=math.ceil(room.tokens / HOST_SHARE))
    return rows, f"{problem} {remedy(model, options, size, room)}"


def cache_tokens(ranks: list[Footprint], options: Options, memory: float) -> int:
    """On a CPU, the cache takes only a share of the memory that the weights leave."""
    fit = tokens_that_fit(ranks, memory)
    if options.device == "cpu":
        fit = min(fit, *(int(rank.tokens_in(HOST_SHARE * (memory + cache_room(rank, 0)))) for rank in ranks))
    return max(0, fit)


def size_rows(model: ModelSpec, options: Options, ranks: list[Footprint]) -> dict[str, str]:
    whole = Footprint.of(model, options, 0, 1)
    total = whole.parameters / 1e9
    kind = model.quantization.name if model.quantization else dtype_name(model, options)
    rows = {
        "total parameters": f"{total:.3g}B" if total < 999.5 else f"{total / 1e3:.3g}T",
        "active parameters": f"{whole.active_parameters / 1e9:.3g}B",
        "weights per rank": f"{span([rank.weight_bytes for rank in ranks])}, in {kind}",
    }
    if tapes := max(rank.tape_bytes for rank in ranks):
        rows["decode tapes per rank"] = f"{tapes / MIB:,.1f} MiB, on a CPU"
    if slots := max(rank.slot_bytes for rank in ranks):
        rows["adapter slots per rank"] = (
            f"{slots / GIB:,.2f} GiB, for {options.max_loras} of rank {options.max_lora_rank}"
        )
    if model.tower:
        held, peak = (each / GIB for each in tower_bytes(model, options, 0))
        rows["vision tower"] = f"{held:,.2f} GiB more on rank 0, and {peak:,.2f} GiB while it encodes the largest image"
    own_token_bytes = max(rank.token_bytes for rank in ranks)
    return rows | {"cache bytes per token": f"{whole.token_bytes:,.0f}; {own_token_bytes:,.0f} on each rank"}


def host_cache_row(model: ModelSpec, options: Options, ranks: list[Footprint], host_memory: float) -> str:
    """Describe the cache of a node that has all these ranks."""
    token_bytes = max(1, Footprint.of(model, options, 0, 1).token_bytes)
    if options.host_cache_gb is None and host_memory == math.inf:
        return f"a quarter of each node's memory; {1e9 / token_bytes:,.0f} tokens in a GB"
    total = host_memory * len(ranks)
    unused = total - sum(rank.host_bytes + rank.host_step_bytes for rank in ranks)
    if options.device == "cpu":
        unused = (1 - HOST_SHARE) * (unused + sum(cache_room(rank, 0) for rank in ranks))
    size = host_cache_size(options.host_cache_gb, total, max(0, unused))
    return f"{size / 1e9:,.1f} GB on each node; {size / token_bytes:,.0f} tokens"


def copies_row(model: ModelSpec, options: Options, rank: Footprint, memory: float) -> str:
    """Describe what streaming and the expert cache would take of a rank's spare GPU memory."""
    spare = cache_room(rank, memory) - rank.token_bytes * reserved_tokens(options, options.max_context or model.context)
    streaming, cache = expert_memory(options, rank.host_bytes, len(host_layers(model, options)), spare)
    return f"up to {streaming / GIB:,.1f} GiB of the GPU for streaming, and {cache / GIB:,.1f} GiB for the most used"


def mtp_row(model: ModelSpec, options: Options, ranks: list[Footprint], count: int, room: Room) -> str:
    """Describe the MTP layer's cost. It goes to the last `count` ranks, which form the last stage."""
    layers = [Footprint.of_mtp_layer(model, options, rank, count) for rank in range(count)]
    both = ranks[:-count] + [own.with_drafter(layer) for own, layer in zip(ranks[-count:], layers, strict=True)]
    size = f"{max(layer.weight_bytes + layer.host_bytes for layer in layers) / GIB:,.2f} GiB more per rank"
    if not holds_drafter(model, options, room, ranks, both):
        return f"{size}, which does not fit; --speculate auto leaves it out"
    return f"{size}; with it, {cache_tokens(both, options, room.device):,} tokens fit"


def speed_rows(stages: list[list[Footprint]], bandwidth: float, host_bandwidth: float) -> dict[str, str]:
    rows = {}
    if on_host := in_turn(stages, lambda rank: rank.host_active_bytes):
        rows["limit of the device"] = speed(in_turn(stages, lambda rank: rank.active_bytes) / bandwidth)
        rows["limit of the host"] = speed(on_host / host_bandwidth)
    return rows | {"decode limit": speed(in_turn(stages, lambda rank: rank.token_seconds(bandwidth, host_bandwidth)))}


def in_turn(stages: list[list[Footprint]], seconds: Callable[[Footprint], float]) -> float:
    """A token passes through the stages one after another, and in each waits for the slowest rank."""
    return sum(max(map(seconds, ranks)) for ranks in stages)


def span(sizes: list[float]) -> str:
    return f"{min(sizes) / GIB:,.2f} to {max(sizes) / GIB:,.2f} GiB"


def speed(token_seconds: float) -> str:
    rate = 1 / token_seconds if token_seconds else math.inf
    return f"{rate:,.{1 if rate < 100 else 0}f} tokens/s for one stream"
