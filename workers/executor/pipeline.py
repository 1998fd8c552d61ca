"""Rank 0's loop in a pipeline: keep the earlier stages fed, and do the last stage's part of whatever comes back."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.workers.kv_cache.spill import Spill
from latentserve.workers.engine.transfers import Exported, Transfers
from latentserve.workers.distributed.broadcast import GroupError
from latentserve.workers.engine.engine import Engine
from latentserve.workers.engine.sequence import Chunk
from latentserve.workers.engine.step import input_ids
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.executor.ring import Message
from latentserve.workers.pipeline.scheduler import PipelineScheduler
from latentserve.workers.executor.stage import Stage
from latentserve.workers.protocol.messages import Output
from latentserve.workers.sampling.grammars import Grammars
from latentserve.workers.engine.speculation.speculator import Speculator

NOTHING = torch.empty(0, dtype=torch.int64)


class SentStep(NamedTuple):
    chunks: list[Chunk]
    launched: float


class SentPages(Future[Tensor]):
    def wait(self) -> Tensor:
        return self.result()


class PipelineTransfers(Transfers):
    """A transfer takes its turn among the steps, so each stage sees its pages as rank 0 meant."""

    def __init__(self, engine: "PipelineEngine", spill: Spill | None, wake: Callable[[], None]) -> None:
        super().__init__(engine.scheduler.pools, engine.runner.cache, engine.broadcast, spill, wake)
        self.engine = engine
        self.latest: SentPages | None = None

    def _apply(self, layout: BatchMetadata, given: Tensor | None) -> Exported:
        self.latest = pages = SentPages()
        self.engine.send(pages, layout, NOTHING if given is None else given)
        return pages

    def _await_import(self) -> None:
        """Or pieces would be sent as fast as the disk is read, and steps would wait behind them all."""
        if self.latest:
            self.latest.wait()


class PipelineEngine(Engine):
    scheduler: PipelineScheduler

    def __init__(
        self, scheduler: PipelineScheduler, stage: Stage, grammars: Grammars | None, spill: Spill | None, weights: str,
        speculator: Speculator | None,
    ) -> None:  # fmt: skip
        super().__init__(scheduler, stage.runner, stage.broadcast, grammars, spill, weights, False, speculator)
        self.stage = stage
        self.sent: deque[SentStep | SentPages] = deque()  # They come back in this order.

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences or self.sent)

    @torch.inference_mode()
    def step(self) -> list[Output]:
        outputs = self._fill()
        if not self.sent:
            return outputs
        message = self.stage.ring.receive(self.broadcast.deadline)
        oldest = self.sent[0]
        if isinstance(oldest, SentPages):
            oldest.set_result(self.stage.transfer(message))
        else:
            outputs += self._finish(oldest, message)
        self.sent.popleft()
        return outputs

    def send(self, item: SentStep | SentPages, layout: BatchMetadata, payload: Tensor) -> None:
        self.sent.append(item)
        self.stage.ring.send(layout, payload)

    def close(self, reason: str) -> None:
        """Tell the other stages, and let go of the threads that wait for pages."""
        self.stage.ring.close(reason)
        while self.sent:
            if isinstance(item := self.sent.popleft(), SentPages):
                item.set_exception(GroupError(reason))

    def _fill(self) -> list[Output]:
        """Returns the outputs of requests that were refused."""
        refused = []
        while self.scheduler.steps_in_flight < self.scheduler.depth:
            plan = self.scheduler.plan()
            refused += plan.refused
            if not plan.chunks:
                break
            plan.chunks.sort(key=attrgetter("length"))  # The runner wants long chunks last.
            if self.speculator:
                self.speculator.add_drafts(plan.chunks)
            step = SentStep(plan.chunks, time.perf_counter())
            self.send(step, self.lay_out(plan), input_ids(plan.chunks, None, NOTHING))
        return refused

    def _finish(self, step: SentStep, message: Message) -> list[Output]:
        if self.speculator:
            self.speculator.before_step(step.chunks, step.launched)
        self.draw(step.chunks, self.stage.compute(message))
        outputs = self.collect()
        if self.speculator:
            self.speculator.time_step(step.chunks)
        return outputs

    def _open_transfers(self, spill: Spill | None, wake: Callable[[], None]) -> Transfers:
        return PipelineTransfers(self, spill, wake)

    @property
    def _is_computing(self) -> bool:
        return bool(self.scheduler.running or self.sent)
