"""Pipeline stages and a prefill group between two hosts, and data-parallel attention."""

import asyncio
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hosts import ONE_RANK_ON_EACH, RAY_ADDRESS, WORKER, Worker, on_two_hosts
from models import lite4
from servers import Server, wait_for
from speed import REPEATS, named, over_http
from streams import Streams

from latentserve.cluster.bench.load import Target, Workload

WORKLOADS = ["single", "batch", "prefill"]
STREAMS, CONTEXT, TOKENS_OUT = 16, 2048, 48
LONG_PROMPT = Workload(1, 4096, 24)
CALM_SECONDS = 8


def across_hosts() -> dict[str, float]:
    lite4()
    return on_two_hosts(each_split)


def each_split(worker: Worker) -> dict[str, float]:
    found = {"one host": speeds_of("--tensor-parallel", 1)}
    worker.join()
    found["two stages"] = speeds_of("--nodes", 2, "--pipeline-parallel", 2)
    found["tensor-parallel"] = speeds_of("--nodes", 2)
    rows: dict[str, float] = {}
    for split, speeds in found.items():
        rows |= named(split, speeds)
    for split in ("two stages", "tensor-parallel"):
        rows |= named(f"{split} / one host", {name: found[split][name] / found["one host"][name] for name in WORKLOADS})
    return rows


def speeds_of(*flags: object) -> dict[str, float]:
    with Server(lite4(), "--address", RAY_ADDRESS, *flags) as server:
        nodes = {rank["node"] for rank in server.group()["ranks"]}
        assert len(nodes) == len(server.group()["ranks"]), nodes
        return over_http(server.url, WORKLOADS) | {"ms for an all-reduce of 1 MiB": server.group()["all_reduce_ms"]}


def prefill_group() -> dict[str, float]:
    lite4()
    return on_two_hosts(beside_long_prompts)


def beside_long_prompts(worker: Worker) -> dict[str, float]:
    worker.join()
    with Server(lite4(), *ONE_RANK_ON_EACH, "--prefill-groups", 1) as server:
        decode, prefill = (group["ranks"][0]["node"] for group in wait_for(lambda: server.ready(2), 300))
        assert decode != prefill
        alone = first_token(server)
        with Streams(server, 8, 32, 30000) as streams:
            start = time.perf_counter()
            time.sleep(CALM_SECONDS)
            calm, start = np.percentile(streams.gaps(since=start), 99), time.perf_counter()
            beside = statistics.median(first_token(server) for _ in range(2))
            busy = streams.gaps(since=start)
        counts = {name: server.group(1)[name] for name in ("hand_overs", "failed_hand_overs")}
    return counts | {
        "p99 gap with no prompts, seconds": calm,
        "p99 gap, with prompts / without": np.percentile(busy, 99) / calm,
        "longest gap with prompts, seconds": max(busy),
        "first token alone, seconds": alone,
        "first token, beside the streams / alone": beside / alone,
        "the prefill group is on the head": prefill != WORKER,
    }


def first_token(server: Server) -> float:
    [timing] = asyncio.run(Target(server.url).run(LONG_PROMPT))
    return timing.chunks[0] - timing.sent


def data_parallel() -> dict[str, float]:
    """Each server sizes its cache from the same free memory. The prompts are cached before anything is timed."""
    prompts = [random.choices(range(300, 30000), k=CONTEXT) for _ in range(STREAMS)]
    found = {}
    for name, flags in {"tensor-parallel": [], "data-parallel": ["--data-parallel-attention"]}.items():
        with Server(lite4(), "--tensor-parallel", 2, "--max-num-seqs", 4096, *flags) as server:
            rates = {"prefill": STREAMS * CONTEXT / seconds_for(server, prompts, 1)}
            rates["decode"] = statistics.median(decode_rate(server, prompts) for _ in range(2 * REPEATS))
            found[name] = rates | {"tokens that fit": server.group()["cache_tokens_total"]}
    ratios = {name: value / found["tensor-parallel"][name] for name, value in found["data-parallel"].items()}
    rows = named("data-parallel / tensor-parallel", ratios)
    for name, figures in found.items():
        rows |= named(name, figures)
    return rows


def decode_rate(server: Server, prompts: list[list[int]]) -> float:
    """Less the time to the first tokens, for which each stream computes its last page again."""
    seconds = seconds_for(server, prompts, 1 + TOKENS_OUT) - seconds_for(server, prompts, 1)
    return len(prompts) * TOKENS_OUT / seconds


def seconds_for(server: Server, prompts: list[list[int]], tokens: int) -> float:
    wait_for(server.idle)
    client = server.client.with_options(timeout=900)

    def complete(prompt: list[int]) -> None:
        client.completions.create(model=server.model, prompt=prompt, max_tokens=tokens, extra_body={"ignore_eos": True})

    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as threads:
        list(threads.map(complete, prompts))
    return time.perf_counter() - start
