"""A trace as a load. Each block becomes a run of random tokens, so prompts share what the real ones shared."""

import functools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from latentserve.cluster.bench.load import Request, ordinary_ids
from latentserve.cluster.bench.traces import TracedRequest
from latentserve.cluster.client import ClientError

ROOT = -1


@dataclass(frozen=True, slots=True)
class Prompt:
    starts: np.ndarray  # Where each of its blocks begins among the replay's tokens.
    width: int
    length: int

    def tokens(self, drawn: np.ndarray) -> list[int]:
        return drawn[self.starts[:, None] + np.arange(self.width)].ravel()[: self.length].tolist()


class PrefixTree:
    """The blocks of the prompts so far. A block is known by where its tokens begin, and is the child of the last."""

    def __init__(self) -> None:
        self.children: dict[tuple[int, Hashable], int] = {}
        self.filled: Counter[int] = Counter()  # The most tokens of each block that a prompt has had.
        self.size = 0
        self.prompt_tokens = 0
        self.reusable_tokens = 0

    def add(self, blocks: list[Hashable], width: int, length: int) -> Prompt:
        starts = [ROOT]
        for index, offset in enumerate(range(0, length, width)):
            block = blocks[index] if index < len(blocks) else object()  # No other prompt shares an unhashed end.
            start = self.children.setdefault((starts[-1], (block, width)), self.size)
            self.size = max(self.size, start + width)
            count = min(width, length - offset)
            self.reusable_tokens += min(count, self.filled[start])
            self.filled[start] = max(count, self.filled[start])
            starts.append(start)
        self.prompt_tokens += length
        return Prompt(np.array(starts[1:]), width, length)


class Replay:
    def __init__(
        self,
        trace: list[list[TracedRequest]],
        concurrency: int | None,
        shrink: int = 1,
        speed: float | None = None,
        vocabulary: int = 30000,
    ) -> None:
        """`shrink` divides every length. With a `speed`, requests keep the trace's times, divided by it."""
        self.concurrency = concurrency
        self.shrink = shrink
        self.speed = speed
        self.vocabulary = vocabulary
        self.requests = sum(map(len, trace))
        times = [request.seconds for requests in trace for request in requests if request.seconds is not None]
        if speed and len(times) < self.requests:
            raise ClientError("--speed needs a time for every request, and the trace lacks some.")
        self.first_time = min(times, default=0)
        self.tree = PrefixTree()
        self.planned = [list(map(self._plan, requests)) for requests in trace]

    @property
    def reusable(self) -> float:
        """The share of the prompts' tokens that a cache without bounds would hold."""
        return self.tree.reusable_tokens / self.tree.prompt_tokens

    def conversations(self) -> list[list[Request]]:
        ids = ordinary_ids(self.vocabulary)
        drawn = np.random.default_rng().integers(ids.start, ids.stop, self.tree.size, np.int32)
        return [
            [Request(functools.partial(prompt.tokens, drawn), tokens_out, at) for prompt, tokens_out, at in requests]
            for requests in self.planned
        ]

    def _plan(self, request: TracedRequest) -> tuple[Prompt, int, float]:
        """Returns the request's prompt, the length of its reply, and the earliest time to send it."""
        width, remainder = divmod(request.block_size, self.shrink)
        if remainder:
            raise ClientError(f"--shrink must divide the trace's block size, which is {request.block_size}.")
        prompt = self.tree.add(request.blocks, width, max(1, request.tokens_in // self.shrink))
        earliest = ((request.seconds or 0) - self.first_time) / self.speed if self.speed else 0
        return prompt, max(1, request.tokens_out // self.shrink), earliest
