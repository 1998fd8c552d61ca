"""Which tokens each step computes. Plain Python over integers.

Planning may run a step ahead of committing. A sequence's next input is then a token that the host has not seen yet.
"""

import heapq
import itertools
from array import array
from dataclasses import dataclass

from latentserve.workers.messages import Finish, Key, Load, Output, Submit
from latentserve.workers.pages import PAGE_SIZE, PagePool, pages_for


class Sequence:
    def __init__(self, submit: Submit, capacity: int, number: int) -> None:
        self.key, self.sampling = submit.key, submit.sampling
        self.age = (submit.arrived, number)
        self.tokens = submit.prompt + submit.generated  # Committed ones only.
        self.prompt_length = len(submit.prompt)
        self.limit = min(capacity, self.prompt_length + submit.sampling.max_tokens)
        self.pages = array("i")
        self.planned = 0  # Tokens whose rows are in the cache, or will be after the steps in flight.
        self.steps_in_flight = 0
        self.ended = False

    def __lt__(self, other: "Sequence") -> bool:
        return self.age < other.age

    @property
    def due(self) -> int:
        """How many tokens the next step could compute."""
        if self.planned < len(self.tokens):
            return len(self.tokens) - self.planned
        return int(self.planned + 1 < self.limit)  # The token being drawn, unless it is the last.


@dataclass(frozen=True, slots=True)
class Chunk:
    """The part of one sequence that a step computes."""

    sequence: Sequence
    start: int
    length: int
    draws: bool  # Whether it reaches the sequence's end, and so yields tokens.


class Scheduler:
    def __init__(self, pool: PagePool, context: int, max_sequences: int, max_tokens: int) -> None:
        self.pool, self.max_sequences, self.max_tokens = pool, max_sequences, max_tokens
        self.capacity = min(context, pool.count * PAGE_SIZE)
        self.sequences: dict[Key, Sequence] = {}
        self.running: dict[Key, Sequence] = {}  # In order of admission, so only the last can be mid-prefill.
        self.waiting: list[Sequence] = []  # A heap, oldest first. Aborted ones are dropped as they surface.
        self.numbers = itertools.count()
        self.steps_in_flight = 0
        self.preemptions = 0

    def submit(self, submit: Submit) -> Output | None:
        """Queue a request, or answer at once if it has no room for another token."""
        self.abort(submit.key)
        sequence = Sequence(submit, self.capacity, next(self.numbers))
        if len(sequence.tokens) >= sequence.limit:
            return Output(submit.key, len(submit.generated), [], "length")
        self.sequences[submit.key] = sequence
        heapq.heappush(self.waiting, sequence)
        return None

    def abort(self, key: Key) -> None:
        if sequence := self.sequences.pop(key, None):
            self.running.pop(key, None)
            sequence.ended = True
            self._release(sequence)

    def plan(self) -> list[Chunk]:
        """Decodes first, then prefill, within the budget. Every plan that is not empty must be committed, in order."""
        if not self._make_room():
            return []
        chunks, budget = [], self.max_tokens
        queue = iter(list(self.running.values()))
        while budget and (sequence := next(queue, None) or self._admit()):
            if length := min(sequence.due, budget):
                start, sequence.planned = sequence.planned, sequence.planned + length
                chunks.append(Chunk(sequence, start, length, sequence.planned >= len(sequence.tokens)))
                sequence.steps_in_flight += 1
                budget -= length
        self.steps_in_flight += bool(chunks)
        return chunks

    def commit(self, chunks: list[Chunk], drawn: list[list[int]]) -> list[Output]:
        """`drawn` holds zero or more tokens for each chunk that draws. Those past a sequence's end are discarded."""
        self.steps_in_flight -= 1
        for chunk in chunks:
            chunk.sequence.steps_in_flight -= 1
            self._release(chunk.sequence)
        drawing = zip((chunk.sequence for chunk in chunks if chunk.draws), drawn, strict=True)
        return [self._append(sequence, tokens) for sequence, tokens in drawing if not sequence.ended]

    def load(self) -> Load:
        in_use = (self.pool.count - self.pool.free) * PAGE_SIZE
        return Load(len(self.running), len(self.sequences) - len(self.running), self.preemptions, in_use)

    def _append(self, sequence: Sequence, tokens: list[int]) -> Output:
        before = len(sequence.tokens)
        finish: Finish | None = None
        for token in tokens:
            sequence.tokens.append(token)
            if token in sequence.sampling.stop_tokens or len(sequence.tokens) == sequence.limit:
                finish = "stop" if token in sequence.sampling.stop_tokens else "length"
                self.abort(sequence.key)
                break
        return Output(sequence.key, before - sequence.prompt_length, sequence.tokens[before:], finish)

    def _make_room(self) -> bool:
        """Give each running sequence a slot for its next token, at the cost of the youngest if need be."""
        for sequence in list(self.running.values()):
            while sequence.key in self.running and not self.pool.extend(
                sequence.pages, sequence.planned + sequence.due
            ):
                if self.steps_in_flight:
                    return False  # That step still uses its pages. Let it land; it may free some, too.
                self._preempt(max(self.running.values()))
        return True

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence.key]
        self.pool.release(sequence.pages)
        sequence.planned = 0
        heapq.heappush(self.waiting, sequence)
        self.preemptions += 1

    def _admit(self) -> Sequence | None:
        """Start the oldest waiting sequence if it fits. Nothing overtakes it, so it cannot starve."""
        while self.waiting and self.waiting[0].ended:
            heapq.heappop(self.waiting)
        if not self.waiting or len(self.running) >= self.max_sequences:
            return None
        sequence = self.waiting[0]
        # A spare page for everyone, so that admitting one does not preempt another a few tokens later.
        if pages_for(min(len(sequence.tokens) + PAGE_SIZE, sequence.limit)) + len(self.running) > self.pool.free:
            return None
        self.pool.extend(sequence.pages, len(sequence.tokens))
        self.running[sequence.key] = heapq.heappop(self.waiting)
        return sequence

    def _release(self, sequence: Sequence) -> None:
        if sequence.ended and not sequence.steps_in_flight:
            self.pool.release(sequence.pages)
