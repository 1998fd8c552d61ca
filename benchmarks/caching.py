"""What prefix reuse, the spill and one copy per group are worth."""

import asyncio
import dataclasses
import random
import statistics
import tempfile
import time
from pathlib import Path

from models import lite4
from servers import Server, wait_for
from speed import REPEATS, WORKLOADS, rate

from latentserve.cluster.bench.load import Target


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
            wait_for(lambda: len(list(Path(folder).glob("*.page"))) >= 128 * REPEATS)
        with Server(lite4(), "--spill-dir", folder) as server:
            spilled = first_tokens(server, prompts)
    return {"cold, seconds": cold, "cold / cached": cold / cached, "cold / spilled": cold / spilled}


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
