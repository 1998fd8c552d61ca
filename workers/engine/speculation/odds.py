"""The acceptance rate of each kind of draft."""

from collections.abc import Hashable
from dataclasses import dataclass

PRIOR_WEIGHT = 2  # The prior counts as this many drafts.
MEMORY = 64  # An estimate remembers about this many drafts.


@dataclass(slots=True)
class Chance:
    """The probability that a draft is accepted, given that those before it are."""

    value: float
    seen: int = PRIOR_WEIGHT

    def record(self, accepted: bool) -> None:
        self.seen = min(MEMORY, self.seen + 1)
        self.value += (accepted - self.value) / self.seen


class Odds:
    def __init__(self) -> None:
        self.chances: dict[Hashable, Chance] = {}

    def of(self, kind: Hashable, prior: float) -> Chance:
        if kind not in self.chances:
            self.chances[kind] = Chance(prior)
        return self.chances[kind]


class Guess:
    """One sequence's next tokens, as far as a drafter has gone. A step verifies only the first few."""

    def __init__(self, room: int) -> None:
        self.room = room  # The most drafts that the sequence can take.
        self.tokens: list[int] = []
        self.chances: list[tuple[Chance, ...]] = []  # Each token's statistics; the first one is its estimate.
        self.reach: list[float] = []  # For each token, the chance that it and all before it are accepted.
        self.predicted = False  # Whether the tokens come from the request's prediction.

    @property
    def hope(self) -> float:
        """The chance that all of its tokens are accepted."""
        return self.reach[-1] if self.reach else 1.0

    def add(self, token: int, *chances: Chance) -> None:
        self.reach.append(self.hope * chances[0].value)
        self.tokens.append(token)
        self.chances.append(chances)

    def learn(self, actual: list[int]) -> None:
        """Update the acceptance rates. Even with no draft verified, the sampled token tests the guess's first token."""
        for token, chances, wanted in zip(self.tokens, self.chances, actual, strict=False):
            for chance in chances:
                chance.record(token == wanted)
            if token != wanted:
                return
