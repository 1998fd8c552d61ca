"""Whether a model fits, and what would. It needs no weights and no torch."""

import bisect
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.workers.checkpoint.quantization import quantized_model
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.planning.expert_memory import STREAMING_ROOM, reserved_tokens
from latentserve.workers.planning.footprint import Footprint, sequences_at_once
from latentserve.workers.planning.gguf_sizes import gguf_versions
from latentserve.workers.planning.host_cache import host_cache_to_come
from latentserve.workers.planning.stages import split_model
from latentserve.workers.protocol.startup import Options, StartupError

GIB = 1 << 30
MIB = 1 << 20
USABLE = 0.9  # This share of a device's memory is usable. The rest is for activations, graphs and the driver.
MOST_RANKS = 256
USUAL_CONTEXT = 8192  # Without --max-context, a model fits well if its cache holds this many tokens.
KERNEL_BYTES = GIB  # Experts are placed before the kernels are opened, which takes some of a GPU's memory.


@dataclass(frozen=True, slots=True)
class Room:
    """The bytes that each rank can have, and the tokens of cache that a suggested split must leave room for."""

    device: float
    host: float
    tokens: int

    @classmethod
    def of(cls, model: ModelSpec, options: Options, device: float, host: float) -> "Room":
        return cls(device, host, options.cache_tokens or min(model.context_under(options.max_context), USUAL_CONTEXT))

    def for_context(self, options: Options, size: int) -> "Room":
        """Ask for a whole --max-context too. With data-parallel attention, a sequence must fit on one rank."""
        context = (options.max_context or 0) * (size if options.data_parallel_attention else 1)
        return dataclasses.replace(self, tokens=options.cache_tokens or context or self.tokens)

    def holds(self, ranks: list[Footprint]) -> bool:
        return self.device_holds(ranks) and host_need(ranks) <= self.host

    def device_holds(self, ranks: list[Footprint]) -> bool:
        return tokens_that_fit(ranks, self.device) >= self.tokens


def tokens_that_fit(ranks: list[Footprint], memory: float) -> int:
    return int(min(rank.tokens_in(cache_room(rank, memory)) for rank in ranks))


def sequences_that_fit(ranks: list[Footprint], options: Options, memory: float) -> int:
    return sequences_at_once(options, min(rank.states_in(cache_room(rank, memory)) for rank in ranks))


def cache_room(rank: Footprint, memory: float) -> float:
    return memory * USABLE - rank.weight_bytes - rank.tape_bytes - rank.tower_bytes - rank.slot_bytes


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
        held += " and adapter slots" if own.slot_bytes else ""
        problem = (
            f"A rank needs {-cache_room(own, 0) / GIB:,.1f} GiB for its {held}, "
            f"and more for the cache and a step, but has {memory / GIB:,.1f} GiB."
        )
    elif host_need([own]) > host_memory:
        problem = host_shortage([own], host_memory)
    else:
        return
    raise StartupError(f"{problem} {remedy(model, options, size, Room.of(model, options, memory, host_memory))}")


def mtp_fits(model: ModelSpec, options: Options, rank: int, size: int, room: Room) -> bool:
    """Whether the MTP layer fits, without crowding out a --max-context that would fit otherwise."""
    layer = Footprint.of_mtp_layer(model, options, rank, size)
    room = dataclasses.replace(room, tokens=options.cache_tokens or options.max_context or room.tokens)
    own = Footprint.of(model, options, rank, size)
    return holds_drafter(model, options, room, [own], [own.with_drafter(layer)])


def holds_drafter(
    model: ModelSpec, options: Options, room: Room, alone: list[Footprint], both: list[Footprint]
) -> bool:
    """Whether a drafter fits too. It may not take the room that streaming would have without it."""
    ample = beside_streaming(model, options, room)
    return room.holds(both) and (ample.device_holds(both) or not ample.device_holds(alone))


def beside_streaming(model: ModelSpec, options: Options, room: Room) -> Room:
    """Set aside what streaming needs, and ask for the cache that comes before it."""
    if options.deterministic or not options.streams_experts:
        return room
    tokens = max(room.tokens, reserved_tokens(options, options.max_context or model.context))
    return dataclasses.replace(room, device=room.device - STREAMING_ROOM, tokens=tokens)


def host_shortage(ranks: list[Footprint], host_memory: float) -> str:
    use = "--cpu-experts" if any(rank.host_bytes for rank in ranks) else "encoded images"
    return (
        f"A rank needs {host_need(ranks) / GIB:,.1f} GiB of host memory for {use}, "
        f"but has {host_memory / GIB:,.1f} GiB."
    )


def remedy(model: ModelSpec, options: Options, size: int, room: Room) -> str:
    room = room.for_context(options, size)
    here = [fewer_bits(model, options, size, room), experts_on_host(model, options, size, room)]
    if fits_without_slots(model, options, size, room):
        here.insert(0, "It would fit with fewer adapter slots: see --lora-target-modules and --max-loras.")
    ways = [
        more_ranks(model, options, size, room),
        *(here if any(here) else [smaller_gguf(model, options, size, room)]),
    ]
    if model.tower and room.holds(ends(dataclasses.replace(model, tower=None), options, size)):
        ways.append("--language-model-only would fit, and take no images.")
    if host_cache_to_come(options) and (options.device == "cpu" or options.cpu_experts):
        ways.append("A lower --host-cache-gb would leave it more.")
    return " ".join(filter(None, ways))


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


def smaller_gguf(model: ModelSpec, options: Options, size: int, room: Room) -> str:
    """Name the largest GGUF file that fits, with as many experts on the host as it needs."""
    for kind, file_bytes, smaller in gguf_versions(model):
        count = 0 if options.device == "cpu" else fewest_host_layers(smaller, options, size, room)
        if room.holds(ends(smaller, dataclasses.replace(options, cpu_experts=count), size)):
            where = ", with experts in host memory" if count else ""
            return f"A GGUF of about {file_bytes / 1e9:,.{int(file_bytes < 1e10)}f} GB ({kind}) would fit{where}."
    return f"No GGUF would fit, not even one of {file_bytes / 1e9:,.1f} GB ({kind})."


def fits_without_slots(model: ModelSpec, options: Options, size: int, room: Room) -> bool:
    return options.enable_lora and room.holds(ends(model, dataclasses.replace(options, enable_lora=False), size))


def needed_host_layers(model: ModelSpec, options: Options, size: int, room: Room) -> int:
    """Choose --cpu-experts for a GPU: the fewest layers that leave room for a cache and streaming, if the host can.

    It is 0 if moving experts does not help. They never move for adapter slots, since they could then take no adapter.
    """

    def ranks(count: int) -> list[Footprint]:
        return ends(model, dataclasses.replace(options, cpu_experts=count), size)

    room = room.for_context(options, size)
    memory = room.device
    if options.speculate == "mtp" and model.has_mtp:  # With `auto`, the MTP layer gives way instead.
        layer = Footprint.of_mtp_layer(model, options, 0, size)
        room = dataclasses.replace(room, device=memory - layer.weight_bytes / USABLE)
    if room.device_holds(ranks(0)) or fits_without_slots(model, options, size, room):
        return 0
    ample = dataclasses.replace(room, device=room.device - KERNEL_BYTES)
    ample = beside_streaming(model, dataclasses.replace(options, cpu_experts=1), ample)
    wanted = fewest_host_layers(model, options, size, ample)
    counts = range(1, min(wanted, sum(bool(layer.experts) for layer in model.layers)) + 1)
    count = bisect.bisect_left(counts, True, key=lambda count: host_need(ranks(count)) > room.host)
    return count if tokens_that_fit(ranks(count), memory) > max(0, tokens_that_fit(ranks(0), memory)) else 0


def fewest_host_layers(model: ModelSpec, options: Options, size: int, room: Room) -> int:
    """Return the fewest layers whose experts must move, or one more than the model has if even all are too few."""

    def enough(count: int) -> bool:
        return room.device_holds(ends(model, dataclasses.replace(options, cpu_experts=count), size))

    counts = range(1, sum(bool(layer.experts) for layer in model.layers) + 1)
    return 0 if enough(0) else 1 + bisect.bisect_left(counts, True, key=enough)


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
