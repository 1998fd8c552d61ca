"""The time that a request's grammar may take on the step loop, where every other stream waits for it."""

import contextlib
import time
from collections.abc import Iterator

from latentserve.workers.protocol.grammar_limits import too_complex

TOKEN_SECONDS = 0.02  # Common grammars take a hundredth of this for each token.
RESERVE_SECONDS = 0.25
TOO_SLOW = too_complex(f"following it takes longer than the limit of {TOKEN_SECONDS * 1000:g} ms for each token")


class GrammarBudget:
    """One budget serves all of a request's prompts and choices. It counts CPU time, so load does not affect it."""

    def __init__(self) -> None:
        self.seconds = RESERVE_SECONDS
        self.exhausted = False

    def earn(self, tokens: int) -> None:
        self.seconds = min(RESERVE_SECONDS, self.seconds + tokens * TOKEN_SECONDS)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.seconds -= time.thread_time() - began
        self.exhausted |= self.seconds < 0
