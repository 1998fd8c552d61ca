"""Cuts the work into enough steps for every stage to have one."""

from collections.abc import Iterator
from typing import Any

from latentserve.workers.engine.scheduler import Plan, Scheduler
from latentserve.workers.engine.sequence import Sequence

CHUNKS_PER_STAGE = 4  # Of a long prompt. While its first and last chunks pass, some stages are idle.


class PipelineScheduler(Scheduler):
    """A sequence decodes in one step at a time, since the first stage needs its token. Prefill need not wait."""

    def __init__(self, stages: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.stages = stages
        self.has_streams = False  # As of the latest plan.

    @property
    def depth(self) -> int:
        """The steps to keep in flight. One more hides the links' delay from prefill, but a stream would wait for it."""
        return self.stages if self.has_streams else self.stages + 1

    def plan(self) -> Plan:
        self.has_streams = any(sequence.generated for sequence in self.running.values())
        return super().plan()

    def _candidates(self, plan: Plan) -> Iterator[Sequence]:
        # One at least: a resumed reply may start with a decode, and a plan's copies travel only with its chunks.
        decodes = max(1, -(-len(self.running) // self.stages))
        for sequence in super()._candidates(plan):
            if sequence.planned >= len(sequence.tokens):
                continue
            if not sequence.decode_length():
                yield sequence
            elif decodes:
                decodes -= 1
                yield sequence

    def _prefill_budget(self, sequence: Sequence, budget: int, has_decodes: bool) -> int:
        chunk = max(self.max_mixed_prefill, len(sequence.tokens) // (CHUNKS_PER_STAGE * self.stages))
        return super()._prefill_budget(sequence, min(budget, chunk), self.has_streams)
