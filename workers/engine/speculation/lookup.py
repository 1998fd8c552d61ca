"""Drafts without a model: what followed the same tokens in a sequence's own past, or in its prediction."""

from collections.abc import Sequence

from latentserve.workers.engine.speculation.odds import Guess, Odds

LONGEST = 32  # The longest match, in tokens. A longer one is no better evidence.
UNLIKELY = 0.01  # Drafting stops under this chance of acceptance, where it never pays.


class Lookup:
    """Follows one position in the source for as long as it matches, and searches again only after a mismatch."""

    def __init__(self, source: Sequence[int], tokens: list[int], odds: Odds, place: int | None = None) -> None:
        """`tokens` grows, and may itself be the source. `place` is where the source is expected to go on from."""
        self.source = source
        self.tokens = tokens
        self.odds = odds
        self.place = place
        self.matched = 0  # The count of tokens before `place` that equal the latest tokens.
        self.followed = len(tokens)
        self.text = ""  # The source with a character for each token, which `str.rfind` searches quickly.

    def guess(self, room: int, may_search: bool) -> Guess:
        self._follow()
        if may_search and self.matched < LONGEST // 4:
            self._search()
        guess = Guess(room)
        if self.place is None:
            return guess
        period = len(self.source) - self.place
        for depth in range(room if self.source is self.tokens else min(room, period)):
            # Past its own end, a sequence would repeat itself again.
            token = self.source[self.place + depth % period]
            length = min(self.matched + depth, LONGEST).bit_length()
            guess.add(token, self.odds.of(length, prior=0.4 + 0.09 * length))
            if guess.hope < UNLIKELY:
                break
        return guess

    def _follow(self) -> None:
        """Advance past the new tokens. A mismatch is taken as a substitution, so the position moves on anyway."""
        if self.place is not None:
            for token in self.tokens[self.followed :]:
                is_right = self.place < len(self.source) and self.source[self.place] == token
                self.matched = self.matched + 1 if is_right else 0
                self.place += 1
        self.followed = len(self.tokens)

    def _search(self) -> None:
        """Move to the longest match, if it beats the current one. Among matches of equal length, take the latest."""
        self.text += as_text(self.source[len(self.text) :])
        latest = as_text(self.tokens[-LONGEST:])
        end = len(self.text) - 1  # At least one token must follow the match.
        while self.matched < len(latest):
            length = self.matched + 1
            start = self.text.rfind(latest[-length:], 0, max(0, end))
            if start < 0:
                return
            self.place = end = start + length
            self.matched = length


def as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
