"""The real dispatcher on 64 simulated groups. TRACE names a file of requests; without it, a seeded trace is used."""

import os
import statistics
import time
from dataclasses import replace
from pathlib import Path

from simulated_cluster import Hardware, SimulatedCluster, Stream, agents, reused

from latentserve.cluster.bench.traces import TracedRequest, read_trace
from latentserve.cluster.router.affinity import Prefixes
from latentserve.cluster.router.dispatch import Dispatcher
from latentserve.cluster.router.replicas import Replica
from latentserve.workers.protocol.messages import Key, Load, Output, Sampling, Submit
from latentserve.workers.protocol.tasks import Mailbox

GROUPS = 64
PLAIN = Hardware()
SLOW_LINK = replace(PLAIN, fetch_seconds=5.6e-4)  # 70 KB a token at 1 Gb/s.
# The name, the trace's speed, the prefill groups among the 64, and the hardware.
CASES = [
    *((f"6x, {count} prefill groups", 6, count, PLAIN) for count in (0, 16, 32)),
    *((f"12x, {count} prefill groups", 12, count, PLAIN) for count in (0, 32, 40, 48, 56)),
    ("12x, 40 prefill groups, 1 Gb/s", 12, 40, SLOW_LINK),
    ("12x, 1 Gb/s", 12, 0, SLOW_LINK),
    ("12x, no tiers", 12, 0, replace(PLAIN, tier_tokens=0)),
    ("12x, chunks of 256", 12, 0, replace(PLAIN, mixed_prefill=256)),
]


def of_a_trace() -> dict[str, float]:
    path = os.environ.get("TRACE")
    trace = read_trace(Path(path)) if path else agents(200, 10, 16_000)
    results = {"routing a 64,000-token prompt among 64 groups, ms": routing_ms()}
    for name, speed, prefill_groups, hardware in CASES:
        streams = SimulatedCluster(GROUPS, hardware, prefill_groups).replay(trace, speed)
        results |= {f"{name}: {row}": value for row, value in summary(streams).items()}
    for name, hardware in {"tiers": PLAIN, "no tiers": replace(PLAIN, tier_tokens=0)}.items():
        pauses = pauses_after_losses(trace, hardware)
        results[f"8 nodes lost, {name}: pause, median, s"] = statistics.median(pauses)
        results[f"8 nodes lost, {name}: pause, longest, s"] = max(pauses)
    return results


def pauses_after_losses(trace: list[list[TracedRequest]], hardware: Hardware) -> list[float]:
    """Loses every eighth node at once. Returns the longest gap of each stream that had begun on one."""
    cluster, moved = SimulatedCluster(GROUPS, hardware), []

    def lose_nodes() -> None:
        for node in range(0, GROUPS, 8):
            requests = cluster.groups[node].replica.requests.values()
            moved.extend(cluster.streams[request.submit.key] for request in requests if request.generated)
            cluster.kill_group(node, down_for=60, with_node=True)

    cluster.at(max(turns[-1].seconds or 0 for turns in trace) / 6 / 2, lose_nodes)
    cluster.replay(trace, speed=6)
    return [max(stream.gaps) for stream in moved]


def summary(streams: list[Stream]) -> dict[str, float]:
    first = statistics.quantiles([stream.times[0] - stream.sent for stream in streams], n=100)
    gaps = statistics.quantiles([gap for stream in streams for gap in stream.gaps], n=100)
    return {
        "first token, median, s": first[49],
        "first token, p99, s": first[98],
        "gap, p99, ms": 1e3 * gaps[98],
        "whole reply, mean, s": statistics.mean(stream.times[-1] - stream.sent for stream in streams),
        "reused, %": 100 * reused(streams),
    }


def routing_ms() -> float:
    """The router's own time for a request, from its arrival to its end."""
    dispatcher, times = Dispatcher(PLAIN.step_tokens), []
    for _ in range(GROUPS):
        dispatcher.add(Replica(1 << 17, PLAIN.slots, Prefixes(PLAIN.cache_tokens)))
    for number in range(300):
        prompt = [*range(12_000), *range(number % 100, number % 100 + 52_000)]
        submit = Submit(Key(str(number), 0, 0), prompt, Sampling(0, 1))
        start = time.perf_counter()
        dispatcher.handle(Mailbox(), [submit])
        request = dispatcher.requests[submit.key]
        assert request.replica
        dispatcher.deliver(request.replica, [Output(request.attempt, 0, [0], "length")], Load())
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
