"""The pause after a kill or a reset, health in a burst, and ten minutes of disconnects, resets and kills."""

import asyncio
import collections
import contextlib
import functools
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import resets
import tiny
from hosts import ONE_RANK_ON_EACH, WORKER, Worker, on_two_hosts
from servers import Server, wait_for
from speed import named
from streams import Streams

from latentserve.cluster.bench.load import Target, Workload
from latentserve.workers.checkpoint.locate import locate
from latentserve.workers.protocol.startup import Options

CONTEXTS = [500, 4000]
SOAK_SECONDS = 600
HARM_EVERY = 30
CLIENTS = 12


def recovery() -> dict[str, float]:
    """The same 24 streams of the demo, on two groups, through one fault after another."""

    def pause(harm: Callable[[], object]) -> float:
        wait_for(lambda: server.ready(2) and server.standby(), 300, pause=0.5)
        return streams.pause(harm)

    with Server("--groups", 2) as server, Streams(server, 24, 128, 30000) as streams:
        rows = {"longest gap with no fault, seconds": pause(lambda: None)}
        pids = rank_pids(server.ready(2))
        rows["after a reset at rank 0"] = pause(lambda: resets.reset(router_pid(server), pids[0], rays_too=True))
        rows["after a reset of every connection"] = pause(lambda: resets.reset_all(server))
        rows["after the router's death"] = pause(lambda: kill_router(server))
        assert rank_pids(wait_for(lambda: server.ready(2))) == pids
    return rows


def failover() -> dict[str, float]:
    """8 streams of the demo lose a rank beside a second group, and then the rank of the only group."""
    rows = {}
    for context in CONTEXTS:
        with Server("--groups", 2) as server:
            wait_for(lambda: server.ready(2), 300)
            with Streams(server, 8, context, 30000) as streams:
                found = {"streams of the killed group": server.group(1)["running"]}
                found["tokens in a context"] = context + statistics.mean(map(len, streams.times))
                found["longest gap with no fault, seconds"] = streams.pause(lambda: None)
                found["pause with a second group"] = streams.pause(functools.partial(kill_rank, server, 1))
                assert server.request("/v1/cluster", {"groups": 1}, "PUT")[0] == 200
                wait_for(server.ready, pause=0.5)
                found["pause with the only group"] = streams.pause(functools.partial(kill_rank, server, 0))
        rows |= named(f"{context} tokens", found)
    return rows


def lost_node() -> dict[str, float]:
    locate(Options())
    return on_two_hosts(lose_the_worker)


def lose_the_worker(worker: Worker) -> dict[str, float]:
    """8 streams of the demo, on a group on each host. The loss is noticed when a group is no longer shown as ready."""
    worker.join()
    with Server(*ONE_RANK_ON_EACH, "--groups", 2) as server:
        wait_for(lambda: server.ready(2) and server.standby(), 300, pause=0.5)
        with Streams(server, 8, CONTEXTS[0], 30000) as streams:
            [doomed] = [group for group in server.ready(2) if group["ranks"][0]["node"] == WORKER]
            start = time.perf_counter()
            worker.lose()
            wait_for(lambda: not server.ready(2))
            noticed = time.perf_counter() - start
            streams.wait_for_chunks(5)
            pause = streams.longest_gap(since=start)
    return {
        "streams of the lost node": doomed["running"],
        "seconds until the loss is noticed": noticed,
        "pause after that": pause - noticed,
    }


def router_pid(server: Server) -> int:
    return server.request("/v1/cluster")[1]["router"]["pid"]


def rank_pids(groups: list[dict]) -> list[int]:
    return [rank["pid"] for group in groups for rank in group["ranks"]]


def kill_rank(server: Server, group: int) -> None:
    psutil.Process(server.group(group)["ranks"][0]["pid"]).kill()


def kill_router(server: Server) -> None:
    psutil.Process(router_pid(server)).kill()


def burst() -> dict[str, float]:
    """500 streams of the demo model arrive at once, and then all leave."""

    async def arrive_and_leave() -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(Target(server.url).run(Workload(500, 16, 500)), 15)

    with Server() as server, ThreadPoolExecutor(1) as pool:
        lines = len(server.log.splitlines())
        load = pool.submit(asyncio.run, arrive_and_leave())
        waits = []
        while not load.done():
            start = time.perf_counter()
            assert server.request("/health")[0] == 200
            waits.append(time.perf_counter() - start)
            time.sleep(0.1)
        load.result()
        wait_for(server.idle)
        time.sleep(2)  # For the logs to arrive.
        others = [line for line in server.log.splitlines()[lines:] if '] request "' not in line]
    return {"longest wait for /health, seconds": max(waits), "lines logged beside one for each request": len(others)}


class Soak:
    """Every reply that is read to its end must equal the undisturbed one. A third of the clients leave early."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.expected = [self.text(seed) for seed in range(40)]
        self.end = time.monotonic() + SOAK_SECONDS
        self.ingress_kills: list[float] = []

    def text(self, seed: int, chunks: int | None = None) -> str:
        ask = {"model": self.server.model, "prompt": [seed + 3] * 20, "seed": seed, "max_tokens": 100, "stream": True}
        with self.server.client.completions.create(**ask, extra_body={"ignore_eos": True}) as stream:
            return "".join(chunk.choices[0].text for chunk in itertools.islice(stream, chunks))

    def client(self, number: int) -> collections.Counter:
        counts = collections.Counter()
        rng = random.Random(number)
        while time.monotonic() < self.end:
            began = time.monotonic()
            try:
                counts[self.outcome(rng.randrange(len(self.expected)), leaves=number % 3 == 0)] += 1
            except Exception:  # A stream ends with its ingress, and its client must be able to tell.
                excused = any(began - 1 < kill < time.monotonic() for kill in self.ingress_kills)
                counts["cut with their ingress" if excused else "lost"] += 1
        return counts

    def outcome(self, seed: int, leaves: bool) -> str:
        if leaves:
            return "disconnects" if self.expected[seed].startswith(self.text(seed, 3)) else "lost"
        return "replies" if self.text(seed) == self.expected[seed] else "lost"

    def kill_ingress(self) -> None:
        self.ingress_kills.append(time.monotonic())
        random.choice(self.server.named(":Ingress")).kill()

    def memory(self) -> float:
        total = 0
        for process in self.server.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 1e6

    def run(self) -> dict[str, float]:
        server = self.server
        harms = [
            lambda: kill_rank(server, 0),
            lambda: resets.reset_all(server),
            lambda: kill_router(server),
            lambda: kill_rank(server, 1),
            self.kill_ingress,
        ]
        samples = []
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self.client, number) for number in range(CLIENTS)]
            for turn in range(SOAK_SECONDS // HARM_EVERY):
                time.sleep(max(0, self.end - SOAK_SECONDS + (turn + 0.5) * HARM_EVERY - time.monotonic()))
                wait_for(lambda: server.ready(2) and server.standby(), 300)
                samples.append(self.memory())
                harms[turn % len(harms)]()
        counts = sum((each.result() for each in clients), collections.Counter())
        wait_for(server.idle)
        memory = {"MB at first": statistics.median(samples[:5]), "MB at last": statistics.median(samples[-5:])}
        return {"lost": 0, **counts, "faults": len(samples), **memory}


def soak() -> dict[str, float]:
    flags = ["--groups", 2, "--ingress-replicas", 2, "--cache-tokens", 4096]
    with tempfile.TemporaryDirectory() as folder, Server(tiny.write("v3", Path(folder)), *flags) as server:
        return Soak(server).run()
