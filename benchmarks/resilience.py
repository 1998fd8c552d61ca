"""The pause after a kill, and ten minutes of disconnects and kills."""

import asyncio
import collections
import contextlib
import itertools
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import tiny
from servers import Server, wait_for

from latentserve.cluster.bench.load import Target, Workload

SOAK_SECONDS, KILL_EVERY, CLIENTS = 600, 40, 12


def recovery() -> dict[str, float]:
    """16 streams on the demo model, and two groups."""

    async def pause(server: Server) -> float:
        rank = psutil.Process(wait_for(lambda: server.ready(2), 300)[0]["ranks"][0]["pid"])
        asyncio.get_running_loop().call_later(4, rank.kill)
        traces = await Target(server.url).run(Workload(16, 32, 200))
        return max(later - earlier for trace in traces for earlier, later in itertools.pairwise(trace.chunks))

    with Server("--groups", 2) as server:
        pauses = [asyncio.run(pause(server)) for _ in range(3)]
        assert server.group()["restarts"] == 3
    return {"longest pause, seconds": statistics.median(pauses)}


def soak() -> dict[str, float]:
    """Every reply that is read to its end must equal the undisturbed one. A third of the clients leave early."""

    def text(seed: int, chunks: int | None = None) -> str:
        ask = {"model": server.model, "prompt": [seed + 3] * 20, "seed": seed, "max_tokens": 100, "stream": True}
        with server.client.completions.create(**ask, extra_body={"ignore_eos": True}) as stream:
            return "".join(chunk.choices[0].text for chunk in itertools.islice(stream, chunks))

    def client(number: int) -> collections.Counter:
        counts, rng = collections.Counter(), random.Random(number)
        while time.monotonic() < end:
            seed = rng.randrange(len(expected))
            if number % 3:
                counts["replies" if text(seed) == expected[seed] else "lost"] += 1
            else:
                counts["disconnects"] += expected[seed].startswith(text(seed, 3))
        return counts

    def memory() -> float:
        total = 0
        for process in server.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 1e6

    flags = ["--groups", 2, "--cache-tokens", 4096]
    with tempfile.TemporaryDirectory() as folder, Server(tiny.write("v3", Path(folder)), *flags) as server:
        expected, end, samples = list(map(text, range(40))), time.monotonic() + SOAK_SECONDS, []
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, number) for number in range(CLIENTS)]
            for turn in range(SOAK_SECONDS // KILL_EVERY):
                time.sleep(max(0, end - SOAK_SECONDS + (turn + 0.5) * KILL_EVERY - time.monotonic()))
                groups = wait_for(lambda: server.ready(2), 300)
                samples.append(memory())
                router = server.request("/v1/cluster")[1]["router"]
                psutil.Process([*(group["ranks"][0] for group in groups), router][turn % 3]["pid"]).kill()
        counts = sum((each.result() for each in clients), collections.Counter())
        wait_for(server.idle)
    thirds = {f"MB, third {n + 1}": statistics.median(samples[5 * n : 5 * n + 5]) for n in range(3)}
    return {"lost": 0, **counts, "kills": len(samples), **thirds}
