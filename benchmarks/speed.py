"""Tokens per second over HTTP, beside transformers and a peer."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import random
import re
import shlex
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import machine
import psutil
import torch
import transformers
from models import lite4, lite4_in_fp8
from servers import Server, free_port, wait_for

from latentserve.cluster.bench.load import Target, Timing, Workload
from latentserve.workers.checkpoint.locate import locate
from latentserve.workers.protocol.startup import Options

RECORD = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}, "kind": {"enum": ["cat", "dog"]}}
RECORDS = {"type": "array", "minItems": 99, "items": {"type": "object", "properties": RECORD, "required": list(RECORD)}}
REPEATS = 3
IDLE_PERCENT = 25
WORKLOADS = {
    "single": Workload(1, 16, 64),
    "batch": Workload(16, 32, 32),
    "prefill": Workload(1, 1024, 1),
    # Only its decode is timed, so its repeats share a prompt, which the servers then have in their caches.
    "long": Workload(1, 4096, 32, fields={"prompt": random.Random(0).choices(range(300, 30000), k=4096)}),
}


def rate(workload: Workload, start: float, first: float, last: float) -> float:
    if workload.tokens_out == 1:
        return workload.tokens_in / (first - start)
    if workload.requests > 1:
        return workload.requests * workload.tokens_out / (last - start)
    return (workload.tokens_out - 1) / (last - first)


def measure(url: str, workload: Workload) -> float:
    timings = asyncio.run(Target(url).run(workload))
    assert all(timing.tokens == workload.tokens_out for timing in timings)
    return rate(workload, timings[0].sent, timings[0].chunks[0], max(timing.chunks[-1] for timing in timings))


def warm_up(url: str) -> None:
    measure(url, Workload(1, 64, 8))
    wait_until_idle()


def wait_until_idle() -> None:
    """For some seconds after our server is ready, its spare process takes a core to import torch."""
    wait_for(lambda: psutil.cpu_percent(0.5) < IDLE_PERCENT)


def over_http(url: str, names: list[str]) -> dict[str, float]:
    warm_up(url)
    return {name: statistics.median(measure(url, WORKLOADS[name]) for _ in range(REPEATS)) for name in names}


def in_transformers(folder: Path, dtype: torch.dtype, names: list[str]) -> dict[str, float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def once(workload: Workload) -> float:
        times: list[float] = []

        def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        ids, start = torch.randint(300, 30000, (workload.requests, workload.tokens_in)), time.perf_counter()
        lengths = {"min_new_tokens": workload.tokens_out, "max_new_tokens": workload.tokens_out}
        model.generate(ids, do_sample=True, top_k=0, logits_processor=[note], pad_token_id=0, **lengths)
        return rate(workload, start, times[0], times[-1])

    once(Workload(1, 16, 4))
    return {name: statistics.median(once(WORKLOADS[name]) for _ in range(REPEATS)) for name in names}


def held(server: Server) -> int:
    """The ranks' memory, with as much of the cache as has been used."""
    return sum(psutil.Process(rank["pid"]).memory_full_info().pss for rank in server.group()["ranks"])


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def named(label: str, figures: dict[str, float]) -> dict[str, float]:
    return {f"{label}, {name}": value for name, value in figures.items()}


def lite4_and_peer() -> dict[str, float]:
    """PEER is the command of another server for the same weights, with {port} in it."""
    rows: dict[str, float] = {}
    for ranks, names in [(1, list(WORKLOADS)), (2, ["single", "batch"])]:
        with Server(lite4(), "--tensor-parallel", ranks) as server:
            speeds = over_http(server.url, names)
            rows |= named(f"{ranks} rank(s)", speeds | {"memory / checkpoint": held(server) / size_of(lite4())})
    if command := os.environ.get("PEER"):
        with peer_server(command) as url:
            rows |= named("peer", over_http(url, list(WORKLOADS)))
        rows |= {f"ratio, {name}": rows[f"1 rank(s), {name}"] / rows[f"peer, {name}"] for name in WORKLOADS}
    return rows


@contextlib.contextmanager
def peer_server(command: str) -> Iterator[str]:
    port = free_port()
    words = shlex.split(command.replace("{port}", str(port)))
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as peer:
        try:
            wait_for(lambda: peer.poll() is not None or answers(f"http://127.0.0.1:{port}/health"), 600)
            assert peer.poll() is None, f"The peer ended as it started: {shlex.join(words)}"
            yield f"http://127.0.0.1:{port}"
        finally:
            peer.kill()


def answers(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


def baseline() -> dict[str, float]:
    names, rows = ["single", "batch", "prefill"], {}
    for dtype in (torch.bfloat16, torch.float32):
        rows |= named(str(dtype), in_transformers(lite4(), dtype, names))
    return rows


def demo() -> dict[str, float]:
    weights = size_of(locate(Options()))  # A token reads all of them.
    with Server() as server:
        rows = over_http(server.url, ["single"])
        for name, workload in {"1 stream": Workload(1, 16, 128), "16 streams": Workload(16, 16, 64)}.items():
            held_to = dataclasses.replace(workload, fields={"guided_json": RECORDS})
            ratios = [measure(server.url, held_to) / measure(server.url, workload) for _ in range(7)]
            rows[f"with a schema / without, {name}"] = statistics.median(ratios)
    return rows | {"share of the bandwidth limit": rows["single"] * weights / 1e9 / machine.bandwidth()}


def fp8() -> dict[str, float]:
    rows: dict[str, float] = {}
    for name, folder in {"bf16": lite4(), "FP8": lite4_in_fp8()}.items():
        with Server(folder) as server:
            status = Path(f"/proc/{server.group()['ranks'][0]['pid']}/status").read_text()
            peak, now = (int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1e3 for field in ("VmHWM", "VmRSS"))
            figures = over_http(server.url, ["single"]) | {"GB": held(server) / 1e9}
            rows |= named(name, figures | {"MB more at the peak of loading": peak - now})
    return rows | {f"FP8 / bf16, {name}": rows[f"FP8, {name}"] / rows[f"bf16, {name}"] for name in ("single", "GB")}


def stall() -> dict[str, float]:
    """A prompt of 4,096 tokens arrives among 8 streams."""

    async def together(url: str) -> list[list[Timing]]:
        async def late() -> list[Timing]:
            await asyncio.sleep(3)
            return await Target(url).run(Workload(1, 4096, 1))

        return list(await asyncio.gather(Target(url).run(Workload(8, 16, 200)), late()))

    with Server(lite4()) as server:
        warm_up(server.url)
        alone = 4096 / measure(server.url, Workload(1, 4096, 1))
        streams, [prompt] = asyncio.run(together(server.url))
    assert all(timing.chunks[0] < prompt.sent and prompt.chunks[0] < timing.chunks[-1] for timing in streams)
    longest = max(later - earlier for timing in streams for earlier, later in itertools.pairwise(timing.chunks))
    rows = {"the prompt's seconds alone": alone, "among the streams": prompt.chunks[0] - prompt.sent}
    return rows | {"longest stall / the prompt's time alone": longest / alone}
