"""How often each kind of draft has turned out right."""

from collections.abc import Hashable
from dataclasses import dataclass

PRIOR_WEIGHT = 2  # In drafts.
MEMORY = 64  # Drafts.


@dataclass(slots=True)
class Chance:
    """That a draft stands, if those before it do."""

    value: float
    seen: int = PRIOR_WEIGHT

    def record(self, stood: bool) -> None:
        self.seen = min(MEMORY, self.seen + 1)
        self.value += (stood - self.value) / self.seen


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
        self.room = room  # The most that the sequence can take.
        self.tokens: list[int] = []
        self.chances: list[tuple[Chance, ...]] = []  # For each token; the first is the estimate.
        self.reach: list[float] = []  # For each token, the chance that it and all before it stand.
        self.predicted = False  # Whether they come from the request's prediction.

    @property
    def hope(self) -> float:
        """The chance that all of it stands."""
        return self.reach[-1] if self.reach else 1.0

    def add(self, token: int, *chances: Chance) -> None:
        self.reach.append(self.hope * chances[0].value)
        self.tokens.append(token)
        self.chances.append(chances)

    def learn(self, actual: list[int]) -> None:
        """The token after the last verified one comes free, so the odds stay current while nothing is verified."""
        for token, chances, wanted in zip(self.tokens, self.chances, actual, strict=False):
            for chance in chances:
                chance.record(token == wanted)
            if token != wanted:
                return
