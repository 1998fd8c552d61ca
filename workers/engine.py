"""Rank 0's loop: take commands, plan a step, launch it on every rank, and report what it drew."""

from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NoReturn

import torch
from torch import Tensor

from latentserve.kernels.transfer import Download, upload
from latentserve.workers.control import Control
from latentserve.workers.layout import Layout, Span
from latentserve.workers.messages import Abort, Command, Output, Report, Submit
from latentserve.workers.runner import Runner
from latentserve.workers.sampling import Draw, sample
from latentserve.workers.scheduler import Chunk, Scheduler


@dataclass(frozen=True, slots=True)
class Step:
    chunks: list[Chunk]
    drawn: Tensor  # One token for each chunk that draws, on the device.
    download: Download


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, control: Control, overlap: bool) -> None:
        """With `overlap`, a step is launched before the last one's tokens are read, so a GPU never waits for Python."""
        self.scheduler, self.runner, self.control, self.overlap = scheduler, runner, control, overlap
        self.flying: Step | None = None

    def serve(self, inbox: SimpleQueue[list[Command]], send: Callable[[Report], None]) -> NoReturn:
        while True:
            commands = [] if self.busy else inbox.get()
            while not inbox.empty():
                commands += inbox.get()
            send(Report(self.obey(commands) + self.step(), self.scheduler.load()))

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences or self.flying)

    def obey(self, commands: list[Command]) -> list[Output]:
        outputs: list[Output] = []
        for command in commands:
            if isinstance(command, Submit):
                outputs += filter(None, [self.scheduler.submit(command)])
            else:
                for key in [command.key] if isinstance(command, Abort) else list(self.scheduler.sequences):
                    self.scheduler.abort(key)
        return outputs

    def step(self) -> list[Output]:
        step = self.launch()
        if self.overlap:
            step, self.flying = self.flying, step
        return self.scheduler.commit(step.chunks, [[token] for token in step.download.wait().tolist()]) if step else []

    @torch.inference_mode()
    def launch(self) -> Step | None:
        chunks = sorted(self.scheduler.plan(), key=lambda chunk: chunk.length)  # The runner wants long chunks last.
        if not chunks:
            return None
        layout = Layout.of([Span(chunk.sequence.pages, chunk.start, chunk.length, chunk.draws) for chunk in chunks])
        self.control.announce(layout)
        logits = self.runner.run(layout, self.input_ids(chunks))
        draws = [draw_for(chunk) for chunk in chunks if chunk.draws]
        drawn = torch.empty(0) if logits is None else sample(self.runner.kernels, logits, draws)
        return Step(chunks, drawn, Download(drawn))

    def input_ids(self, chunks: list[Chunk]) -> Tensor:
        """A token that the step in flight is still drawing is filled in on the device; -1 - row marks its place."""
        drawing = [chunk.sequence for chunk in self.flying.chunks if chunk.draws] if self.flying else []
        marks = {sequence: [-1 - row] for row, sequence in enumerate(drawing)}
        known: list[int] = []
        for chunk in chunks:
            known += marks.get(chunk.sequence) or chunk.sequence.tokens[chunk.start : chunk.start + chunk.length]
        ids = upload(torch.tensor(known), self.runner.kernels.device)
        return torch.where(ids < 0, self.flying.drawn[(-1 - ids).clamp_(min=0)], ids) if self.flying and marks else ids


def draw_for(chunk: Chunk) -> Draw:
    sequence = chunk.sequence
    return Draw(sequence.sampling, sequence.key.choice, chunk.start + chunk.length - sequence.prompt_length)
