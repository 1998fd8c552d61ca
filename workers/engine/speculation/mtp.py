"""Rank 0's side of a checkpoint's own MTP layer."""

from array import array

from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.engine.speculation.drafter import Drafter, Progress, Rows
from latentserve.workers.executor.drafting import DEFERRED_ROWS, MtpRunner
from latentserve.workers.executor.metadata import Span
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.kv_cache.spec import Store


class MtpDrafter(Drafter):
    """Row p reads the model's final hidden state at p, and the next token. States expire, so rows cannot wait long."""

    runner: MtpRunner
    shift = 1

    @property
    def has_fixed_state(self) -> bool:
        return bool(self.runner.stores[Store.STATES].buffers)

    def before_step(self, running: list[Sequence]) -> None:
        """Compute deferred rows once they are due. While nothing is drafted, several steps' rows share one pass."""
        waiting = {sequence: progress.states for sequence in running if (progress := self._progress(sequence))}
        oldest = min((states[0] for states in waiting.values() if states), default=self.runner.written)
        is_due = self.runner.written - oldest >= min(DEFERRED_ROWS, PAGE_SIZE * len(running))
        if not (is_due or any(map(self._may_take_snapshot, waiting))):
            return
        batch: list[Rows] = []
        room = self.runner.max_tokens
        for sequence in waiting:
            while missing := self._missing(sequence):
                batch.append(self._take(sequence, min(missing, room)))
                room -= len(batch[-1].ids)
                if not room:
                    self._store(batch)
                    batch = []
                    room = self.runner.max_tokens
        self._store(batch)

    def after_step(self, chunks: list[Chunk]) -> None:
        state = self.runner.latest
        for chunk in chunks:
            sequence = chunk.sequence
            progress = self._progress(sequence)
            if not progress:
                absent = list(range(chunk.start // PAGE_SIZE)) if self.runner.cache.buffers else []
                progress = self.progress[sequence] = Progress(sequence.pages, chunk.start, absent=absent)
            # This also drops the states of the last step's rejected drafts.
            progress.states[chunk.start - progress.done :] = range(state, state + chunk.length)
            state += chunk.length

    def complete(self, sequence: Sequence) -> None:
        """Compute the deferred rows of a sequence that is about to leave a snapshot, since a hit starts after them."""
        self.resume(sequence)
        while missing := self._missing(sequence):
            self._store([self._take(sequence, min(missing, self.runner.max_tokens))])

    def _may_take_snapshot(self, sequence: Sequence) -> bool:
        """Whether the step may copy the layer's fixed state, which it does only between the chunks of a prompt."""
        progress = self.progress[sequence]
        return self.has_fixed_state and progress.done + len(progress.states) < sequence.prompt_length

    def _progress(self, sequence: Sequence) -> Progress | None:
        progress = self.progress.get(sequence)
        return progress if progress and progress.pages is sequence.pages else None

    def _missing(self, sequence: Sequence) -> int:
        """Count the missing rows whose hidden states are known."""
        progress = self._progress(sequence)
        return min(len(progress.states), len(sequence.tokens) - 1 - progress.done) if progress else 0

    def catch_up(self, sequences: list[Sequence], budget: int, max_rows: int) -> list[Sequence]:
        return super().catch_up(sequences, self.runner.max_tokens, max_rows)  # One layer stalls no stream.

    def _span(self, rows: Rows, logit_rows: int) -> Span:
        """Leave out spilled or edited pages, which have no rows of this layer. That is safe: keys carry positions."""
        pages = rows.sequence.pages
        progress = self.progress[rows.sequence]
        progress.absent = [place for place in progress.absent if not self._holds(pages[place])]
        if absent := set(progress.absent):
            kept = [page for place, page in enumerate(pages) if place not in absent]
            pages = array("i", [0] * len(absent) + kept)
        return Span(pages, rows.start, len(rows.ids), logit_rows, skipped_pages=len(absent), state=rows.sequence.state)
