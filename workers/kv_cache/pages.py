"""Which pages of the cache are free, which are shared, and which hold a prefix that may be wanted again."""

import hashlib
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable
from operator import attrgetter

from latentserve.workers.protocol.messages import Prefix

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class HashChain:
    """The hashes of one sequence's pages. A hash stands for the scope, and all tokens and images to its page's end."""

    def __init__(self, prefix: Prefix) -> None:
        """The prefix's list of tokens may grow."""
        self.tokens = prefix.tokens
        self.edited = prefix.scope.edited
        self.images = prefix.images
        salt, adapter = prefix.scope.salt.encode(), prefix.scope.adapter.encode()
        self.hashes = [hashlib.blake2b(salt, digest_size=20, key=adapter, person=b"salt").digest()]

    def inherit(self, sibling: "HashChain", pages: int) -> None:
        """Copy the first pages' hashes from a chain that has the same scope, tokens and images in those pages."""
        self.hashes[1:] = sibling.whole(0, pages)

    def whole(self, first: int, end: int) -> list[bytes]:
        """Return the hashes of the full pages from `first` to `end`."""
        while len(self.hashes) <= end:
            self.hashes.append(self._hash(len(self.hashes) - 1, len(self.hashes) * PAGE_SIZE))
        return self.hashes[first + 1 : end + 1]

    def covering(self, length: int) -> list[bytes]:
        """Return the hashes of all pages of the first `length` tokens, including a partial last page."""
        hashes = self.whole(0, length // PAGE_SIZE)
        if length % PAGE_SIZE:
            hashes.append(self.ragged(length))
        return hashes

    def reusable(self, length: int) -> list[bytes]:
        """Return the hashes of the full pages of the first `length` tokens, and of a page in which an edit ends."""
        hashes = self.whole(0, length // PAGE_SIZE)
        if self.edited % PAGE_SIZE and self.edited <= length:
            hashes.insert(self.edited // PAGE_SIZE, self.ragged(self.edited))
        return hashes

    def ragged(self, length: int) -> bytes:
        """Return the hash of the partial page in which the first `length` tokens end."""
        self.whole(0, length // PAGE_SIZE)  # The hash builds on those of the pages before it.
        return self._hash(length // PAGE_SIZE, length)

    def ending_at(self, length: int) -> bytes:
        """Return the hash of the page, full or partial, in which the first `length` tokens end."""
        pages, rest = divmod(length, PAGE_SIZE)
        return self.ragged(length) if rest else self.whole(pages - 1, pages)[0]

    def _hash(self, page: int, end: int) -> bytes:
        tokens = array("i", self.tokens[page * PAGE_SIZE : end]).tobytes()
        key = self._images_key(page * PAGE_SIZE, end) if self.images else b""
        return hashlib.blake2b(self.hashes[page] + tokens, digest_size=20, key=key).digest()

    def _images_key(self, start: int, end: int) -> bytes:
        """Name the images that begin among these positions. Later pages take them in through the chain."""
        first, last = (bisect_left(self.images, position, key=attrgetter("start")) for position in (start, end))
        names = [(image.digest, image.spans) for image in self.images[first:last]]
        return hashlib.blake2b(repr(names).encode()).digest() if names else b""


class PagePool:
    """A page with a hash is never written again. Once it is released, it stays cached until its room is needed."""

    def __init__(self, count: int, rank: int = 0, ranks: int = 1, prefix_caching: bool = True) -> None:
        """Data-parallel ranks have a pool each, and page p is in the pool of rank p % `ranks`."""
        self.count = count
        self.prefix_caching = prefix_caching
        # This is a stack, so that a lightly used cache touches little memory.
        self.empty = array("i", reversed(range(rank, count * ranks, ranks)))
        self.ref_counts = array("i", [0]) * (count * ranks)
        self.index: dict[bytes, int] = {}
        self.hashes: dict[int, bytes] = {}
        self.evictable: OrderedDict[int, None] = OrderedDict()  # Hashed and not held, least recently used first.
        self.unwritten: OrderedDict[int, None] = OrderedDict()  # Hashed, and not yet written through to the tiers.
        self.favoured: set[int] = set()  # Hashed pages that eviction passes over once.

    @property
    def free(self) -> int:
        return len(self.empty) + len(self.evictable)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of these hashes, up to the first that is not here."""
        pages = []
        for page_hash in hashes:
            if (page := self.index.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def acquire(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.ref_counts[page] += 1
            self.evictable.pop(page, None)

    def touch(self, page: int) -> None:
        """Make the page the last to be evicted."""
        if page in self.evictable:
            self.evictable.move_to_end(page)

    def allocate(self) -> int:
        """Take a page to write to, evicting one if need be. There must be a free page."""
        page = self.empty.pop() if self.empty else self._evict()
        if page_hash := self.hashes.pop(page, None):
            del self.index[page_hash]
            self.unwritten.pop(page, None)
        self.ref_counts[page] = 1
        return page

    def extend(self, pages: array, tokens: int) -> bool:
        """Add pages until `pages` holds that many tokens; or add none and return False."""
        missing = pages_for(tokens) - len(pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            pages.append(self.allocate())
        return True

    def publish(self, page_hash: bytes, page: int, writes_through: bool = True) -> None:
        if self.prefix_caching and page_hash not in self.index and page not in self.hashes:
            self.index[page_hash] = page
            self.hashes[page] = page_hash
            if writes_through:
                self.unwritten[page] = None

    def write_again(self, page_hash: bytes) -> None:
        """Queue the page to be written through again, if it is still in the pool."""
        if page_hash in self.index:
            self.unwritten[self.index[page_hash]] = None

    def release(self, pages: array | list[int]) -> None:
        """Release pages from the last to the first, so that a prefix is evicted after what follows it."""
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            if page in self.hashes:
                self.evictable[page] = None
            else:
                self.empty.append(page)

    def favour(self, pages: Iterable[int]) -> None:
        """Give these pages a second chance, so that they outlast newer ones, though not for ever."""
        self.favoured.update(page for page in pages if page in self.hashes)

    def forget(self) -> None:
        """Make every page that is here a miss. One that is held stays with its holder."""
        self.empty.extend(self.evictable)
        for known in (self.index, self.hashes, self.evictable, self.unwritten, self.favoured):
            known.clear()

    def _evict(self) -> int:
        while (page := self.evictable.popitem(last=False)[0]) in self.favoured:
            self.favoured.remove(page)
            self.evictable[page] = None
        return page


def pool_for(pools: list[PagePool], hashes: list[bytes]) -> PagePool:
    """Return the pool that has the most of this prefix, or else the most room."""
    if len(pools) == 1:
        return pools[0]
    return max(pools, key=lambda pool: (len(pool.find(hashes)), pool.free, len(pool.empty)))
