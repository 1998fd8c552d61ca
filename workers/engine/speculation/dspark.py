"""Rank 0's side of DSpark. Every step fills its windows, so it never has rows to catch up on."""

import torch

from latentserve.kernels.transfer import upload
from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.engine.speculation.drafter import Drafted, Drafter, Progress, Rows, to_host
from latentserve.workers.executor.drafting import DSparkRunner
from latentserve.workers.executor.metadata import Span


class DSparkDrafter(Drafter):
    runner: DSparkRunner

    @property
    def block(self) -> int:
        return self.runner.decoder.spec.block

    def after_step(self, chunks: list[Chunk], rows: list[int]) -> None:
        for chunk in chunks:
            self.progress[chunk.sequence] = Progress(chunk.sequence.pages, chunk.start + chunk.length)

    def catch_up(self, sequences: list[Sequence], budget: int, max_rows: int) -> list[Sequence]:
        return [sequence for sequence in sequences if self._can_draft(sequence)][: max_rows // self.block]

    def first_rows(self, sequence: Sequence) -> Rows:
        noise = [self.runner.decoder.spec.noise_token] * (self.block - 1)
        return Rows(sequence, len(sequence.tokens) - 1, [sequence.tokens[-1], *noise], [])

    def draft(self, batch: list[Rows]) -> list[Drafted]:
        """One pass gives the whole block's logits. Each draft then adds a bias to the logits of the next."""
        logits = self._run(batch, [self._span(rows, self.block) for rows in batch])
        assert logits is not None
        previous = upload(torch.tensor([rows.ids[0] for rows in batch]), logits.device)
        tokens, confidences = [], []
        for place, own in enumerate(logits.unflatten(0, (-1, self.block)).unbind(1), 1):
            biased = own + self.runner.decoder.markov_bias(previous)
            previous, confidence = self._sample(batch, biased, [rows.start + place for rows in batch])
            tokens.append(previous)
            confidences.append(confidence)
        found = to_host(torch.stack(tokens, dim=1), torch.stack(confidences, dim=1))
        return [Drafted(drafts, chances, None) for drafts, chances in zip(*found, strict=True)]

    def _can_draft(self, sequence: Sequence) -> bool:
        """A snapshot is copied in a sequence's first step, and the block's positions must be within the context."""
        progress = self.progress.get(sequence)
        has_run = progress is not None and progress.pages is sequence.pages
        return has_run and len(sequence.tokens) - 1 + self.block <= self.runner.decoder.context

    def _span(self, rows: Rows, logit_rows: int) -> Span:
        """A block stores nothing, so it needs no pages."""
        sequence = rows.sequence
        return Span(sequence.pages, rows.start, self.block, logit_rows, 0, rows.start + self.block, sequence.state)
