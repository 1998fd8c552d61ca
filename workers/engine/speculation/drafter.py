"""Rank 0's side of a drafter that is a model: which rows of its cache are missing, and the passes that draft.

Its cache has the same page numbers as the served model's, so it needs no allocator and shares in prefix reuse.
"""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from latentserve.kernels.transfer import Download, upload
from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.executor.drafting import DraftRunner
from latentserve.workers.executor.executor import LocalExecutor
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.kv_cache.pages import PAGE_SIZE, PagePool
from latentserve.workers.sampling.sampler import Draw, sample

TAIL = 4  # Up to this many missing rows of a sequence join its first draft pass. More get a pass of their own.


@dataclass(slots=True)
class Progress:
    pages: array  # The sequence's page list. After a preemption it has another array, and this progress is void.
    done: int  # The count of leading rows that are in the drafter's cache.
    ahead: list[int] = field(default_factory=list)  # The drafts whose rows follow those.
    states: list[int] = field(default_factory=list)  # For an MTP layer: indices of the next rows' hidden states.
    absent: list[int] = field(default_factory=list)  # For an MTP layer: indices in `pages` that it never computed.


class Rows(NamedTuple):
    """Some rows of one sequence, for a pass."""

    sequence: Sequence
    start: int
    ids: list[int]
    states: list[int]


class Drafted(NamedTuple):
    tokens: list[int]
    confidences: list[float]  # The probability that the drafter gives each token.
    following: Rows | None  # The rows that draft the next token, if the drafter can go on.


class Drafter:
    """Drafts with a smaller model. Its rows depend only on tokens, so they are computed only once drafts are wanted."""

    shift = 0  # Row p reads the token at p + shift.

    def __init__(self, runner: DraftRunner, stage: LocalExecutor, pools: list[PagePool]) -> None:
        self.runner = runner
        self.stage = stage
        self.pools = pools
        self.vocabulary = stage.runner.decoder.model.vocabulary.size
        self.progress: WeakKeyDictionary[Sequence, Progress] = WeakKeyDictionary()
        self.held: dict[int, bytes] = {}  # The hash that each page had when the drafter filled it.

    @property
    def block(self) -> int:
        """The tokens that one pass drafts for a sequence."""
        return 1

    def before_step(self, running: list[Sequence]) -> None:
        pass

    def after_step(self, chunks: list[Chunk], rows: list[int]) -> None:
        """`rows` are the tokens that the step computed for each chunk, rejected drafts included."""

    def catch_up(self, sequences: list[Sequence], budget: int, max_rows: int) -> list[Sequence]:
        """Spend up to `budget` tokens on rows that are long missing, and return the sequences that can draft.

        Together, those sequences lack at most `max_rows`. The graphs, and the memory for logits, are sized for no more.
        """
        tails = sum(min(self._missing(sequence), TAIL) for sequence in sequences)
        tail = TAIL if tails <= max_rows else 1
        ready = []
        backlog = []
        for sequence in sorted(sequences, key=self._missing):
            missing = self._missing(sequence)
            if missing > tail and budget:
                count = min(missing - 1, budget)
                backlog.append(self._take(sequence, count))
                budget -= count
                missing -= count
            if 0 < missing <= tail:
                ready.append(sequence)
        self._store(backlog)
        return ready

    def first_rows(self, sequence: Sequence) -> Rows:
        """Take the missing rows of a sequence that can draft. They must go into the next pass."""
        return self._take(sequence, self._missing(sequence))

    def draft(self, batch: list[Rows]) -> list[Drafted]:
        """Run one pass, and return each entry's next drafts."""
        logits = self._run(batch, [self._span(rows, len(rows.ids)) for rows in batch])  # Graphs compute every row.
        assert logits is not None
        for rows in batch:
            progress = self.progress[rows.sequence]
            if rows.start >= progress.done:
                progress.ahead += rows.ids
        ends = torch.tensor([len(rows.ids) for rows in batch]).cumsum(0) - 1
        if len(logits) > len(batch):
            logits = logits[upload(ends, logits.device)]
        tokens, confidences = self._sample(batch, logits, [rows.start + len(rows.ids) + self.shift for rows in batch])
        states = (ends + self.runner.latest).tolist()
        found = zip(batch, *to_host(tokens, confidences), states, strict=True)
        return [
            Drafted([token], [confidence], Rows(rows.sequence, rows.start + len(rows.ids), [token], [state]))
            for rows, token, confidence, state in found
        ]

    def _sample(self, batch: list[Rows], logits: Tensor, positions: list[int]) -> tuple[Tensor, Tensor]:
        """Draw tokens with the noise that the served model will use at these positions, and give their confidences."""
        logits = logits[:, : self.vocabulary]  # The drafter's vocabulary may have more padding.
        pairs = zip(batch, positions, strict=True)
        draws = [Draw(rows.sequence.sampling, rows.sequence.key.choice, position) for rows, position in pairs]
        tokens = sample(self.runner.kernels, logits, draws)
        return tokens, logits.softmax(-1).gather(1, tokens[:, None])[:, 0]

    def _missing(self, sequence: Sequence) -> int:
        progress = self.progress.get(sequence)
        if not progress or progress.pages is not sequence.pages:
            progress = self.progress[sequence] = Progress(sequence.pages, 0)
        while progress.ahead and progress.done < len(sequence.tokens) - 1:
            if progress.ahead.pop(0) != sequence.tokens[progress.done]:
                break
            self._advance(progress, 1)
        progress.ahead.clear()
        progress.done = max(progress.done, sequence.skipped_pages * PAGE_SIZE)
        last_page = (len(sequence.tokens) - 1) // PAGE_SIZE
        while (place := progress.done // PAGE_SIZE) < last_page and self._holds(sequence.pages[place]):
            progress.done = (place + 1) * PAGE_SIZE
        return len(sequence.tokens) - progress.done

    def _holds(self, page: int) -> bool:
        return page in self.held and self.held[page] == self._hash_of(page)

    def _hash_of(self, page: int) -> bytes | None:
        return self.pools[page % len(self.pools)].hashes.get(page)

    def _take(self, sequence: Sequence, count: int) -> Rows:
        """Take the sequence's next rows, which count as done from now on."""
        progress = self.progress[sequence]
        start = progress.done
        states = progress.states[:count]
        self._advance(progress, count)
        progress.ahead.clear()
        return Rows(sequence, start, sequence.tokens[start + self.shift : progress.done + self.shift], states)

    def _advance(self, progress: Progress, count: int) -> None:
        for page in progress.pages[progress.done // PAGE_SIZE : (progress.done + count) // PAGE_SIZE]:
            if page_hash := self._hash_of(page):
                self.held[page] = page_hash
        progress.done += count
        del progress.states[:count]

    def _store(self, batch: list[Rows]) -> None:
        """Run these rows only to fill the drafter's cache, without logits."""
        if batch:
            batch.sort(key=lambda rows: len(rows.ids))  # The runner wants long chunks last.
            self._run(batch, [self._span(rows, 0) for rows in batch])

    def _span(self, rows: Rows, logit_rows: int) -> Span:
        return Span(rows.sequence.pages, rows.start, len(rows.ids), logit_rows, rows.sequence.skipped_pages)

    def _run(self, batch: list[Rows], spans: list[Span]) -> Tensor | None:
        ids = [token for rows in batch for token in rows.ids]
        states = [state for rows in batch for state in rows.states]
        metadata = BatchMetadata.of(spans, draft_states=self.runner.places(states, len(ids)))
        return self.stage.run(metadata, upload(torch.tensor(ids), self.runner.kernels.device))


def to_host(*tensors: Tensor) -> list[list]:
    downloads = [Download(tensor) for tensor in tensors]
    return [download.wait().tolist() for download in downloads]
