"""Verifies drafts. The model samples each position as usual, and drafts are accepted while they equal its samples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import Download, upload
from latentserve.workers.engine.sequence import Chunk
from latentserve.workers.sampling.processors import LogitProcessor, process_logits
from latentserve.workers.sampling.sampler import Draw, sample


@dataclass(slots=True)
class Trial:
    chunk: Chunk
    first_row: int
    processor: LogitProcessor | None
    accepted: int = 0

    @property
    def next_drafts(self) -> range:
        """The drafts to verify next. They go one at a time if penalties or a grammar must see each before the next."""
        return range(self.accepted, self.accepted + 1 if self.processor else len(self.chunk.drafts))

    def compare(self, drawn: list[int]) -> bool:
        """Compare the sampled tokens with `next_drafts`. Return True if all are accepted and more drafts follow."""
        for token in drawn:
            if token != self.chunk.drafts[self.accepted]:
                return False
            self.accepted += 1
            if self.processor:
                self.processor.advance([token])
        return self.accepted < len(self.chunk.drafts)


def verify(kernels: Kernels, chunks: list[Chunk], logits: Tensor, processors: dict[int, LogitProcessor]) -> Tensor:
    """Cut each chunk back to its accepted drafts, and return the logits of the rows that are left.

    `processors` are keyed by their chunk's index. They are advanced past the accepted drafts.
    """
    trials = []
    first_row = 0
    for number, chunk in enumerate(chunks):
        trials.append(Trial(chunk, first_row, processors.get(number)))
        first_row += chunk.logit_rows
    undecided = [trial for trial in trials if trial.chunk.drafts]
    while undecided:
        drawn = iter(draw_next(kernels, undecided, logits))
        undecided = [trial for trial in undecided if trial.compare([next(drawn) for _ in trial.next_drafts])]
    kept: list[int] = []
    for trial in trials:
        trial.chunk.set_drafts(trial.chunk.drafts[: trial.accepted])
        kept += range(trial.first_row, trial.first_row + trial.chunk.logit_rows)
    return logits[upload(torch.tensor(kept), logits.device)]


def draw_next(kernels: Kernels, trials: list[Trial], logits: Tensor) -> list[int]:
    rows: list[int] = []
    draws = []
    processors = {}
    for trial in trials:
        sequence = trial.chunk.sequence
        if trial.processor:
            processors[len(rows)] = trial.processor
        for draft in trial.next_drafts:
            rows.append(trial.first_row + draft)
            draws.append(Draw(sequence.sampling, sequence.key.choice, trial.chunk.start + draft + 1))
    copied = logits[upload(torch.tensor(rows), logits.device)]
    process_logits(copied, processors)
    return Download(sample(kernels, copied, draws)).wait().tolist()
