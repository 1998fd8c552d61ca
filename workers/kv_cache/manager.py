"""Which pages each sequence holds: those of a cached prefix, and new ones for the rest."""

from array import array
from typing import NamedTuple

from latentserve.kernels.types import NO_SLOT
from latentserve.workers.kv_cache.pages import PAGE_SIZE, HashChain, PagePool, pages_for
from latentserve.workers.protocol.messages import Prefix

RECOMPUTING_COST = 4  # One token of prefill costs a rank as much as this many tokens of context that it attends to.


class PagedSequence:
    """A sequence's tokens, and its table of pages."""

    def __init__(self, prefix: Prefix, prompt_length: int, max_length: int, priority: int) -> None:
        self.tokens = prefix.tokens  # These are only the committed tokens.
        self.edited = prefix.scope.edited
        self.prompt_length = prompt_length
        self.max_length = max_length
        self.priority = priority
        self.chain = HashChain(prefix)
        self.rank = 0  # With data-parallel attention, the rank that holds the sequence's pages.
        self.pages = array("i")
        self.skipped_pages = 0  # The count of leading pages that a sliding window has left behind and released.
        self.published_pages = 0  # The count of leading pages that have been offered to the prefix cache.
        self.planned = 0  # Tokens whose rows are in the cache, or will be after the steps in flight.
        self.state = NO_SLOT  # The number of its fixed state, if the model has one.
        self.stops: list[int] = []  # The positions at which it is yet to take snapshots of that state, last first.
        self.returns = False  # Whether its conversation is likely to go on.

    @property
    def reusable_length(self) -> int:
        """The most tokens that it can take from a cache. The last token must be computed, for its logits."""
        return 0 if self.scores_prompt() else max(len(self.tokens) - 1, self.edited)

    def has_room(self) -> bool:
        """Whether its pages hold all its known tokens, and the next one to be computed."""
        slots = len(self.pages) * PAGE_SIZE
        return self.planned < slots and len(self.tokens) <= slots

    def scores_prompt(self) -> bool:
        """Whether the sequence is computing a prompt that needs logits for every token, and so reuses no prefix."""
        return False


class PrefixHit(NamedTuple):
    pages: list[int]  # The full pages, which are shared.
    length: int  # The tokens that need not be computed.
    ragged: int | None = None  # A page in which the hit ends. It is copied, since the sequence writes the rest of it.
    snapshot: int | None = None  # The fixed state at the hit's end, which is copied too.


class PagedManager:
    def __init__(self, pool: PagePool, context: int, max_tokens: int, window: int | None) -> None:
        self.pool = pool
        self.running: set[PagedSequence] = set()  # The sequences that run on this pool. The scheduler updates it.
        self.promised: dict[PagedSequence, int] = {}  # The free pages that are kept for each sequence being fetched.
        self.max_tokens = max_tokens
        self.window = window
        # The most tokens that one sequence holds pages for.
        self.max_held = min(context, window + max_tokens + PAGE_SIZE) if window else context
        pool_tokens = pool.count * PAGE_SIZE
        self.capacity = context if self.max_held <= pool_tokens else pool_tokens  # The longest sequence.

    def can_start(self, sequence: PagedSequence) -> bool:
        """Whether the sequence fits, with as much of its prefix as is here now."""
        return self.fits(sequence, self.match_prefix(sequence) or PrefixHit([], 0))

    def match_prefix(self, sequence: PagedSequence) -> PrefixHit | None:
        """Find the sequence's cached prefix. Return None if the edited rows that it needs are gone."""
        pages = self.cached_pages(sequence)
        length = min(max(len(pages) * PAGE_SIZE, sequence.edited), len(sequence.tokens) - 1)
        if len(pages) * PAGE_SIZE >= sequence.edited:
            return PrefixHit(pages, length)
        ragged = self.pool.index.get(sequence.chain.ragged(sequence.edited))
        if ragged is None or len(pages) < sequence.edited // PAGE_SIZE:
            return None
        return PrefixHit(pages, length, ragged)

    def cached_pages(self, sequence: PagedSequence) -> list[int]:
        return self.pool.find(sequence.chain.whole(0, sequence.reusable_length // PAGE_SIZE))

    def fits(self, sequence: PagedSequence, hit: PrefixHit) -> bool:
        """Whether a sequence fits with a spare page for each running sequence, so that none is preempted soon after."""
        return self._pages_needed(sequence, hit) + len(self.running) + sum(self.promised.values()) <= self.pool.free

    def promise(self, sequence: PagedSequence, hit: PrefixHit) -> None:
        """Keep room for a sequence that fits while its prefix is fetched, and keep its start from eviction."""
        self.promised[sequence] = self._pages_needed(sequence, hit) + 1
        self._touch_pages(self.cached_pages(sequence))

    def should_wait(self, sequence: PagedSequence, hit: PrefixHit) -> bool:
        """Whether a longer hit is on its way. Pages are offered as soon as they are planned, so none is."""
        return False

    def allocate(self, sequence: PagedSequence, hit: PrefixHit) -> None:
        """Allocate the first pages of a sequence that fits, and advance it past its cached tokens."""
        start = hit.length
        sequence.planned = start
        sequence.pages = array("i", hit.pages)
        sequence.skipped_pages = self._behind_window(start)
        sequence.published_pages = len(hit.pages)
        self.pool.acquire(hit.pages[sequence.skipped_pages :])
        if hit.ragged is not None:
            self.pool.touch(hit.ragged)
        end = len(sequence.tokens)
        if self.window:
            end = min(end, start + self.max_tokens)
        self.pool.extend(sequence.pages, end)

    def extend(self, sequence: PagedSequence, length: int) -> bool:
        """Add pages for the sequence's next chunk of up to `length` tokens, or add none and return False."""
        return self.pool.extend(sequence.pages, sequence.planned + min(length, self.max_tokens))

    def slide_window(self, sequence: PagedSequence) -> None:
        skipped = self._behind_window(min(sequence.planned, len(sequence.tokens)))  # Drafts may yet be rejected.
        self.pool.release(sequence.pages[sequence.skipped_pages : skipped])
        sequence.skipped_pages = skipped
        sequence.published_pages = max(skipped, sequence.published_pages)

    def commit(self, sequence: PagedSequence) -> None:
        """Offer the sequence's full pages to the prefix cache as soon as they are planned.

        That is safe because a step writes each layer's rows before any sequence in it reads them.
        """
        first = sequence.published_pages
        end = min(sequence.planned, len(sequence.tokens)) // PAGE_SIZE
        for page_hash, page in zip(sequence.chain.whole(first, end), sequence.pages[first:end], strict=True):
            self.pool.publish(page_hash, page)
        sequence.published_pages = max(first, end)

    def take_snapshot(self, sequence: PagedSequence) -> list[tuple[int, int]]:
        """Only a sequence with `stops` takes snapshots, and this manager gives none any."""
        return []

    def free(self, sequence: PagedSequence) -> None:
        self.pool.favour(sequence.pages[sequence.skipped_pages :] if sequence.returns else [])
        self.pool.release(sequence.pages[sequence.skipped_pages :])
        sequence.pages = array("i")
        sequence.planned = 0
        sequence.skipped_pages = 0
        sequence.published_pages = 0

    def _pages_needed(self, sequence: PagedSequence, hit: PrefixHit) -> int:
        skipped = self._behind_window(hit.length)
        end = min(len(sequence.tokens) + PAGE_SIZE, sequence.max_length, skipped * PAGE_SIZE + self.max_held)
        held_by_others = sum(self.pool.ref_counts[page] > 0 for page in hit.pages[skipped:])
        return pages_for(end) - skipped - held_by_others

    def _touch_pages(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self.pool.touch(page)

    def _behind_window(self, position: int) -> int:
        """How many pages the token at this position can no longer see."""
        return max(0, position + 1 - self.window) // PAGE_SIZE if self.window else 0


def choose_rank(sequence: PagedSequence, managers: list[PagedManager]) -> int:
    """Choose a data-parallel rank that can start the sequence, weighing its cached prefix against the rank's load."""

    def cost(rank: int) -> tuple[bool, bool, int]:
        manager = managers[rank]
        load = sum(len(other.tokens) for other in [*manager.running, *manager.promised])
        hit = manager.match_prefix(sequence)
        if hit is None:
            return True, False, load
        return False, not manager.fits(sequence, hit), load + RECOMPUTING_COST * (len(sequence.tokens) - hit.length)

    if len(managers) == 1:
        return 0
    # Ties go to the rank that must evict the least, so an idle group fills all its ranks.
    return min(range(len(managers)), key=lambda rank: (*cost(rank), -len(managers[rank].pool.empty)))
