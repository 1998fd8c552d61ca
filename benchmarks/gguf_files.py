"""The same GGUF files in latentserve and in its peers, over HTTP. docs/performance.md describes the variables."""

import asyncio
import dataclasses
import itertools
import os
import re
import shlex
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import machine
from servers import Server
from speed import REPEATS, WORKLOADS, measure, named, peer_server, rate, warm_up

from latentserve.cluster.bench.load import Target, Workload
from latentserve.cluster.bench.replay import Replay
from latentserve.cluster.bench.report import Result
from latentserve.cluster.bench.traces import read_trace
from latentserve.cluster.client import ClientError
from latentserve.workers.checkpoint.gguf.contents import read_header

OURS = "latentserve"
AGENTS = 4
Figures = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Trial:
    name: str
    run: Callable[[str], Figures]  # It takes a server's URL.
    slots: int = 1  # Requests at once.
    cache_tokens: int = 4096
    rounds: int = REPEATS


def decode(name: str, workload: Workload, cache_tokens: int, rounds: int = REPEATS) -> Trial:
    """The first request also times the prefill of a long prompt. The others find that prompt in the cache."""

    def run(url: str) -> Figures:
        repeated = Workload(REPEATS, workload.tokens_in, workload.tokens_out, 1, shared_prefix=workload.tokens_in)
        timings = asyncio.run(Target(url).run(repeated))
        assert all(timing.tokens == workload.tokens_out for timing in timings)
        speed = statistics.median(rate(workload, each.sent, each.chunks[0], each.chunks[-1]) for each in timings)
        first = workload.tokens_in / (timings[0].chunks[0] - timings[0].sent)
        return {name: speed} | ({f"prefill of {workload.tokens_in:,}": first} if workload.tokens_in > 1024 else {})

    return Trial(name, run, 1, cache_tokens, rounds)


def replay(url: str) -> Figures:
    load = Replay(read_trace(Path(os.environ["TRACE"]), limit=AGENTS), AGENTS, shrink=16)
    result = Result.of(url, load, asyncio.run(Target(url).run(load)))
    details = {"seconds": result.seconds, "reused": result.reused or 0, "reusable": load.reusable}
    details |= {"first token, median ms": result.ttft_median_ms, "first token, p95 ms": result.ttft_p95_ms}
    return {"replay": result.tokens_per_second} | named("replay", details)


def prefill(url: str) -> Figures:
    """A server's first long prompt also touches its working memory for the first time."""
    return {name: measure(url, WORKLOADS["prefill"]) for name in ("first prefill", "prefill")}


TRIALS = [
    decode("single", WORKLOADS["single"], 4096),
    Trial("prefill", prefill),
    decode("long", WORKLOADS["long"], 8192),
    decode("deep", Workload(1, 16384, 32), 32768, rounds=1),
    Trial("batch", lambda url: {"batch": measure(url, WORKLOADS["batch"])}, WORKLOADS["batch"].requests),
    Trial("replay", replay, AGENTS, 32768, rounds=1),
]


def against_peers() -> Figures:
    lines = os.environ.get("GGUF_PEERS", "").strip().splitlines()
    peers = dict(line.strip().split("=", 1) for line in lines)
    rows: Figures = {}
    for file in map(Path, shlex.split(os.environ.get("GGUF", ""))):
        rows |= named(file.stem, compare(file.absolute(), peers))
    return rows


def compare(file: Path, peers: dict[str, str]) -> Figures:
    found = alternate(file, peers)
    token_bytes = bytes_for_a_token(file)
    bandwidth = statistics.median(figures.pop("GB/s") for figures in found.values())
    rows = {"MB that a token reads": token_bytes / 1e6, "GB/s": bandwidth}
    for server, figures in found.items():
        rows |= named(server, figures)
        if "single" in figures:
            rows[f"{server}, share of the bandwidth limit"] = figures["single"] * token_bytes / 1e9 / bandwidth
    for peer in peers:
        speeds = [name for name in found[peer] if name in found[OURS] and not name.startswith("replay,")]
        rows |= named(f"ratio to {peer}", {name: found[OURS][name] / found[peer][name] for name in speeds})
    return rows


def alternate(file: Path, peers: dict[str, str]) -> dict[str, Figures]:
    """Returns each server's medians. The host drifts, so the servers take turns, and each is alone during its turn."""
    samples: dict[str, dict[str, list[float]]] = {server: defaultdict(list) for server in [OURS, *peers]}
    cache_tokens = max(trial.cache_tokens for trial in TRIALS if not is_skipped(trial, file.stem))
    for round_number, server in itertools.product(range(REPEATS), samples):
        trials = [each for each in TRIALS if round_number < each.rounds and not is_skipped(each, file.stem, server)]
        if server == OURS:
            turn = in_latentserve(file, cache_tokens, trials)
        else:
            command = peers[server].replace("{model}", shlex.quote(str(file)))
            turn = in_peer(command.replace("{context}", str(cache_tokens)), trials)
        for figures in itertools.chain([{"GB/s": machine.bandwidth()}], filter(None, turn)):
            print(file.stem, server, {name: round(value, 3) for name, value in figures.items()}, file=sys.stderr)
            for name, value in figures.items():
                samples[server][name].append(value)
    return {server: {name: statistics.median(own[name]) for name in own} for server, own in samples.items()}


def is_skipped(trial: Trial, *names: str) -> bool:
    """Whether GGUF_SKIP leaves the trial out for one of the names, each of which is a file's or a server's."""
    rules = (rule.rpartition(":") for rule in os.environ.get("GGUF_SKIP", "").split())
    is_listed = any(name in ("", *names) and trial.name in trials.split(",") for name, _, trials in rules)
    return is_listed or (trial.name == "replay" and not os.environ.get("TRACE"))


def in_latentserve(file: Path, cache_tokens: int, trials: list[Trial]) -> Iterator[Figures]:
    if trials:
        with Server(file, "--cache-tokens", cache_tokens) as server:
            yield memory_of(server.group()["ranks"][0]["pid"], file)
            yield from run_trials(server.url, trials)


def in_peer(command: str, trials: list[Trial]) -> Iterator[Figures]:
    """The peer is started again whenever its command changes with the number of slots."""
    for start, own in itertools.groupby(trials, lambda trial: command.replace("{slots}", str(trial.slots))):
        with peer_server(start) as url:
            yield from run_trials(url, list(own))


def run_trials(url: str, trials: list[Trial]) -> Iterator[Figures]:
    """A trial that the server fails has no figure, and does not cost the run its others."""
    warm_up(url)
    for trial in trials:
        try:
            yield trial.run(url)
        except ClientError as error:
            print(f"{trial.name} failed: {error}", file=sys.stderr)


def bytes_for_a_token(file: Path) -> float:
    """The weights that a decode reads: the chosen experts, and all else but an embedding that is only looked up."""
    header = read_header(file)
    sizes: Figures = {name: entry.end - entry.start for name, entry in header.tensors.items()}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    for name in [name for name in sizes if "_exps." in name]:
        chosen = header.metadata.integer(f"{header.metadata.text('general.architecture')}.expert_used_count")
        sizes[name] *= chosen / header.tensors[name].shape[0]
    return sum(sizes.values())


def memory_of(pid: int, file: Path) -> Figures:
    """Of a rank that has just loaded, and so has touched none of its cache."""
    status = Path(f"/proc/{pid}/status").read_text()
    fields = {"held": "VmRSS", "held, but for libraries' shared code": "RssAnon", "at the peak of loading": "VmHWM"}
    sizes = {name: int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 for name, field in fields.items()}
    return named("memory / file", {name: size / file.stat().st_size for name, size in sizes.items()})
