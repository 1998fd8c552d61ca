"""Send streaming completions, and note when each chunk came."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiohttp

from latentserve.cluster.client import SILENCE, Client, ClientError

STREAMING = {"ignore_eos": True, "temperature": 1.0, "stream": True, "stream_options": {"include_usage": True}}


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Callable[[], list[int]]  # It is made when it is sent, since a trace's prompts may not fit in memory.
    tokens_out: int
    earliest: float = 0  # Seconds after the load begins.
    fields: dict[str, Any] = field(default_factory=dict)  # Extra fields for the body.


class Load(Protocol):
    @property
    def concurrency(self) -> int | None:
        """The most conversations that may be in flight."""

    def conversations(self) -> list[list[Request]]:
        """Each conversation sends one request at a time. Every call draws new tokens, which no server has cached."""


@dataclass(frozen=True, slots=True)
class Workload:
    """Requests of one size, with random prompts."""

    requests: int
    tokens_in: int
    tokens_out: int
    concurrency: int | None = None
    rate: float | None = None  # Poisson arrivals per second; without it, as fast as `concurrency` allows.
    shared_prefix: int = 0  # How many input tokens are the same in every request.
    vocabulary: int = 30000
    fields: dict[str, Any] = field(default_factory=dict)

    def conversations(self) -> list[list[Request]]:
        ids = ordinary_ids(self.vocabulary)
        prefix = random.choices(ids, k=self.shared_prefix)
        gaps = (random.expovariate(self.rate) if self.rate else 0 for _ in range(self.requests - 1))

        def prompt() -> list[int]:
            return prefix + random.choices(ids, k=self.tokens_in - len(prefix))

        return [[Request(prompt, self.tokens_out, at, self.fields)] for at in itertools.accumulate(gaps, initial=0.0)]


def ordinary_ids(vocabulary: int) -> range:
    """The token IDs that prompts are drawn from. The special ones at the start are left out."""
    return range(vocabulary // 100, vocabulary)


@dataclass(frozen=True, slots=True)
class Timing:
    """When a request was sent and its chunks came, and the server's counts of its tokens."""

    sent: float
    chunks: list[float]
    tokens: int
    cached: int | None


class Target:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        client = Client(url, api_key)
        self.url, self.headers = client.url, client.headers
        try:
            self.model = model or client.json("/models")["data"][0]["id"]
        except (LookupError, TypeError):
            raise ClientError(f"{self.url}/models lists no model; give --model.") from None

    async def run(self, load: Load, done: Callable[[], None] = lambda: None) -> list[Timing]:
        """Sends the load, and calls `done` after each request."""
        conversations = load.conversations()
        slots = asyncio.Semaphore(load.concurrency or len(conversations))
        began = time.perf_counter()

        async def converse(session: aiohttp.ClientSession, requests: list[Request]) -> list[Timing]:
            timings = []
            async with slots:
                for request in requests:
                    await asyncio.sleep(began + request.earliest - time.perf_counter())
                    timings.append(await self._stream(session, request))
                    done()
            return timings

        # llama.cpp closes a connection after a stream, and does not say that it will.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENCE)
        try:
            async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=self.headers) as session:
                timings = await asyncio.gather(*(converse(session, requests) for requests in conversations))
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ClientError(f"{self.url} failed: {error!s}") from error
        return list(itertools.chain.from_iterable(timings))

    async def _stream(self, session: aiohttp.ClientSession, request: Request) -> Timing:
        body = {"model": self.model, "prompt": request.prompt(), "max_tokens": request.tokens_out}
        sent, chunks, last = time.perf_counter(), [], b"{}"
        async with session.post(f"{self.url}/completions", json=body | STREAMING | request.fields) as reply:
            if reply.status != 200:
                hint = " See --vocabulary." * ("vocab" in (text := await reply.text()))
                raise ClientError(f"{self.url} answered {reply.status}: {text[:300]}{hint}")
            async for line in reply.content:
                if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                    chunks.append(time.perf_counter())
                    last = line[5:]
        ending = json.loads(last)
        if not (usage := ending.get("usage")):
            raise ClientError(f"{self.url} ended a stream without its usage: {last[:300]!r}")
        tokens = usage["completion_tokens"]  # Any further chunks hold only a finish reason or the usage.
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return Timing(sent, (chunks if ending.get("choices") else chunks[:-1])[:tokens] or chunks, tokens, cached)
