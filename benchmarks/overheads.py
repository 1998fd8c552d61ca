"""What the parts around the model cost."""

import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import tiny
from models import lite4
from servers import Server
from speed import named, wait_until_idle

from latentserve.cluster.bench.load import Target, Workload
from latentserve.cluster.text.detokenizer import Detokenizer
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.checkpoint.locate import locate
from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.kv_cache.pages import PagePool
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options


def milliseconds(action: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def scheduler() -> dict[str, float]:
    """Planning and committing a step of 256 decodes."""

    def stepper(waiting: int) -> Callable[[], object]:
        planner = Scheduler([PagePool(1 << 16)], 8192, 256, 8192)
        for number in range(256 + waiting):
            planner.submit(Submit(Key(str(number), 0, 0), random.choices(range(999), k=500), Sampling(0, 4000)))
        return lambda: planner.commit(planner.plan().chunks, [[7]] * 256)

    steps = {f"ms with {waiting} waiting": stepper(waiting) for waiting in (200, 2000)}
    rounds = [{name: milliseconds(step, 100) for name, step in steps.items()} for _ in range(30)]  # The host drifts.
    return {name: statistics.median(each[name] for each in rounds) for name in steps}


def detokenizer() -> dict[str, float]:
    tokenizer = Tokenizer(locate(Options()))
    tokens = tokenizer.encode("Ein Flamingo 🦩 steht im 湖. " * 1000)

    def each(count: int) -> float:
        return 1e3 / count * milliseconds(lambda: list(map(Detokenizer(tokenizer, [], set()).push, tokens[:count])), 21)

    return {f"microseconds a token, at {count}": each(count) for count in (800, 8000)}


def context() -> dict[str, float]:
    rows: dict[str, float] = {}
    with Server(lite4()) as server:
        rank = psutil.Process(server.group()["ranks"][0]["pid"])
        wait_until_idle()
        asyncio.run(Target(server.url).run(Workload(1, 1024, 2)))  # So that a whole step's buffers exist.
        for length in (800, 8000):
            before = rank.memory_info().rss
            [timing] = asyncio.run(Target(server.url).run(Workload(1, length, 32)))
            figures = {"prefill, ms a token": 1e3 * (timing.chunks[0] - timing.sent) / length}
            figures["decode, ms a token"] = 1e3 * (timing.chunks[-1] - timing.chunks[0]) / 31
            rows |= named(f"{length} tokens", figures | {"MB more": (rank.memory_info().rss - before) / 1e6})
    return rows


def path() -> dict[str, float]:
    """A model of one tiny layer stands in for an engine that costs nothing, so its time counts against the path."""
    with tempfile.TemporaryDirectory() as folder, Server(tiny.write("v3", Path(folder), num_hidden_layers=1)) as server:
        wait_until_idle()
        target, greedy = Target(server.url), {"vocabulary": 300, "fields": {"temperature": 0}}
        firsts = asyncio.run(target.run(Workload(100, 4, 1, concurrency=1, **greedy)))
        start = time.perf_counter()
        timings = asyncio.run(target.run(Workload(64, 4, 1000, **greedy)))
        seconds = time.perf_counter() - start
    return {
        "tokens/s to 64 streams": sum(timing.tokens for timing in timings) / seconds,
        "chunks/s": sum(len(timing.chunks) for timing in timings) / seconds,
        "ms to a first token": 1e3 * statistics.median(timing.chunks[0] - timing.sent for timing in firsts),
    }


def store() -> dict[str, float]:
    """Over HTTP, on SQLite. The page is from the thread's middle."""

    def costs(count: int) -> dict[str, float]:
        message = {"role": "user", "content": "A message of some length. " * 8}
        thread = server.request("/v1/threads", {"messages": [message] * (count // 2)})[1]["id"]
        middle = server.request(route := f"/v1/threads/{thread}/messages", message)[1]["id"]
        for _ in range(count // 2):
            server.request(route, message)
        paging = milliseconds(lambda: server.request(f"{route}?after={middle}"), 101)
        return {"ms to page": paging, "ms to append": milliseconds(lambda: server.request(route, message), 101)}

    with tempfile.TemporaryDirectory() as folder, Server(tiny.write("v3", Path(folder))) as server:
        return named("1,000 messages", costs(1000)) | named("10,000 messages", costs(10_000))
