"""The router's guess at which prefixes a cache holds. A wrong guess costs time, never a result."""

from bisect import bisect_left
from collections import OrderedDict

from latentserve.workers.protocol.messages import Prefix

# Tokens from one mark to the next. Marks are sparser far into a prompt, so that a long one is cheap to remember.
STRIDE = 64
LONG_STRIDE = 256
LONG_FROM = 1024


class Marks:
    """Chained hashes of a prompt at some positions. The first stands for the scope alone, such as an edited cache."""

    def __init__(self, prefix: Prefix) -> None:
        tokens = prefix.tokens
        end = len(tokens) + 1
        self.positions = [*range(0, min(end, LONG_FROM), STRIDE), *range(LONG_FROM, end, LONG_STRIDE)]
        self.hashes = [hash(prefix.scope)]
        self.sizes = [STRIDE]  # The room that each takes in a cache.
        for start, stop in zip(self.positions, self.positions[1:], strict=False):
            images = [image.digest for image in prefix.images if start <= image.start < stop]
            self.hashes.append(hash((self.hashes[-1], tuple(tokens[start:stop]), *images)))
            self.sizes.append(stop - start)


class Prefixes:
    """The marks that a cache probably holds. They are evicted in LRU order, and a prompt's end before its start."""

    def __init__(self, cache_tokens: int = 0) -> None:
        self.cache_tokens = cache_tokens
        self.room = 2 * cache_tokens + LONG_FROM  # To forget too early costs a hit, and too late next to nothing.
        self.known: OrderedDict[int, int] = OrderedDict()  # Each mark's size.

    def depth(self, marks: Marks) -> int:
        """The number of leading marks that are known."""
        known = self.known
        return bisect_left(marks.hashes, True, key=lambda mark: mark not in known)

    def forget(self, marks: Marks) -> None:
        for mark in marks.hashes:
            self.room += self.known.pop(mark, 0)

    def note(self, marks: Marks) -> None:
        known = self.known
        for mark, size in zip(reversed(marks.hashes), reversed(marks.sizes), strict=True):
            self.room += known.pop(mark, 0) - size
            known[mark] = size
        while self.room < 0:
            self.room += known.popitem(last=False)[1]
