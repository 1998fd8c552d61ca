"""Drafts for one sequence that need no model: forced tokens, n-gram matches and the request's prediction."""

from latentserve.workers.engine.sequence import Sequence
from latentserve.workers.engine.speculation.lookup import Lookup
from latentserve.workers.engine.speculation.odds import Chance, Guess, Odds
from latentserve.workers.sampling.processors import LogitProcessor


class Guesser:
    def __init__(
        self, sequence: Sequence, processor: LogitProcessor | None, ngram: Odds | None, forced: Chance
    ) -> None:
        """With `ngram`, the guesser also searches the sequence's own tokens."""
        self.processor = processor
        self.forced = forced
        self.own = Lookup(sequence.tokens, sequence.tokens, ngram) if ngram else None
        self.prediction = None
        if prediction := sequence.sampling.prediction:
            # One client's poor predictions say nothing of another's, so each has odds of its own.
            self.prediction = Lookup(prediction, sequence.tokens, Odds(), place=0)
            self.prediction.odds.of(0, prior=1.0)  # The client vouches for it, so it is tried even with no match yet.
            self.prediction.followed = sequence.prompt_length

    def guess(self, room: int, may_search: bool) -> Guess:
        """Return the guess with the most expected tokens. A prediction wins a near tie, since the client expects it."""
        best = Guess(room)
        for token in self.processor.forced_tokens()[:room] if self.processor else []:
            best.add(token, self.forced)
        if self.own:
            best = max(best, self.own.guess(room, may_search), key=expected_tokens)
        if self.prediction:
            predicted = self.prediction.guess(room, may_search)
            predicted.predicted = True
            if predicted.tokens[:1] == best.tokens[:1] or expected_tokens(predicted) > expected_tokens(best):
                return predicted
        return best


def expected_tokens(guess: Guess) -> float:
    return sum(guess.reach)
