"""Whether the network between a group's nodes suits its split, as the ranks measure it at the start."""

import logging

import torch

from latentserve.workers.distributed.collectives import TIMED_BYTES, Collectives, time_all_reduce
from latentserve.workers.executor.context import RankContext
from latentserve.workers.executor.survey import read_bandwidth
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.planning.advice import better_split
from latentserve.workers.planning.capacity import Room
from latentserve.workers.planning.splits import Hardware
from latentserve.workers.protocol.startup import Options

SMALL_BYTES = 4096
UNEVEN = (
    "This group lies unevenly on {nodes} nodes, so all-reduces cross the network. "
    "`latentserve plan --nodes {nodes}` compares the splits that use whole nodes."
)
log = logging.getLogger(__name__)


def check_network(
    context: RankContext, options: Options, model: ModelSpec, ranks: Collectives, device: torch.device, room: Room,
    all_reduce_ms: float,
) -> str | None:  # fmt: skip
    """Every rank calls this. If a stage spans nodes and another split would be far faster, rank 0 returns advice."""
    hosts = context.rendezvous.all_gather("network", context.host)
    nodes = len(set(hosts))
    spans_nodes = [len(set(hosts[first : first + ranks.size])) > 1 for first in range(0, context.size, ranks.size)]
    if not any(spans_nodes) or context.rank >= ranks.size:
        return None
    if not spans_nodes[0] or context.size % nodes:  # No split that `better_split` knows is like this one.
        return None if context.rank else told(UNEVEN.format(nodes=nodes))
    round_trip = time_all_reduce(ranks, device, SMALL_BYTES) / 1e3
    if context.rank:
        return None
    sent = 2 * (nodes - 1) / nodes * TIMED_BYTES
    link = sent / max(all_reduce_ms / 1e3 - round_trip, 1e-6)
    bandwidth = read_bandwidth(device, room.device)
    hardware = Hardware(nodes, context.size // nodes, room.device, bandwidth, link, round_trip, room.host)
    return told(better_split(model, options, hardware))


def told(advice: str | None) -> str | None:
    if advice:
        log.warning("%s", advice)
    return advice
