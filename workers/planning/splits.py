"""The ways to split a model over several nodes, and the most that memory and the network let each do."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.workers.kv_cache.spec import DTYPE_BYTES
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.planning.capacity import Room, host_need, sequences_that_fit, tokens_that_fit
from latentserve.workers.planning.footprint import Footprint, dtype_name
from latentserve.workers.planning.layout import repeats_cache, splits_well
from latentserve.workers.planning.stages import possible_starts, split_model
from latentserve.workers.protocol.startup import Options

TYPICAL_CONTEXT = 4096  # The context that is assumed for each sequence in a full batch.


@dataclass(frozen=True, slots=True)
class Hardware:
    """A cluster, in bytes and seconds. Memory is per rank, and the link per node. Traffic within a node is free."""

    nodes: int
    ranks_per_node: int
    memory: float
    bandwidth: float
    link: float
    round_trip: float
    host_memory: float = math.inf
    host_bandwidth: float = math.inf


@dataclass(frozen=True, slots=True)
class ParallelPlan:
    groups: int
    stages: int
    ranks: int  # The ranks in each stage.
    data_parallel: bool

    @property
    def flags(self) -> str:
        words = [f"--groups {self.groups}"] if self.groups > 1 else []
        words += [f"--pipeline-parallel {self.stages}"] if self.stages > 1 else []
        words += [f"--tensor-parallel {self.ranks}"]
        words += ["--data-parallel-attention"] if self.data_parallel else []
        return " ".join(words)

    def applied_to(self, options: Options) -> Options:
        return dataclasses.replace(
            options,
            pipeline_parallel=self.stages,
            tensor_parallel=self.ranks,
            data_parallel_attention=self.data_parallel,
        )


@dataclass(frozen=True, slots=True)
class Traffic:
    """The traffic between nodes for one token."""

    round_trips: int = 0
    sent_bytes: float = 0  # The bytes that one node sends.

    def seconds(self, tokens: float, hardware: Hardware) -> float:
        return self.round_trips * hardware.round_trip + tokens * self.sent_bytes / hardware.link


@dataclass(frozen=True, slots=True)
class Limits:
    split: ParallelPlan
    weight_bytes: float  # The weights on the fullest rank.
    tokens: int  # The tokens of cache that fit, in all groups together.
    fits: bool
    traffic: Traffic
    single: float  # Tokens per second for one stream.
    batch: float  # Tokens per second at a full batch, in all groups together.

    @property
    def merit(self) -> float:
        """Twice the speed for one stream is worth as much as twice the speed for all."""
        return self.single * self.batch


def compare(model: ModelSpec, options: Options, hardware: Hardware) -> list[Limits]:
    return [limits_of(model, options, split, hardware) for split in possible_splits(model, options, hardware)]


def best_of(limits: list[Limits]) -> Limits | None:
    return max((each for each in limits if each.fits), key=lambda each: each.merit, default=None)


def possible_splits(model: ModelSpec, options: Options, hardware: Hardware) -> Iterator[ParallelPlan]:
    """Yield the splits that use every rank, and whole nodes for each stage."""
    for groups in divisors(hardware.nodes):
        for stages in divisors(hardware.nodes // groups):
            ranks = hardware.nodes // groups // stages * hardware.ranks_per_node
            if stages > len(possible_starts(model)) or (options.shard_cache and not splits_well(model, ranks)):
                continue
            yield ParallelPlan(groups, stages, ranks, data_parallel=False)
            if ranks > 1 and not options.shard_cache and (repeats_cache(model, ranks) or not splits_well(model, ranks)):
                yield ParallelPlan(groups, stages, ranks, data_parallel=True)


def limits_of(model: ModelSpec, options: Options, split: ParallelPlan, hardware: Hardware) -> Limits:
    options = split.applied_to(options)
    stages = split_model(model, options, split.ranks)
    ends = [[Footprint.of(stage, options, rank, split.ranks) for rank in {0, split.ranks - 1}] for stage in stages]
    ranks = [rank for stage in ends for rank in stage]
    nodes = -(-split.ranks // hardware.ranks_per_node)  # The nodes of one stage.
    collectives = [collective_traffic(stage, options, nodes) for stage in stages]
    hops = Traffic(split.stages, (split.stages - 1) * row_bytes(model, options)) if split.stages > 1 else Traffic()

    def stage_seconds(sequences: float, context: int) -> list[float]:
        reads = (max(read_seconds(rank, sequences, context, hardware) for rank in stage) for stage in ends)
        sent = max(2, sequences) if split.data_parallel else sequences  # A single sequence uses all-reduces.
        return [read + traffic.seconds(sent, hardware) for read, traffic in zip(reads, collectives, strict=True)]

    tokens = max(0, tokens_that_fit(ranks, hardware.memory))
    longest = tokens // split.ranks if split.data_parallel else tokens
    room = Room.of(model, options, hardware.memory, hardware.host_memory)
    context = min(TYPICAL_CONTEXT, model.context_under(options.max_context))
    sequences = max(1, min(sequences_that_fit(ranks, options, hardware.memory), tokens // context))
    in_a_step = max(1, sequences / split.stages)
    seconds = stage_seconds(in_a_step, context)
    # A sequence must get through all the stages, and a stage or a link through all the steps.
    busiest = max(*seconds, in_a_step * hops.sent_bytes / max(1, split.stages - 1) / hardware.link)
    round_seconds = max(sum(seconds) + hops.seconds(in_a_step, hardware), busiest * sequences / in_a_step)
    return Limits(
        split,
        max(rank.weight_bytes for rank in ranks),
        split.groups * tokens,
        longest >= (options.max_context or room.tokens) and host_need(ranks) <= hardware.host_memory,
        Traffic(
            sum(each.round_trips for each in [hops, *collectives]),
            sum(each.sent_bytes for each in [hops, *collectives]),
        ),
        1 / (sum(stage_seconds(1, 0)) + hops.seconds(1, hardware)),
        split.groups * sequences / round_seconds,
    )


def read_seconds(rank: Footprint, sequences: float, context: int, hardware: Hardware) -> float:
    """Return the time to read a step's weights and cache, if tokens choose their experts at random."""
    chance = rank.routed_share
    further = 1 - (1 - chance) ** sequences - chance  # The share of the experts beyond the first token's.
    on_device = further * rank.routed_bytes + sequences * (context * rank.token_bytes + 2 * rank.state_bytes)
    more = on_device / hardware.bandwidth + further * rank.host_bytes / hardware.host_bandwidth
    return rank.token_seconds(hardware.bandwidth, hardware.host_bandwidth) + more


def collective_traffic(stage: ModelSpec, options: Options, nodes: int) -> Traffic:
    """Count two collectives a layer: all-reduces, or an all-gather and a reduce-scatter, which move half as much."""
    if nodes == 1:
        return Traffic()
    count = 2 * len(stage.own_layers)
    one_way = (nodes - 1) / nodes * row_bytes(stage, options)
    return Traffic(count, count * one_way * (1 if stage.data_parallel else 2))


def row_bytes(model: ModelSpec, options: Options) -> int:
    return model.residual.width * (4 if options.device == "cpu" else DTYPE_BYTES[dtype_name(model, options)])


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
