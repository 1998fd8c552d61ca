"""The router's guess at which prefixes a group has cached. A wrong guess costs time, never a result."""

from collections import OrderedDict
from itertools import takewhile

from latentserve.workers.protocol.messages import Prefix

STRIDE = 64  # Tokens from one mark to the next.


def marks(prefix: Prefix) -> list[int]:
    """Returns a chained hash for every `STRIDE` tokens. An edited cache also has one for its handle alone."""
    tokens = prefix.tokens
    found = [hash(prefix.scope)]
    for start in range(0, len(tokens) - STRIDE + 1, STRIDE):
        found.append(hash((found[-1], *tokens[start : start + STRIDE])))
    return found if prefix.scope.edited else found[1:]


class Prefixes:
    """The prefix hashes that a group probably has cached. They are evicted in LRU order, like the group's cache."""

    def __init__(self, cache_tokens: int = 0) -> None:
        self.room = 2 * cache_tokens // STRIDE + 16
        self.known: OrderedDict[int, None] = OrderedDict()

    def depth(self, marks: list[int]) -> int:
        return sum(1 for _ in takewhile(self.known.__contains__, marks))

    def forget(self, marks: list[int]) -> None:
        for mark in marks:
            self.known.pop(mark, None)

    def note(self, marks: list[int]) -> None:
        for mark in reversed(marks):
            self.known[mark] = None
            self.known.move_to_end(mark)
        while len(self.known) > self.room:
            self.known.popitem(last=False)
