"""Rank 0's side of a drafter that is a model: which rows of its cache are missing, and the passes that draft.

Its cache has the same page numbers as the served model's, so it needs no allocator and shares in prefix reuse.
With overlap, drafts stay on the device, and the host handles placeholders for them.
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
from latentserve.workers.sampling.placeholders import placeholder, resolve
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
    confidences: list[float]  # The probability that the drafter gives each token, unless those are placeholders.
    following: Rows | None  # The rows that draft the next token, if the drafter can go on.


class Lookahead(NamedTuple):
    """A sequence's part of a pass that was launched before its step's tokens were known."""

    progress: Progress
    known: int  # The count of the sequence's tokens at that time.
    drafts: list[int]  # The draft that follows if the step yields one token, if it yields two, and so on.
    states: range  # The hidden state that goes with each of those drafts.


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
        self.lookaheads: WeakKeyDictionary[Sequence, Lookahead] = WeakKeyDictionary()
        self.no_tokens = torch.empty(0, dtype=torch.int64, device=runner.kernels.device)
        self.on_device = self.no_tokens  # The tokens that the placeholders stand for.

    @property
    def block(self) -> int:
        """The tokens that one pass drafts for a sequence."""
        return 1

    def before_step(self, running: list[Sequence]) -> None:
        pass

    def after_step(self, chunks: list[Chunk]) -> None:
        """The chunks still have all their drafts, including those that will be rejected."""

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

    def draft(self, batch: list[Rows], overlap: bool) -> list[Drafted]:
        """Run one pass, and return each entry's next drafts. With `overlap`, do not wait for them."""
        logits = self._logits(batch)
        for rows in batch:
            progress = self.progress[rows.sequence]
            if rows.start >= progress.done:
                progress.ahead += rows.ids
        ends = torch.tensor([len(rows.ids) for rows in batch]).cumsum(0) - 1
        if len(logits) > len(batch):
            logits = logits[upload(ends, logits.device)]
        tokens = self._sample(logits, [self._draw(rows, len(rows.ids)) for rows in batch])
        states = (ends + self.runner.latest).tolist()
        return [
            Drafted(drafts, confidences, Rows(rows.sequence, rows.start + len(rows.ids), drafts, [state]))
            for rows, (drafts, confidences), state in zip(
                batch, self._results([tokens], [logits], overlap), states, strict=True
            )
        ]

    def look_ahead(self, following: dict[Sequence, list[int]], sampled: Tensor, max_rows: int) -> None:
        """Launch the next step's first pass before the host has seen this step's tokens, so the device stays busy.

        `following` has the tokens that each sequence gets if all its drafts are accepted, with placeholders for those
        in `sampled`. The pass drafts after every one of them, and `resume` picks the draft that turns out to apply.
        """
        batch = []
        for sequence, tokens in following.items():
            missing = self._missing(sequence)
            if missing <= TAIL and missing + len(tokens) <= max_rows:
                max_rows -= missing + len(tokens)
                known = self._take(sequence, missing)
                states = known.states + self.progress[sequence].states[: len(tokens)]
                batch.append(Rows(sequence, known.start, known.ids + tokens, states))
        if not batch:
            return
        self.on_device = sampled
        draws = [self._draw(rows, count) for rows in batch for count in range(1, len(rows.ids) + 1)]
        drafts = self._keep(self._sample(self._logits(batch), draws))
        end = 0
        for sequence, _, ids, _ in batch:
            end += len(ids)
            first = end - len(following[sequence])
            written = range(self.runner.latest + first, self.runner.latest + end)
            progress = self.progress[sequence]
            self.lookaheads[sequence] = Lookahead(progress, len(sequence.tokens), drafts[first:end], written)

    def resume(self, sequence: Sequence) -> Drafted | None:
        """Return the sequence's draft from `look_ahead`, if it has one. Call it once the step is committed."""
        ahead = self.lookaheads.pop(sequence, None)
        if not ahead or ahead.progress.pages is not sequence.pages or len(sequence.tokens) == ahead.known:
            return None
        count = len(sequence.tokens) - ahead.known
        self._advance(ahead.progress, count)
        drafts = [ahead.drafts[count - 1]]
        return Drafted(drafts, [], Rows(sequence, ahead.progress.done, drafts, [ahead.states[count - 1]]))

    def hand_over(self) -> Tensor:
        """Return the tokens that the placeholders stand for, and start anew."""
        tokens, self.on_device = self.on_device, self.no_tokens
        return tokens

    def _logits(self, batch: list[Rows]) -> Tensor:
        logits = self._run(batch, [self._span(rows, len(rows.ids)) for rows in batch])  # Graphs compute every row.
        assert logits is not None
        return logits

    def _draw(self, rows: Rows, count: int) -> Draw:
        """The draft after `count` of the rows is drawn with the noise that the served model will use there."""
        return Draw(rows.sequence.sampling, rows.sequence.key.choice, rows.start + count + self.shift)

    def _sample(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        return sample(self.runner.kernels, logits[:, : self.vocabulary], draws)  # A drafter may have more padding.

    def _results(
        self, tokens: list[Tensor], logits: list[Tensor], overlap: bool
    ) -> list[tuple[list[int], list[float]]]:
        """Turn a tensor [batch] for each depth into each entry's drafts and confidences."""
        if overlap:
            return [(list(drafts), []) for drafts in zip(*map(self._keep, tokens), strict=True)]
        pairs = zip(tokens, logits, strict=True)
        chances = [own[:, : self.vocabulary].softmax(-1).gather(1, drawn[:, None]) for drawn, own in pairs]
        drafts, confidences = Download(torch.stack(tokens, dim=1)), Download(torch.cat(chances, dim=1))
        return list(zip(drafts.wait().tolist(), confidences.wait().tolist(), strict=True))

    def _keep(self, tokens: Tensor) -> list[int]:
        """Leave tokens on the device, and return their placeholders."""
        first = len(self.on_device)
        self.on_device = torch.cat([self.on_device, tokens])
        return list(map(placeholder, range(first, len(self.on_device))))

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
        return self.stage.run(metadata, resolve(ids, self.on_device))
