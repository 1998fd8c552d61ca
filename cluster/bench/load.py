"""Send streaming completions, and note when each chunk came."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from latentserve.cluster.client import SILENCE, Client, ClientError


@dataclass(frozen=True, slots=True)
class Workload:
    requests: int
    tokens_in: int
    tokens_out: int
    concurrency: int | None = None  # The most requests that may be in flight.
    rate: float | None = None  # Poisson arrivals per second; without it, as fast as `concurrency` allows.
    shared_prefix: int = 0  # How many input tokens are the same in every request.
    vocabulary: int = 30000  # Token IDs are drawn from below this, skipping the special ones at the start.
    fields: dict[str, Any] = field(default_factory=dict)  # Extra fields for the request's body.


@dataclass(frozen=True, slots=True)
class Trace:
    sent: float
    chunks: list[float]
    tokens: int


class Target:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        client = Client(url, api_key)
        self.url, self.headers = client.url, client.headers
        try:
            self.model = model or client.json("/models")["data"][0]["id"]
        except (LookupError, TypeError):
            raise ClientError(f"{self.url}/models lists no model; give --model.") from None

    async def run(self, workload: Workload, done: Callable[[], None] = lambda: None) -> list[Trace]:
        """Runs the workload. Prompts are fresh random IDs, so a prefix cache helps only with `shared_prefix`."""
        slots = asyncio.Semaphore(workload.concurrency or workload.requests)
        ids = range(workload.vocabulary // 100, workload.vocabulary)
        prefix = random.choices(ids, k=workload.shared_prefix)
        gaps = (random.expovariate(workload.rate) if workload.rate else 0 for _ in range(workload.requests - 1))

        async def one(session: aiohttp.ClientSession, delay: float) -> Trace:
            prompt = prefix + random.choices(ids, k=workload.tokens_in - len(prefix))
            await asyncio.sleep(delay)
            async with slots:
                trace = await self._stream(session, {"model": self.model, "prompt": prompt}, workload)
            done()
            return trace

        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENCE)
        try:
            async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=self.headers) as session:
                return await asyncio.gather(*(one(session, at) for at in itertools.accumulate(gaps, initial=0)))
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ClientError(f"{self.url} failed: {error!s}") from error

    async def _stream(self, session: aiohttp.ClientSession, body: dict[str, Any], workload: Workload) -> Trace:
        body |= {"max_tokens": workload.tokens_out, "ignore_eos": True, "temperature": 1.0, "stream": True}
        body |= {"stream_options": {"include_usage": True}} | workload.fields
        sent, chunks, last = time.perf_counter(), [], b"{}"
        async with session.post(f"{self.url}/completions", json=body) as reply:
            if reply.status != 200:
                hint = " See --vocabulary." * ("vocab" in (text := await reply.text()))
                raise ClientError(f"{self.url} answered {reply.status}: {text[:300]}{hint}")
            async for line in reply.content:
                if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                    chunks.append(time.perf_counter())
                    last = line[5:]
        ending = json.loads(last)
        if not ending.get("usage"):
            raise ClientError(f"{self.url} ended a stream without its usage: {last[:300]!r}")
        tokens = ending["usage"]["completion_tokens"]  # Any further chunks hold only a finish reason or the usage.
        return Trace(sent, (chunks if ending.get("choices") else chunks[:-1])[:tokens] or chunks, tokens)
