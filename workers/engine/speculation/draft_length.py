"""How many tokens are worth drafting: as many as raise the expected tokens per second, by the times seen lately."""

from collections import defaultdict
from typing import NamedTuple

from latentserve.workers.engine.speculation.odds import Guess

MEMORY = 128  # The fit remembers about this many steps.
OUTLIER = 2.0  # A step's time is capped at this multiple of the expected time. More means a busy machine.
PRIOR_SHARE = 0.2  # Until steps show otherwise, a draft's row costs this much of an average row.
PRIOR_VARIANCE = 0.05  # In rows squared: the variance of step sizes at which measurements weigh as much as the prior.
LEAST_SHARE = 0.02
PROBING = 0.005  # The share of the time that goes to trying a drafter which does not pay.


class Line:
    """A least-squares fit of seconds against rows, in which old samples lose weight."""

    def __init__(self) -> None:
        self.seen = 0
        self.rows = 0.0
        self.seconds = 0.0
        self.variance = 0.0
        self.covariance = 0.0

    @property
    def slope(self) -> float:
        average = self.seconds / max(1, self.rows)
        fitted = (self.covariance + PRIOR_VARIANCE * PRIOR_SHARE * average) / (self.variance + PRIOR_VARIANCE)
        return max(fitted, LEAST_SHARE * average)

    def at(self, rows: int) -> float:
        in_proportion = self.seconds * min(1, rows / max(1, self.rows))  # No step is cheaper than this.
        return max(in_proportion, self.seconds + self.slope * (rows - self.rows))

    def record(self, rows: int, seconds: float) -> None:
        if self.seen:
            expected = self.at(rows)
            seconds = min(seconds, OUTLIER * max(expected, self.seconds * rows / self.rows))
            if seconds < expected / OUTLIER**2:  # The fit so far came from a stall, so start over.
                self.seen = 0
        self.seen = min(MEMORY, self.seen + 1)
        weight = 1 / self.seen
        more_rows = rows - self.rows
        more_seconds = seconds - self.seconds
        self.rows += weight * more_rows
        self.seconds += weight * more_seconds
        self.variance = (1 - weight) * (self.variance + weight * more_rows * more_rows)
        self.covariance = (1 - weight) * (self.covariance + weight * more_rows * more_seconds)


class Choice(NamedTuple):
    counts: list[int]  # For each guess, how many of its tokens to verify.
    rate: float  # Expected tokens per second.
    least: float  # A further draft lowers the rate if its chance of acceptance is under this.


class DraftLengthPolicy:
    def __init__(self) -> None:
        self.steps: defaultdict[int, Line] = defaultdict(Line)  # The key is the bit length of the count of sequences.
        self.passes: defaultdict[int, Line] = defaultdict(Line)  # The drafter's passes, with the same keys.
        self.credit = 0.0  # The seconds that may be spent on probing the drafter.

    def record_step(self, sequences: int, rows: int, seconds: float) -> None:
        self.steps[sequences.bit_length()].record(rows, seconds)
        self.credit = min(self.credit + PROBING * seconds, seconds)

    def record_pass(self, sequences: int, seconds: float) -> None:
        self.passes[sequences.bit_length()].record(sequences, seconds)

    def record_probe(self, seconds: float) -> None:
        self.credit -= seconds

    def pass_seconds(self, sequences: int) -> float:
        return self.passes[sequences.bit_length()].at(sequences)

    def choose(self, guesses: list[Guess], most: int, spent: float = 0.0) -> Choice:
        """Choose up to `most` drafts, the likeliest first. Every sequence has a guess, which may be empty."""
        line = self.steps[len(guesses).bit_length()]
        counts = [0] * len(guesses)
        if not line.seen:
            return Choice(counts, 0.0, 1.0)
        slope = line.slope
        tokens = float(len(guesses))
        seconds = line.at(len(guesses)) + spent
        candidates = sorted((-reach, number) for number, guess in enumerate(guesses) for reach in guess.reach)
        for negated, number in candidates[:most]:
            if -negated < min(1.0, slope * tokens / seconds):  # A draft that is certain is always verified.
                break
            counts[number] += 1
            tokens -= negated
            seconds += slope
        return Choice(counts, tokens / seconds, slope * tokens / seconds)

    def worth_a_pass(self, choice: Choice, hopes: list[float]) -> bool:
        """Whether another pass of the drafter pays. `hopes` are the acceptance chances of the tokens it would draft."""
        gain = sum(hope - choice.least for hope in hopes)
        return gain > self.pass_seconds(len(hopes)) * choice.rate
