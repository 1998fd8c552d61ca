"""What a request costs in front of the engine, and what one key's flood does to everybody else."""

import asyncio
import collections
import contextlib
import json
import multiprocessing
import os
import resource
import secrets
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import tiny
import uvloop
from servers import COMMAND, Server, wait_for
from speed import named

STREAMS = 2000
TOKENS = 16  # In each stream of a flood.
COST_REQUESTS = 1000
COST_CONCURRENCY = 64
SETTLE_SECONDS = 60
KEYS = [
    {"name": "flood", "key": "flood"},
    {"name": "limited", "key": "limited", "max-requests": 4},
    {"name": "other", "key": "other"},
]


def floods() -> dict[str, float]:
    """On a model of one tiny layer. With BENCH_COMMAND, the server is another installation's `latentserve`."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with flooded_server() as server:
        processes = {"ingress": server.named(":Ingress")[0], "proxy": server.named("ProxyActor")[0]}
        uvloop.run(chat(server.port, "other", tokens=1))
        before = {name: process.memory_info().rss for name, process in processes.items()}
        rows = named("a key", flood(server.port, ["flood"] * STREAMS))
        wait_for(server.idle)
        time.sleep(SETTLE_SECONDS)
        for name, process in processes.items():
            rows[f"MB more a minute later, {name}"] = (process.memory_info().rss - before[name]) / 1e6
        rows |= named("a limited key", flood(server.port, ["limited"] * STREAMS))
        rows |= named("wrong keys", flood(server.port, [secrets.token_hex() for _ in range(STREAMS)]))
        rows |= named("a stream", cost(server, processes, stream=True))
        rows |= named("a plain request", cost(server, processes, stream=False))
        return rows | {"Serve's failed health checks": server.log.lower().count("health check")}


@contextlib.contextmanager
def flooded_server(*flags: object) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        keys = Path(folder, "keys.yaml")
        keys.write_text(json.dumps(KEYS))
        model = tiny.write("v3", Path(folder, "model"), num_hidden_layers=1)
        command = os.environ.get("BENCH_COMMAND", COMMAND)
        with Server(model, "--api-key-file", keys, *flags, command=command, key="plain") as server:
            yield server


def flood(port: int, keys: list[str]) -> dict[str, float]:
    """A stream for each of `keys`. While they open and run, another key and a probe each ask again and again."""

    async def repeat(ask: Callable[[], Awaitable[tuple[int, float]]]) -> list[tuple[int, float]]:
        answers = [await ask()]
        while not streams.done():
            await asyncio.sleep(0.05)
            answers.append(await ask())
        return answers

    async def bystanders() -> tuple[list[tuple[int, float]], ...]:
        return await asyncio.gather(
            repeat(lambda: chat(port, "other", tokens=1)), repeat(lambda: send(port, "GET /health", "", b""))
        )

    start = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:  # Its own work must not count as waiting.
        streams = pool.submit(open_streams, port, keys)
        others, probes = uvloop.run(bystanders())
    statuses = streams.result()
    assert all(status == 200 for status, _ in others), others
    return {
        "seconds": time.perf_counter() - start,
        "streams served": statuses[200],
        "streams refused": statuses[401] + statuses[429],
        "another key's slowest first token, s": max(seconds for _, seconds in others),
        "slowest /health, s": max(seconds for _, seconds in probes),
        "failed /health": sum(status != 200 for status, _ in probes),
    }


def open_streams(port: int, keys: list[str]) -> collections.Counter[int]:
    async def all_at_once() -> list[tuple[int, float]]:
        return await asyncio.gather(*(chat(port, key, TOKENS) for key in keys))

    return collections.Counter(status for status, _ in uvloop.run(all_at_once()))


def cost(server: Server, processes: dict[str, psutil.Process], stream: bool) -> dict[str, float]:
    """CPU time for a chat of one token, with many at once."""

    async def client(requests: Iterator[int]) -> None:
        for _ in requests:
            assert (await chat(server.port, "flood", tokens=1, stream=stream))[0] == 200

    async def clients() -> None:
        requests = iter(range(COST_REQUESTS))
        await asyncio.gather(*(client(requests) for _ in range(COST_CONCURRENCY)))

    before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
    uvloop.run(clients())
    used = {name: sum(process.cpu_times()[:2]) - before[name] for name, process in processes.items()}
    return {f"CPU ms in the {name}": 1e3 * seconds / COST_REQUESTS for name, seconds in used.items()}


async def chat(port: int, key: str, tokens: int, stream: bool = True) -> tuple[int, float]:
    messages = [{"role": "user", "content": "Hello."}]
    body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "stream": stream}
    return await send(port, "POST /v1/chat/completions", key, json.dumps(body).encode())


async def send(port: int, request: str, key: str, body: bytes) -> tuple[int, float]:
    """The status, and the seconds to the response's end. A real client would cost more than the server does."""
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        headers = f"Host: localhost\r\nx-api-key: {key}\r\nConnection: close\r\nContent-Length: {len(body)}"
        writer.write(f"{request} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
        response = await reader.read()
    status = int(response.split(maxsplit=2)[1])
    assert status != 200 or b'"error"' not in response, response
    return status, time.perf_counter() - start
