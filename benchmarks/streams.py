"""Streams that run in the background of a benchmark, and the gaps between their chunks."""

import http.client
import itertools
import json
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from servers import Server, wait_for


class Streams:
    def __init__(self, server: Server, count: int, tokens_in: int, vocabulary: int) -> None:
        self.server = server
        self.prompts = [random.choices(range(10, vocabulary), k=tokens_in) for _ in range(count)]
        self.times: list[list[float]] = [[] for _ in range(count)]
        self.stopping = threading.Event()
        self.pool = ThreadPoolExecutor(count)

    def __enter__(self) -> "Streams":
        self.readers = [self.pool.submit(self._read, *each) for each in zip(self.prompts, self.times, strict=True)]
        self.wait_for_chunks(5)
        return self

    def __exit__(self, *error: object) -> None:
        self.stopping.set()
        self.pool.shutdown()

    def wait_for_chunks(self, count: int) -> None:
        """Until every stream has had that many more."""
        before = [len(times) for times in self.times]

        def arrived() -> bool:
            for reader in self.readers:
                assert not reader.done(), reader.exception()
            return all(len(times) >= had + count for times, had in zip(self.times, before, strict=True))

        wait_for(arrived, 300)

    def longest_gap(self, since: float) -> float:
        return max(self.gaps(since))

    def pause(self, harm: Callable[[], object]) -> float:
        """The longest gap from just before `harm` until every stream has gone on."""
        self.wait_for_chunks(3)
        start = time.perf_counter()
        harm()
        self.wait_for_chunks(5)
        return self.longest_gap(since=start)

    def gaps(self, since: float) -> list[float]:
        """Those that have ended after that reading of `time.perf_counter`."""
        pairs = (pair for times in self.times for pair in itertools.pairwise(times.copy()))
        return [later - earlier for earlier, later in pairs if later > since]

    def _read(self, prompt: list[int], times: list[float]) -> None:
        """A stream that reaches the end of the context starts again."""
        body = json.dumps({"prompt": prompt, "stream": True, "ignore_eos": True, "max_tokens": 1500})
        while not self.stopping.is_set():
            connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=300)
            connection.request("POST", "/v1/completions", body)
            with connection.getresponse() as reply:
                for line in reply:
                    assert not line.startswith((b'data: {"error"', b'{"error"')), line
                    if line.startswith(b"data: {"):
                        times.append(time.perf_counter())
                    if self.stopping.is_set():
                        break
            connection.close()
