"""Whether a model fits, what would, and how fast it can be. It needs no weights and no torch."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from latentserve.workers.checkpoint.quantization import quantized_model
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.planning.footprint import Footprint, dtype_name, host_layers, sequences_at_once, tower_bytes
from latentserve.workers.planning.host_cache import host_cache_size, host_cache_to_come
from latentserve.workers.planning.layout import check_layout
from latentserve.workers.planning.stages import split_model
from latentserve.workers.protocol.startup import Options, StartupError

GIB = 1 << 30
MIB = 1 << 20
USABLE = 0.9  # This share of a device's memory is usable. The rest is for activations, graphs and the driver.
MOST_RANKS = 256


@dataclass(frozen=True, slots=True)
class Room:
    """The bytes that each rank can have, and the tokens of cache that a suggested split must leave room for."""

    device: float
    host: float
    tokens: int

    @classmethod
    def of(cls, model: ModelSpec, options: Options, device: float, host: float) -> "Room":
        return cls(device, host, options.cache_tokens or min(model.context_under(options.max_context), 8192))

    def holds(self, ranks: list[Footprint]) -> bool:
        return self.device_holds(ranks) and host_need(ranks) <= self.host

    def device_holds(self, ranks: list[Footprint]) -> bool:
        return tokens_that_fit(ranks, self.device) >= self.tokens


def tokens_that_fit(ranks: list[Footprint], memory: float) -> int:
    return int(min(rank.tokens_in(cache_room(rank, memory)) for rank in ranks))


def sequences_that_fit(ranks: list[Footprint], options: Options, memory: float) -> int:
    return sequences_at_once(options, min(rank.states_in(cache_room(rank, memory)) for rank in ranks))


def cache_room(rank: Footprint, memory: float) -> float:
    return memory * USABLE - rank.weight_bytes - rank.tape_bytes - rank.tower_bytes


def host_need(ranks: list[Footprint]) -> float:
    return max(rank.host_bytes + rank.host_step_bytes for rank in ranks)


def check_fit(
    model: ModelSpec, options: Options, rank: int, size: int, memory: float, host_memory: float = math.inf
) -> None:
    """`memory` is what this rank can have of its device's, and `host_memory` what it can have for --cpu-experts."""
    own = Footprint.of(model, options, rank, size)
    if tokens_that_fit([own], memory) < 1:
        held = "weights and decode tapes" if own.tape_bytes else "weights"
        held += " and vision tower" if own.tower_bytes else ""
        problem = (
            f"A rank needs {(own.weight_bytes + own.tape_bytes + own.tower_bytes) / GIB:,.1f} GiB for its {held}, "
            f"and more for the cache and a step, but has {memory / GIB:,.1f} GiB."
        )
    elif host_need([own]) > host_memory:
        problem = host_shortage([own], host_memory)
    else:
        return
    raise StartupError(f"{problem} {remedy(model, options, size, memory, host_memory)}")


def mtp_fits(model: ModelSpec, options: Options, rank: int, size: int, room: Room) -> bool:
    """Whether the MTP layer fits, without crowding out a --max-context that would fit otherwise."""
    layer = Footprint.of_mtp_layer(model, options, rank, size)
    room = dataclasses.replace(room, tokens=options.cache_tokens or options.max_context or room.tokens)
    return room.holds([Footprint.of(model, options, rank, size).with_drafter(layer)])


def host_shortage(ranks: list[Footprint], host_memory: float) -> str:
    use = "--cpu-experts" if any(rank.host_bytes for rank in ranks) else "encoded images"
    return (
        f"A rank needs {host_need(ranks) / GIB:,.1f} GiB of host memory for {use}, "
        f"but has {host_memory / GIB:,.1f} GiB."
    )


def remedy(model: ModelSpec, options: Options, size: int, memory: float, host_memory: float) -> str:
    room = Room.of(model, options, memory, host_memory)
    ways = [more_ranks(model, options, size, room), fewer_bits(model, options, size, room)]
    ways.append(experts_on_host(model, options, size, room))
    if model.tower and room.holds(ends(dataclasses.replace(model, tower=None), options, size)):
        ways.append("--language-model-only would fit, and take no images.")
    if host_cache_to_come(options) and (options.device == "cpu" or options.cpu_experts):
        ways.append("A lower --host-cache-gb would leave it more.")
    return " ".join(filter(None, ways)) or f"No layout of up to {MOST_RANKS} ranks fits in that."


def more_ranks(model: ModelSpec, options: Options, size: int, room: Room) -> str | None:
    for power in range(size.bit_length(), MOST_RANKS.bit_length()):
        if room.holds(ends(model, options, 2**power)):
            return f"--tensor-parallel {2**power} would fit, with that much for each rank."
    return None


def fewer_bits(model: ModelSpec, options: Options, size: int, room: Room) -> str | None:
    for name, smaller in quantizations(model, options):
        if room.holds(ends(smaller, options, size)):
            return f"--quantization {name} would fit."
    return None


def experts_on_host(model: ModelSpec, options: Options, size: int, room: Room) -> str | None:
    """Suggest the fewest layers to move to the host, quantized if the host cannot hold them otherwise."""
    if options.device == "cpu" or not model.experts:
        return None
    quantized = [(f"--quantization {name} ", smaller) for name, smaller in quantizations(model, options)]
    for flag, candidate in [("", model), *quantized]:
        count = fewest_host_layers(candidate, options, size, room)
        ranks = ends(candidate, dataclasses.replace(options, cpu_experts=count), size)
        if count and room.holds(ranks):
            need = host_need(ranks) / GIB
            return f"{flag}--cpu-experts {count} would fit, with {need:,.1f} GiB of host memory for each rank."
    return None


def fewest_host_layers(model: ModelSpec, options: Options, size: int, room: Room) -> int:
    """Return the fewest layers whose experts must move, or one more than the model has if even all are too few."""

    def enough(count: int) -> bool:
        return room.device_holds(ends(model, dataclasses.replace(options, cpu_experts=count), size))

    return bisect.bisect_left(range(sum(bool(layer.experts) for layer in model.layers) + 1), True, key=enough)


def quantizations(model: ModelSpec, options: Options) -> Iterator[tuple[str, ModelSpec]]:
    """What --quantization could make of this model, the most faithful first."""
    if model.quantization and model.quantization.name != options.quantization:
        return  # The checkpoint itself is quantized.
    original = dataclasses.replace(model, quantization=None)
    for name in ("int8", "int4"):  # fp8 saves about what int8 does.
        if name != options.quantization:
            yield name, quantized_model(original, dataclasses.replace(options, quantization=name))


def ends(model: ModelSpec, options: Options, size: int) -> list[Footprint]:
    """Return the fullest ranks: rank 0 gathers the logits, and the last gets the remainder of uneven splits."""
    stages = split_model(model, options, size)
    return [Footprint.of(stage, options, rank, size) for stage in stages for rank in {0, size - 1}]


def report(
    model: ModelSpec, options: Options, memory: float, bandwidth: float,
    host_memory: float = math.inf, host_bandwidth: float = math.inf,
) -> tuple[dict[str, str], str | None]:  # fmt: skip
    """The plan's rows, and what to do if it does not fit. All four figures are each rank's, in bytes."""
    size = options.tensor_parallel
    check_layout(model, options, size)
    stages = split_model(model, options, size)
    by_stage = [[Footprint.of(stage, options, rank, size) for rank in range(size)] for stage in stages]
    ranks = list(itertools.chain(*by_stage))
    fit = tokens_that_fit(ranks, memory)
    host_cache = host_cache_row(model, options, ranks, host_memory)
    host_memory = max(0, host_memory - host_cache_to_come(options) / len(ranks))
    rows = size_rows(model, options, ranks) | {"tokens that fit": f"{max(0, fit):,}"}
    if stages[0].data_parallel:
        rows["tokens that fit"] += f"; {max(0, fit) // size:,} in one sequence"
    if model.has_fixed_state:
        whole = Footprint.of(model, options, 0, 1).state_bytes / MIB
        own = max(rank.state_bytes for rank in ranks) / MIB
        rows["state per sequence"] = f"{whole:,.1f} MiB; {own:,.1f} MiB on each rank"
        rows["sequences at once"] = f"{max(0, sequences_that_fit(ranks, options, memory)):,}"
    if options.enable_prefix_caching:
        rows["host cache"] = host_cache
    if len(stages) > 1:
        rows["layers of each stage"] = ", ".join(f"{each.own_layers[0]} to {each.own_layers[-1]}" for each in stages)
    if model.has_mtp and fit > 0:
        room = Room.of(model, options, memory, host_memory)
        rows[model.mtp_kind.title] = mtp_row(stages[-1], options, ranks, size, room)
    if model.mapped_bytes:
        rows["host memory for Engram"] = f"{model.mapped_bytes / GIB:,.1f} GiB, which a node's ranks map from the files"
    if layers := host_layers(model, options):
        rows |= host_rows(layers, by_stage, bandwidth, host_bandwidth)
    rows["decode limit"] = speed(in_turn(by_stage, lambda rank: rank.token_seconds(bandwidth, host_bandwidth)))
    if fit < 1:
        problem = "The weights do not fit."
    elif host_need(ranks) > host_memory:
        problem = host_shortage(ranks, host_memory)
    else:
        return rows, None
    return rows, f"{problem} {remedy(model, options, size, memory, host_memory)}"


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
    size = host_cache_size(options.host_cache_gb, total, max(0, unused))
    return f"{size / 1e9:,.1f} GB on each node; {size / token_bytes:,.0f} tokens"


def mtp_row(model: ModelSpec, options: Options, ranks: list[Footprint], count: int, room: Room) -> str:
    """Describe the MTP layer's cost. It goes to the last `count` ranks, which form the last stage."""
    layers = [Footprint.of_mtp_layer(model, options, rank, count) for rank in range(count)]
    both = ranks[:-count] + [own.with_drafter(layer) for own, layer in zip(ranks[-count:], layers, strict=True)]
    size = f"{max(layer.weight_bytes + layer.host_bytes for layer in layers) / GIB:,.2f} GiB more per rank"
    if not room.holds(both):
        return f"{size}, which does not fit; --speculate auto leaves it out"
    return f"{size}; with it, {tokens_that_fit(both, room.device):,} tokens fit"


def host_rows(
    layers: list[int], stages: list[list[Footprint]], bandwidth: float, host_bandwidth: float
) -> dict[str, str]:
    held = span([rank.host_bytes + rank.host_step_bytes for ranks in stages for rank in ranks])
    return {
        "host memory per rank": f"{held}, for the routed experts of layers {layers[0]} to {layers[-1]}",
        "limit of the device": speed(in_turn(stages, lambda rank: rank.active_bytes / bandwidth)),
        "limit of the host": speed(in_turn(stages, lambda rank: rank.host_active_bytes / host_bandwidth)),
    }


def in_turn(stages: list[list[Footprint]], seconds: Callable[[Footprint], float]) -> float:
    """A token passes through the stages one after another, and in each waits for the slowest rank."""
    return sum(max(map(seconds, ranks)) for ranks in stages)


def span(sizes: list[float]) -> str:
    return f"{min(sizes) / GIB:,.2f} to {max(sizes) / GIB:,.2f} GiB"


def speed(token_seconds: float) -> str:
    rate = 1 / token_seconds if token_seconds else math.inf
    return f"{rate:,.{1 if rate < 100 else 0}f} tokens/s for one stream"
