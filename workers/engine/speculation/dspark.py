"""Rank 0's side of DSpark. Every step fills its windows, so it never has rows to catch up on."""

import torch
from torch import Tensor

from latentserve.kernels.transfer import upload
from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.engine.speculation.drafter import Drafted, Drafter, Progress, Rows
from latentserve.workers.executor.drafting import DSparkRunner
from latentserve.workers.executor.metadata import Span


class DSparkDrafter(Drafter):
    runner: DSparkRunner

    @property
    def block(self) -> int:
        return self.runner.decoder.spec.block

    def after_step(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.progress[chunk.sequence] = Progress(chunk.sequence.pages, chunk.start + chunk.length)

    def catch_up(self, sequences: list[Sequence], budget: int, max_rows: int) -> list[Sequence]:
        return [sequence for sequence in sequences if self._can_draft(sequence)][: max_rows // self.block]

    def first_rows(self, sequence: Sequence) -> Rows:
        noise = [self.runner.decoder.spec.noise_token] * (self.block - 1)
        return Rows(sequence, len(sequence.tokens) - 1, [sequence.tokens[-1], *noise], [])

    def draft(self, batch: list[Rows], overlap: bool) -> list[Drafted]:
        """One pass gives the whole block's logits. Each draft then adds a bias to the logits of the next."""
        logits = self._logits(batch)
        tokens = [upload(torch.tensor([rows.ids[0] for rows in batch]), logits.device)]
        biased = []
        for count, own in enumerate(logits.unflatten(0, (-1, self.block)).unbind(1), 1):
            biased.append(own + self.runner.decoder.markov_bias(tokens[-1]))
            tokens.append(self._sample(biased[-1], [self._draw(rows, count) for rows in batch]))
        return [Drafted(*result, None) for result in self._results(tokens[1:], biased, overlap)]

    def look_ahead(self, following: dict[Sequence, list[int]], sampled: Tensor, max_rows: int) -> None:
        """Do nothing, since each count of accepted drafts would need a whole block of its own."""

    def _can_draft(self, sequence: Sequence) -> bool:
        """A snapshot is copied in a sequence's first step, and the block's positions must be within the context."""
        progress = self.progress.get(sequence)
        has_run = progress is not None and progress.pages is sequence.pages
        return has_run and len(sequence.tokens) - 1 + self.block <= self.runner.decoder.context

    def _span(self, rows: Rows, logit_rows: int) -> Span:
        """A block stores nothing, so it needs no pages."""
        sequence = rows.sequence
        return Span(sequence.pages, rows.start, self.block, logit_rows, 0, rows.start + self.block, sequence.state)
