"""Prefix reuse for models that have a `FixedState`.

A running sequence holds one state, which it overwrites as it goes. A snapshot is a state that has been put aside under
the hash of the tokens that led to it. A prefix can be reused only up to a snapshot.

Each turn of a conversation leaves several snapshots, and only one of them matters much. The others are spare: a later
one has superseded them, or they add only a short reply to it. Plain LRU would let them push out other conversations.
"""

from collections.abc import Iterator

from latentserve.kernels.types import NO_SLOT
from latentserve.workers.kv_cache.manager import PagedManager, PagedSequence, PrefixHit
from latentserve.workers.kv_cache.pages import PAGE_SIZE, PagePool

INTERVAL = 8192  # A long prompt gets a snapshot every this many tokens.
MIN_GAIN = 32  # A snapshot must save this many tokens more than the one before it.
# A template often writes the tokens that open a reply differently once the reply is history. So a prompt's snapshot
# leaves out at least this many.
PROMPT_TAIL = 8
RAGGED_PAGES = 4  # A snapshot inside a page is looked for in this many of a prefix's last pages.
SPARE_SHARE = 0.25  # Of the snapshots beyond two for each running sequence, spare ones may keep this share.


class SnapshotManager(PagedManager):
    def __init__(self, pool: PagePool, states: PagePool, context: int, max_tokens: int, window: int | None) -> None:
        super().__init__(pool, context, max_tokens, window)
        self.states = states
        self.is_spare: dict[bytes, bool] = {}  # It is False for good once a second prompt has gone on from there.

    def match_prefix(self, sequence: PagedSequence) -> PrefixHit | None:
        """Find the last position that has both its pages and a snapshot. Edited rows have no snapshot."""
        if sequence.edited:
            return None
        pages = self.cached_pages(sequence)
        for length in snapshot_places(len(pages), sequence.reusable_length):
            prefix = sequence.chain.ending_at(length)
            snapshot = self.states.index.get(prefix)
            ragged = self.pool.index.get(prefix) if length % PAGE_SIZE else None
            if snapshot is not None and (ragged is not None or length % PAGE_SIZE == 0):
                return PrefixHit(pages[: length // PAGE_SIZE], length, ragged, snapshot)
        return PrefixHit([], 0)

    def fits(self, sequence: PagedSequence, hit: PrefixHit) -> bool:
        return self.states.free > 0 and super().fits(sequence, hit)

    def should_wait(self, sequence: PagedSequence, hit: PrefixHit) -> bool:
        """Whether a running sequence that is no less urgent is about to take a snapshot which this one could use."""
        return any(
            other.chain.ending_at(stop) == sequence.chain.ending_at(stop)
            for other in self.running
            for stop in other.stops
            if hit.length + MIN_GAIN <= stop <= sequence.reusable_length and other.priority <= sequence.priority
        )

    def allocate(self, sequence: PagedSequence, hit: PrefixHit) -> None:
        cached = self.cached_pages(sequence)
        self._touch_pages(cached)  # It has its own copies of pages that it computes again, but prompts find these.
        super().allocate(sequence, hit)
        if hit.snapshot is not None:
            self.states.touch(hit.snapshot)
            prefix = self.states.hashes[hit.snapshot]
            if hit.ragged is None and prefix in self.is_spare:
                self.is_spare[prefix] = False
        sequence.state = self._new_state()
        if self.states.prefix_caching:
            sequence.stops = stops_of(sequence, parting=len(cached) * PAGE_SIZE)

    def take_snapshot(self, sequence: PagedSequence) -> list[tuple[int, int]]:
        """Return the copy of the state that the sequence has at its next stop, if one is needed and there is room."""
        prefix = sequence.chain.ending_at(sequence.stops.pop())
        if prefix in self.states.index or not self.states.free:
            return []
        for earlier in self._snapshots_of(sequence).values():
            self.is_spare.setdefault(earlier, True)
        snapshot = self._new_state()
        self.states.publish(prefix, snapshot)
        self.states.release([snapshot])
        return [(sequence.state, snapshot)]

    def free(self, sequence: PagedSequence) -> None:
        """Free the sequence's pages. Its state becomes a snapshot, for the next turn or for its own return."""
        if sequence.state != NO_SLOT:
            if MIN_GAIN <= sequence.planned <= len(sequence.tokens):
                self._publish_state(sequence)
            self.states.release([sequence.state])
        sequence.state = NO_SLOT
        sequence.stops = []
        hashes = sequence.chain.whole(0, sequence.published_pages)
        sequence.published_pages = sequence.skipped_pages
        self.commit(sequence)  # A page that it computed again takes the place of an original that has been evicted.
        super().free(sequence)
        originals = self.pool.find(hashes)
        self._touch_pages(originals)
        self.pool.favour(originals if sequence.returns else [])

    def _publish_state(self, sequence: PagedSequence) -> None:
        prefix = sequence.chain.ending_at(sequence.planned)
        is_ragged = sequence.planned % PAGE_SIZE > 0
        self.states.publish(prefix, sequence.state, writes_through=not is_ragged)  # Tiers are searched by page.
        if is_ragged:
            self.pool.publish(prefix, sequence.pages[sequence.planned // PAGE_SIZE], writes_through=False)
        earlier = self._snapshots_of(sequence)
        if last := max(earlier, default=0):  # The next turn needs this one, if its history drops the reasoning.
            self.states.touch(self.states.index[earlier[last]])
            self.states.favour([self.states.index[earlier[last]]] if sequence.returns else [])
        if 2 * last > sequence.planned:
            self.is_spare.setdefault(prefix, True)

    def _snapshots_of(self, sequence: PagedSequence) -> dict[int, bytes]:
        """Return the snapshots at the page boundaries that the sequence has passed, by position."""
        hashes = sequence.chain.whole(0, (sequence.planned - 1) // PAGE_SIZE)
        return {count * PAGE_SIZE: each for count, each in enumerate(hashes, 1) if each in self.states.index}

    def _new_state(self) -> int:
        states = self.states
        self.is_spare = {prefix: is_spare for prefix, is_spare in self.is_spare.items() if prefix in states.index}
        spares = [state for state in states.evictable if self.is_spare.get(states.hashes[state])]
        surplus = max(0, len(states.evictable) - 2 * len(self.running))
        if not states.empty and len(spares) > SPARE_SHARE * surplus:
            states.evictable.move_to_end(spares[0], last=False)
            states.favoured.discard(spares[0])
        return states.allocate()


def snapshot_places(pages: int, limit: int) -> Iterator[int]:
    """Yield the positions up to `limit` at which a prefix of this many full pages may have a snapshot, last first."""
    boundary = max(0, pages - RAGGED_PAGES) * PAGE_SIZE
    yield from range(min(limit, (pages + 1) * PAGE_SIZE - 1), boundary, -1)
    yield from range(boundary, 0, -PAGE_SIZE)


def prompt_end(sequence: PagedSequence) -> int:
    """Return the position of the prompt's own snapshot."""
    return (sequence.prompt_length - PROMPT_TAIL) // PAGE_SIZE * PAGE_SIZE


def stops_of(sequence: PagedSequence, parting: int) -> list[int]:
    """Choose where a starting sequence takes snapshots, last first. At `parting` it leaves an earlier prompt."""
    last = prompt_end(sequence)
    stops: list[int] = []
    for stop in [last, *sorted([parting, *range(INTERVAL, last, INTERVAL)], reverse=True)]:
        if sequence.planned + MIN_GAIN <= stop and (not stops or stop + MIN_GAIN <= stops[-1]):
            stops.append(stop)
    return stops
