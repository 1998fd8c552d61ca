"""What prefix reuse, the host cache, the spill and one copy per group are worth."""

import asyncio
import dataclasses
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from models import lite4
from servers import COMMAND, Server, wait_for
from speed import REPEATS, WORKLOADS, measure, named, rate

from latentserve.cluster.bench.load import Target, Workload
from latentserve.cluster.bench.replay import Replay
from latentserve.cluster.bench.report import Result
from latentserve.cluster.bench.traces import read_trace

LITE4_TOKEN_BYTES = 4 * 576 * 2
LONGEST_PROMPT, SHRINK = 49152, 64
WRITTEN = {"batch": Workload(8, 32, 32), "prefill": Workload(1, 384, 1)}
WRITTEN_ROUNDS = 11


def first_tokens(server: Server, prompts: list[list[int]]) -> float:
    server.complete("Warm", max_tokens=2)
    times = []
    for prompt in prompts:
        start = time.perf_counter()
        server.complete(prompt, max_tokens=1)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def reuse() -> dict[str, float]:
    prompts = [random.choices(range(300, 30000), k=2048) for _ in range(REPEATS)]
    with tempfile.TemporaryDirectory() as folder:
        with Server(lite4(), "--spill-dir", folder) as server:
            cold, cached = first_tokens(server, prompts), first_tokens(server, prompts)
            size = LITE4_TOKEN_BYTES * sum(map(len, prompts))
            wait_for(lambda: sum(file.stat().st_size for file in Path(folder).glob("*.extent")) >= size)
        with Server(lite4(), "--spill-dir", folder) as server:
            spilled = first_tokens(server, prompts)
    return {"cold, seconds": cold, "cold / cached": cold / cached, "cold / spilled": cold / spilled}


def crowded() -> dict[str, float]:
    """All of TRACE's agents work at once, on two groups whose own caches together hold a quarter of their contexts."""
    if not (path := os.environ.get("TRACE")):
        return {}
    trace = [[each for each in requests if each.tokens_in <= LONGEST_PROMPT] for requests in read_trace(Path(path))]
    agents = [requests for requests in trace if requests]
    load = Replay(agents, len(agents), SHRINK)
    contexts = sum(max(each.tokens_in for each in requests) for requests in agents) // SHRINK
    flags = ["--groups", 2, "--cache-tokens", contexts // 4 // 2]
    rows = {"agents": len(agents), "requests": load.requests, "tokens in their contexts": contexts}
    rows["reusable"] = load.reusable
    commands = {"ours": COMMAND} | ({"other": other} if (other := os.environ.get("OTHER_COMMAND")) else {})
    for name, command in commands.items():
        with Server(lite4(), *flags, command=command) as server:
            wait_for(lambda: server.ready(2), 300)
            result = Result.of(server.url, load, asyncio.run(Target(server.url).run(load)))
        rows |= named(name, {"seconds": result.seconds, "reused / reusable": result.reused / load.reusable})
    return rows


def write_through() -> dict[str, float]:
    """The demo has large rows for the work that a token takes. Both servers stay up, and take short turns."""
    ratios: dict[str, list[float]] = {name: [] for name in WRITTEN}
    with Server() as writing, Server("--host-cache-gb", 0) as plain:
        [cache] = writing.request("/v1/cluster")[1]["caches"]
        processes = [psutil.Process(each["pid"]) for each in (cache, writing.group()["ranks"][0])]
        before = list(map(cpu_seconds, processes))
        for number in range(WRITTEN_ROUNDS):
            for name, workload in WRITTEN.items():
                speeds = {each: measure(each.url, workload) for each in (writing, plain)[:: (-1) ** number]}
                ratios[name].append(speeds[writing] / speeds[plain])
        in_cache, in_rank = (cpu_seconds(each) - had for each, had in zip(processes, before, strict=True))
    rows = {"CPU time of the cache / of the rank": in_cache / in_rank}
    for name, found in ratios.items():
        quartiles = zip(("lower quartile", "median", "upper quartile"), statistics.quantiles(found), strict=True)
        rows |= named(f"{name}, speed with the host cache / without", dict(quartiles))
    return rows


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def shard() -> dict[str, float]:
    """Each server sizes its cache from the same free memory, so the tokens that fit show the bytes for each."""
    found, long = [], dataclasses.replace(WORKLOADS["long"], requests=15, concurrency=1)
    for flags in ([], ["--shard-cache"]):
        with Server(lite4(), "--tensor-parallel", 2, "--max-num-seqs", 4096, *flags) as server:
            timings = asyncio.run(Target(server.url).run(long))
            speed = statistics.median(
                rate(WORKLOADS["long"], each.sent, each.chunks[0], each.chunks[-1]) for each in timings
            )
            found.append((speed, server.group()["cache_tokens_total"]))
    (plain, room), (sharded, sharded_room) = found
    return {
        "long, plain": plain,
        "long, sharded / plain": sharded / plain,
        "tokens that fit, ratio": sharded_room / room,
    }
