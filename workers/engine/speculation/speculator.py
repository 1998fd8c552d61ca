"""Adds drafts to a planned step of decodes, and learns from which of them are accepted."""

import time
from weakref import WeakKeyDictionary

from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.engine.speculation.draft_length import DraftLengthPolicy
from latentserve.workers.engine.speculation.drafter import Drafted, Drafter
from latentserve.workers.engine.speculation.guessing import Guesser
from latentserve.workers.engine.speculation.odds import Chance, Guess, Odds
from latentserve.workers.kv_cache.spec import STATE_DRAFTS
from latentserve.workers.protocol.messages import Drafts, Output
from latentserve.workers.protocol.startup import MAX_DRAFTS
from latentserve.workers.sampling.processors import LogitProcessor
from latentserve.workers.sampling.sampler import GREEDY_BELOW

SEARCHED = 1 << 18  # Tokens that a step searches, on average. Past that, sequences take turns.
CONFIDENCE_BINS = 8


class Speculator:
    def __init__(self, scheduler: Scheduler, drafter: Drafter | None, max_rows: int) -> None:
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
        self.lengths: list[int] = []  # The lengths of the latest step's chunks, as it was launched.
        self.launched = 0.0
        self.steps = 0
        self.drafted = 0
        self.accepted = 0

    def add(self, sequence: Sequence, processor: LogitProcessor | None) -> None:
        ngram = None if self.drafter else self._odds(sequence)
        self.guessers[sequence] = Guesser(sequence, processor, ngram, self.forced)

    def is_promising(self) -> bool:
        """Whether to wait for the tokens of the step in flight, without which nothing can be drafted."""
        sequences = list(self.scheduler.running.values())
        if not 0 < len(sequences) < self.max_rows or self.scheduler.has_prefill():
            return False
        guesses = self._guess(sequences)  # Their first tokens are the ones in flight.
        for sequence, guess in zip(sequences, guesses, strict=True):
            self.guesses.setdefault(sequence, (guess, 0))
        choice = self.policy.choose(guesses, self.max_rows - len(sequences))
        if any(count > 1 for count in choice.counts):
            return True
        hopes = [hope for sequence in sequences if (hope := self._hope(sequence, choice.least)) > choice.least]
        return bool(self.drafter) and (self.policy.worth_a_pass(choice, hopes) or self.policy.credit > 0)

    def add_drafts(self, chunks: list[Chunk]) -> None:
        """Add drafts to a step of decodes whose last tokens are known. A step with prefill has no time to spare."""
        if all(chunk.is_decode for chunk in chunks):
            self._draft(chunks)

    def before_step(self, chunks: list[Chunk], submitted: float) -> None:
        """Call it just before this rank computes the step. The drafter's own passes do not count as the step's time."""
        began = time.perf_counter()
        if self.drafter:
            self.drafter.before_step(list(self.scheduler.running.values()))
        self.lengths = [chunk.length for chunk in chunks]
        self.launched = submitted + time.perf_counter() - began

    def after_step(self, chunks: list[Chunk]) -> None:
        """Update the drafter. Call this once the step's drafts are verified."""
        if self.drafter:
            self.drafter.after_step(chunks, self.lengths)

    def time_step(self, chunks: list[Chunk]) -> None:
        if all(chunk.is_decode for chunk in chunks):
            self.policy.record_step(len(chunks), sum(self.lengths), time.perf_counter() - self.launched)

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

    def _draft(self, chunks: list[Chunk]) -> None:
        most = self.max_rows - len(chunks)
        if most <= 0:
            return
        sequences = [chunk.sequence for chunk in chunks]
        guesses = self._guess(sequences)
        spent = self._draft_by_model(self.drafter, sequences, guesses, most) if self.drafter else 0.0
        counts = self.policy.choose(guesses, most, spent).counts
        for chunk, guess, count in zip(chunks, guesses, counts, strict=True):
            if count:
                count = self.scheduler.reserve(chunk.sequence, count)
                chunk.set_drafts(before_any_stop(chunk.sequence, guess.tokens[:count]))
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

    def _draft_by_model(self, drafter: Drafter, sequences: list[Sequence], guesses: list[Guess], most: int) -> float:
        """Draft with the model for sequences that have no useful guess yet. Return the seconds that its passes took."""
        choice = self.policy.choose(guesses, most)
        places = {
            sequence: place
            for place, sequence in enumerate(sequences)
            if guesses[place].room and not choice.counts[place]
        }
        hopes = [self._hope(sequence, choice.least) for sequence in places]
        pays = self.policy.worth_a_pass(choice, hopes)
        if not places or not (pays or self.policy.credit > 0):
            return 0.0
        began = time.perf_counter()
        budget = self.scheduler.max_tokens
        if len(sequences) > 1:  # Like prefill, a long catch-up would stall the other sequences.
            budget = min(budget, self.scheduler.max_mixed_prefill)
        ready = drafter.catch_up(list(places), budget, self.max_rows)
        batch = [drafter.first_rows(sequence) for sequence in ready]
        for rows in batch:
            guesses[places[rows.sequence]] = Guess(self._room_in(rows.sequence))
        spent = 0.0
        while batch:
            pass_began = time.perf_counter()
            drafted = drafter.draft(batch)
            seconds = time.perf_counter() - pass_began
            self.policy.record_pass(len(batch), seconds)
            spent += seconds
            own = [guesses[places[rows.sequence]] for rows in batch]
            for guess, rows, each in zip(own, batch, drafted, strict=True):
                self._add_drafted(guess, rows.sequence, each)
            choice = self.policy.choose(guesses, most, spent)
            hopeful = {
                each.following.sequence: guess.hope * self._usual(each.following.sequence).value
                for guess, each in zip(own, drafted, strict=True)
                if each.following and self._can_go_on(guess, each.following.sequence, choice.least)
            }
            if sum(choice.counts) == most or not self.policy.worth_a_pass(choice, list(hopeful.values())):
                break
            batch = [each.following for each in drafted if each.following and each.following.sequence in hopeful]
        if not pays:
            self.policy.credit -= time.perf_counter() - began
        return spent

    def _add_drafted(self, guess: Guess, sequence: Sequence, drafted: Drafted) -> None:
        for token, confidence in zip(drafted.tokens[: guess.room], drafted.confidences, strict=False):
            level = int(confidence * CONFIDENCE_BINS) if confidence < 1 else CONFIDENCE_BINS - 1
            chance = self._odds(sequence).of(level, prior=(level + 2) / (CONFIDENCE_BINS + 2))
            guess.add(token, chance, self._usual(sequence))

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


def before_any_stop(sequence: Sequence, tokens: list[int]) -> list[int]:
    """Cut drafts before a stop token, so that only a sampled token ends a sequence and all accepted drafts commit."""
    stops = sequence.sampling.stop_tokens
    return tokens[: next((place for place, token in enumerate(tokens) if token in stops), len(tokens))]
