"""Adds drafts to a planned step's decodes, and learns from which of them are accepted."""

import contextlib
import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from latentserve.kernels.transfer import Download
from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.engine.speculation.draft_length import Choice, DraftLengthPolicy
from latentserve.workers.engine.speculation.drafter import Drafted, Drafter, Rows
from latentserve.workers.engine.speculation.guessing import Guesser
from latentserve.workers.engine.speculation.odds import Chance, Guess, Odds
from latentserve.workers.engine.speculation.timer import DeviceTimer
from latentserve.workers.engine.speculation.verify import pending_tokens
from latentserve.workers.kv_cache.spec import STATE_DRAFTS
from latentserve.workers.protocol.messages import Drafts, Output
from latentserve.workers.protocol.startup import MAX_DRAFTS
from latentserve.workers.sampling.placeholders import fill_in
from latentserve.workers.sampling.processors import LogitProcessor
from latentserve.workers.sampling.sampler import GREEDY_BELOW

SEARCHED = 1 << 18  # Tokens that a step searches, on average. Past that, sequences take turns.
CONFIDENCE_BINS = 8


class Speculator:
    def __init__(self, scheduler: Scheduler, drafter: Drafter | None, max_rows: int, device: torch.device) -> None:
        """With no `drafter`, n-grams draft. `max_rows` limits a step's decodes and drafts together."""
        self.scheduler = scheduler
        self.drafter = drafter
        self.max_rows = max_rows
        self.max_drafts = STATE_DRAFTS if scheduler.state_pools else MAX_DRAFTS
        self.policy = DraftLengthPolicy()
        self.odds = {True: Odds(), False: Odds()}  # By whether the request is greedy.
        self.forced = Chance(0.9)  # The model may still tokenize forced text in another way.
        self.guessers: WeakKeyDictionary[Sequence, Guesser] = WeakKeyDictionary()
        self.guesses: WeakKeyDictionary[Sequence, tuple[Guess, int]] = WeakKeyDictionary()  # With the verified count.
        self.unread: Download | None = None  # The drafts that the latest step took as placeholders.
        self.timer = DeviceTimer(device)
        self.catch_up_seconds = 0.0  # What the drafter's own passes added to the latest step's time.
        self.steps = 0
        self.drafted = 0
        self.accepted = 0

    def add(self, sequence: Sequence, processor: LogitProcessor | None) -> None:
        ngram = None if self.drafter else self._odds(sequence)
        self.guessers[sequence] = Guesser(sequence, processor, ngram, self.forced)

    def is_promising(self) -> bool:
        """Whether to wait for the tokens of the step in flight, without which the next step can have no drafts."""
        if self.drafter and self.drafter.lookaheads:
            return True
        if len(self.scheduler.running) >= self.max_rows:
            return False
        sequences = [sequence for sequence in self.scheduler.running.values() if sequence.decode_length()]
        if not sequences:
            return False
        guesses = self._guess(sequences)  # Their first tokens are the ones in flight.
        for sequence, guess in zip(sequences, guesses, strict=True):
            self.guesses.setdefault(sequence, (guess, 0))
        choice = self.policy.choose(guesses, self.max_rows - len(sequences))
        if any(count > 1 for count in choice.counts):
            return True
        return bool(self.drafter) and (self._pass_pays(sequences, choice) or self.policy.credit > 0)

    def add_drafts(self, chunks: list[Chunk], overlap: bool) -> Tensor | None:
        """Add drafts to decodes whose last tokens are known. Return the tokens that their placeholders stand for."""
        drafter = self.drafter
        resumed = {sequence: drafter.resume(sequence) for sequence in list(drafter.lookaheads)} if drafter else {}
        spare_rows = self.max_rows - sum(chunk.logit_rows for chunk in chunks)
        most = min(spare_rows, self.scheduler.max_tokens - sum(chunk.length for chunk in chunks))
        if most > 0 and (decodes := [chunk for chunk in chunks if chunk.is_decode]):
            self._draft(decodes, most, resumed, overlap)
        if not drafter or not len(tokens := drafter.hand_over()):
            return None
        self.unread = Download(tokens)
        return tokens

    def read_drafts(self, chunks: list[Chunk]) -> None:
        """Replace the placeholders among the latest step's drafts. Their passes ran before that step did."""
        if not self.unread:
            return
        tokens = self.unread.wait().tolist()
        self.unread = None
        for chunk in chunks:
            if chunk.sequence in self.guesses:
                guess, _ = self.guesses[chunk.sequence]
                guess.tokens = fill_in(guess.tokens, tokens)
                chunk.drafts = guess.tokens[: len(chunk.drafts)]

    def before_step(self) -> None:
        """Call it just before this rank computes a step."""
        if self.drafter:
            with self.timer.measuring(functools.partial(setattr, self, "catch_up_seconds")):
                self.drafter.before_step(list(self.scheduler.running.values()))

    def after_step(self, chunks: list[Chunk]) -> None:
        """Call it once this rank has launched a step, and before any of its drafts is verified."""
        if self.drafter:
            self.drafter.after_step(chunks)

    def time_step(self, sequences: int, rows: int, began: Any) -> None:
        """Record the time from one of the timer's marks until a step of decodes is sampled."""
        self.timer.stop(began, lambda total: self.policy.record_step(sequences, rows, total - self.catch_up_seconds))

    def look_ahead(self, chunks: list[Chunk], sampled: Tensor) -> None:
        """Launch the drafter's first pass for the next step, if one is wanted, behind the step that drew `sampled`."""
        if not self.drafter or len(chunks) >= self.max_rows:
            return
        following = {}
        first_draw = 0
        for chunk in chunks:
            sequence, tokens = chunk.sequence, pending_tokens(chunk, first_draw)
            first_draw += chunk.draws
            goes_on = chunk.is_decode and not sequence.finished and self._room_in(sequence) > 1
            if goes_on and self.scheduler.reserve(sequence, len(tokens)) == len(tokens):
                following[sequence] = tokens
        pays = self._pass_pays(list(following), self.policy.choose([Guess(0)] * len(chunks), 0))
        if following and (pays or self.policy.credit > 0):
            with self._probing(not pays):
                began = self.timer.mark()
                self.drafter.look_ahead(following, sampled, self.max_rows)
                if count := len(self.drafter.lookaheads):
                    self.timer.stop(began, functools.partial(self.policy.record_pass, count))

    def complete(self, output: Output, sequence: Sequence) -> Output:
        """Learn from the sequence's new tokens, and add the counts of drafted and accepted tokens to the output."""
        if sequence not in self.guesses:
            return output
        guess, drafted = self.guesses.pop(sequence)
        guess.learn(output.tokens)
        if not drafted:
            return output
        accepted = len(output.tokens) - 1
        self.drafted += drafted
        self.accepted += accepted
        return output._replace(drafts=Drafts(drafted, accepted, guess.predicted))

    def _draft(self, chunks: list[Chunk], most: int, resumed: dict[Sequence, Drafted | None], overlap: bool) -> None:
        sequences = [chunk.sequence for chunk in chunks]
        guesses = dict(zip(sequences, self._guess(sequences), strict=True))
        spent = self._draft_by_model(self.drafter, guesses, most, resumed, overlap) if self.drafter else 0.0
        counts = self.policy.choose(list(guesses.values()), most, spent).counts
        for chunk, guess, count in zip(chunks, guesses.values(), counts, strict=True):
            if count:
                chunk.set_drafts(guess.tokens[: self.scheduler.reserve(chunk.sequence, count)], verified=False)
            if guess.tokens:
                self.guesses[chunk.sequence] = guess, len(chunk.drafts)

    def _guess(self, sequences: list[Sequence]) -> list[Guess]:
        self.steps += 1
        searchable = sum(len(sequence.tokens) + len(sequence.sampling.prediction) for sequence in sequences)
        period = 1 + searchable // SEARCHED
        return [
            self.guessers[sequence].guess(self._room_in(sequence), may_search=(self.steps + number) % period == 0)
            for number, sequence in enumerate(sequences)
        ]

    def _draft_by_model(
        self, drafter: Drafter, guesses: dict[Sequence, Guess], most: int, resumed: dict[Sequence, Drafted | None],
        overlap: bool,
    ) -> float:  # fmt: skip
        """Replace the guesses that are of no use with the model's. Return about how many seconds its passes take."""
        choice = self.policy.choose(list(guesses.values()), most)
        wanting = [each for each, count in zip(guesses, choice.counts, strict=True) if guesses[each].room and not count]
        drafted = {sequence: first for sequence in wanting if (first := resumed.get(sequence))}
        pays = self._pass_pays(wanting, choice)
        others = [sequence for sequence in wanting if sequence not in drafted] if pays or self.policy.credit > 0 else []
        if not (drafted or others):
            return 0.0
        budget = self.scheduler.max_tokens
        if len(self.scheduler.running) > 1:  # Like prefill, a long catch-up would stall the other sequences.
            budget = min(budget, self.scheduler.max_mixed_prefill)
        spent = self.policy.pass_seconds(len(drafted)) if drafted else 0.0
        with self._probing(not pays):
            batch = list(map(drafter.first_rows, drafter.catch_up(others, budget, self.max_rows - len(drafted))))
            for sequence in [*drafted, *(rows.sequence for rows in batch)]:
                guesses[sequence] = Guess(self._room_in(sequence))
            while batch := batch + self._further_rows(guesses, drafted, most, spent):
                with self.timer.measuring(functools.partial(self.policy.record_pass, len(batch))):
                    results = drafter.draft(batch, overlap)
                drafted = {rows.sequence: each for rows, each in zip(batch, results, strict=True)}
                spent += self.policy.pass_seconds(len(batch))
                batch = []
        return spent

    def _further_rows(
        self, guesses: dict[Sequence, Guess], drafted: dict[Sequence, Drafted], most: int, spent: float
    ) -> list[Rows]:
        """Add a pass's drafts to the guesses, and return the rows of another pass if that pays."""
        if not drafted:
            return []
        for sequence, each in drafted.items():
            self._add_drafted(guesses[sequence], sequence, each)
        choice = self.policy.choose(list(guesses.values()), most, spent)
        batch = [
            each.following
            for sequence, each in drafted.items()
            if each.following and self._can_go_on(guesses[sequence], sequence, choice.least)
        ]
        hopes = [guesses[rows.sequence].hope * self._usual(rows.sequence).value for rows in batch]
        return batch if sum(choice.counts) < most and self.policy.worth_a_pass(choice, hopes) else []

    def _add_drafted(self, guess: Guess, sequence: Sequence, drafted: Drafted) -> None:
        usual = self._usual(sequence)
        for place, token in enumerate(drafted.tokens[: guess.room]):
            if not drafted.confidences:
                guess.add(token, usual)
                continue
            confidence = drafted.confidences[place]
            level = int(confidence * CONFIDENCE_BINS) if confidence < 1 else CONFIDENCE_BINS - 1
            guess.add(token, self._odds(sequence).of(level, prior=(level + 2) / (CONFIDENCE_BINS + 2)), usual)

    def _pass_pays(self, sequences: list[Sequence], choice: Choice) -> bool:
        """Whether a first pass of the drafter over these sequences pays."""
        return self.policy.worth_a_pass(choice, [self._hope(sequence, choice.least) for sequence in sequences])

    def _probing(self, is_probe: bool) -> contextlib.AbstractContextManager[None]:
        """Charge the time of passes that do not pay to the policy's credit."""
        return self.timer.measuring(self.policy.record_probe) if is_probe else contextlib.nullcontext()

    def _hope(self, sequence: Sequence, least: float) -> float:
        """The chance of a first pass's first draft, plus what its further drafts would gain over the `least`."""
        usual = self._usual(sequence).value
        block = self.drafter.block if self.drafter else 1
        return usual + sum(max(0.0, usual**count - least) for count in range(2, block + 1))

    def _can_go_on(self, guess: Guess, sequence: Sequence, least: float) -> bool:
        count = len(guess.tokens)
        if count == guess.room or guess.tokens[-1] in sequence.sampling.stop_tokens:
            return False
        return guess.hope * self._usual(sequence).value > least and self.scheduler.reserve(sequence, count + 1) > count

    def _odds(self, sequence: Sequence) -> Odds:
        return self.odds[sequence.sampling.temperature < GREEDY_BELOW]

    def _usual(self, sequence: Sequence) -> Chance:
        """Return the acceptance rate of a model's drafts, for use before a draft's confidence is known."""
        return self._odds(sequence).of("any", prior=0.7)

    def _room_in(self, sequence: Sequence) -> int:
        """Return how many drafts the sequence can take, leaving room for the model's own token after them."""
        return min(self.max_drafts, sequence.max_length - len(sequence.tokens) - 1)
