"""What the engine keeps for a sequence beside the scheduler's state, and adds to its outputs."""

import time
from dataclasses import dataclass, field

from latentserve.workers.engine.sequence import Chunk
from latentserve.workers.protocol.messages import Logprob, Opening, Output
from latentserve.workers.sampling.processors import LogitProcessor


@dataclass(slots=True)
class RequestState:
    processor: LogitProcessor | None
    started: float | None = None  # When its first step was launched.
    scores: list[Logprob] = field(default_factory=list)  # The logprobs that have not been reported yet.

    def add_scores(self, chunk: Chunk, scores: list[Logprob]) -> None:
        in_prompt = chunk.start < chunk.sequence.prompt_length
        kept = chunk.start if in_prompt else 0  # A preempted prompt starts over.
        self.scores[kept:] = scores

    def with_opening(self, output: Output, cached: int, weights: str) -> Output:
        prefill = time.monotonic() - self.started if self.started else 0.0
        return output._replace(opening=Opening(prefill, cached, self.scores[:-1], weights))

    def with_scores(self, output: Output) -> Output:
        output = output._replace(scores=self.scores[-len(output.tokens) :])
        self.scores = []
        return output
