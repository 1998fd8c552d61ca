"""Tokens per second on four workloads, over HTTP, beside transformers."""

import asyncio
import statistics
import time
from pathlib import Path

import psutil
import torch
import transformers
from models import lite4
from servers import Server

from latentserve.cluster.bench.load import Target, Workload

REPEATS = 3
WORKLOADS = {
    "single": Workload(1, 16, 64),
    "batch": Workload(16, 32, 32),
    "prefill": Workload(1, 1024, 1),
    "long": Workload(1, 4096, 32),
}


def rate(workload: Workload, start: float, first: float, last: float) -> float:
    if workload.tokens_out == 1:
        return workload.tokens_in / (first - start)
    if workload.requests > 1:
        return workload.requests * workload.tokens_out / (last - start)
    return (workload.tokens_out - 1) / (last - first)


def over_http(url: str, names: list[str]) -> dict[str, float]:
    def once(workload: Workload) -> float:
        traces = asyncio.run(Target(url).run(workload))
        assert all(trace.tokens == workload.tokens_out for trace in traces)
        return rate(workload, traces[0].sent, traces[0].chunks[0], max(trace.chunks[-1] for trace in traces))

    once(Workload(1, 16, 4))
    return {name: statistics.median(once(WORKLOADS[name]) for _ in range(REPEATS)) for name in names}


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


def memory_ratio(server: Server, folder: Path) -> float:
    """The ranks' memory over the checkpoint's size. It includes as much of the cache as has been used."""
    held = sum(psutil.Process(rank["pid"]).memory_full_info().pss for rank in server.group()["ranks"])
    return held / sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def served() -> dict[str, dict[str, float]]:
    rows = {}
    for ranks in (1, 2):
        with Server(lite4(), "--tensor-parallel", ranks) as server:
            speeds = over_http(server.url, list(WORKLOADS))
            rows[f"lite4, {ranks} rank(s)"] = speeds | {"memory / checkpoint": memory_ratio(server, lite4())}
    start = time.perf_counter()
    with Server("--tensor-parallel", 2) as server:
        server.complete("Hello", max_tokens=1)
        rows["demo, 2 ranks"] = {"seconds to the first token": time.perf_counter() - start}
    return rows


def baseline() -> dict[str, dict[str, float]]:
    names = ["single", "batch", "prefill"]
    return {f"transformers, {kind}": in_transformers(lite4(), kind, names) for kind in (torch.bfloat16, torch.float32)}
