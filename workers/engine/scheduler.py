"""Which tokens each step computes. Plain Python over integers.

Planning may run a step ahead of committing. A sequence's next input is then a token that the host has not seen yet.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from latentserve.workers.engine.adapter_turns import GONE, AdapterTurns
from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.kv_cache.manager import PagedManager, PrefixHit, choose_rank
from latentserve.workers.kv_cache.pages import PAGE_SIZE, PagePool
from latentserve.workers.kv_cache.snapshots import SnapshotManager
from latentserve.workers.protocol.fair_queue import MAX_OVERTAKES, FairQueue
from latentserve.workers.protocol.messages import BACKGROUND, Finish, Key, Load, Output, Submit
from latentserve.workers.protocol.startup import MIN_MIXED_PREFILL

CHUNKS_PER_STAGE = 4  # A long prompt gets this many, since stages idle while its first and last chunks pass.
MAX_SCORED = 256  # The most prompt tokens in one step, when each needs a row of logits.
PREPARED_AT_ONCE = 4  # The most sequences that may wait for the tower, each with the pixels of two images.
MISSING = "The edited cache that cache_salt names is no longer held, or the prompt does not begin with its tokens."


@dataclass(slots=True)
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # Source and target pages, before the chunks run.
    state_copies: list[tuple[int, int]] = field(default_factory=list)  # Likewise, to and from snapshots.
    refused: list[Output] = field(default_factory=list)
    encoding: list[Sequence] = field(default_factory=list)  # Those that stopped short of an image's missing rows.


class Tier(Protocol):
    """A slower level of storage for pages, beneath the pool."""

    def fetch(self, sequence: Sequence, cached: int) -> bool:
        """Start to load the sequence's prefix into its pool, which has `cached` tokens of it. Or return False."""

    def is_fetching(self, sequence: Sequence) -> bool:
        """Whether the sequence's fetch is under way, and still worth waiting for."""

    def end_fetch(self, sequence: Sequence) -> None: ...

    def note_use(self, sequence: Sequence) -> None:
        """Note that the sequence has started or stopped using its pages."""


class ImageEncoder(Protocol):
    def begin_plan(self) -> None: ...

    def encode(self, sequence: Sequence, positions: range, budget: int) -> int:
        """Return how many of these positions can be computed, having encoded parts of images for them.

        It starts on no further part once this plan has had `budget` rows encoded.
        """


class Scheduler:
    def __init__(
        self,
        pools: list[PagePool],
        context: int,
        max_sequences: int,
        max_tokens: int,
        window: int | None = None,
        max_mixed_prefill: int = MIN_MIXED_PREFILL,
        stages: int = 1,
        state_pools: list[PagePool] | None = None,
    ) -> None:
        """There is one pool, or one for each data-parallel rank. A model with fixed state has as many of those."""
        self.stages = stages
        self.has_streams = False  # Whether any sequence was decoding at the latest plan. Only a pipeline sets it.
        self.pools = pools
        self.state_pools = state_pools or []
        limits = context, max_tokens, window
        self.managers = [
            SnapshotManager(pool, state_pools[rank], *limits) if state_pools else PagedManager(pool, *limits)
            for rank, pool in enumerate(pools)
        ]
        self.capacity = self.managers[0].capacity
        self.window = window
        self.max_sequences = max_sequences
        self.max_tokens = max_tokens
        self.max_mixed_prefill = max_mixed_prefill  # The most prefill tokens in a step that also has decodes.
        self.sequences: dict[Key, Sequence] = {}
        self.running: dict[Key, Sequence] = {}  # In order of admission, but those that wait for the tower are last.
        self.background: dict[Key, Sequence] = {}  # The running sequences that belong to the Batch API.
        self.skipped_steps = 0  # The consecutive steps that background sequences have sat out.
        self.waiting: FairQueue[Sequence] = FairQueue()
        self.fetching: dict[Key, Sequence] = {}  # Set aside from the queue. Each keeps a slot and room for its pages.
        self.hits: Counter[str] = Counter()  # The tokens that sequences started with, by tier.
        self.numbers = itertools.count()
        self.steps_in_flight = 0
        self.preemptions = 0
        self.tier: Tier | None = None
        self.encoder: ImageEncoder | None = None
        self.adapters = AdapterTurns()
        self.before_release: Callable[[Sequence], None] = lambda _: None  # The sequence still has its pages and state.

    @property
    def depth(self) -> int:
        """The steps that may await their logits at once.

        In a pipeline, one more than the stages hides the links' delay from prefill, but a stream would wait for it.
        """
        return self.stages + (self.stages > 1 and not self.has_streams)

    def submit(self, submit: Submit) -> Output | None:
        """Queue a request, or answer at once if it has no room for another token."""
        self.abort(submit.key)
        sequence = Sequence(submit, self.capacity, next(self.numbers))
        if len(sequence.tokens) >= sequence.max_length:
            return Output(submit.key, sequence.generated, [], "length")
        if submit.scope.adapter and not self.adapters.assign(sequence):
            return Output(submit.key, sequence.generated, [], "error", GONE)
        self._share_hashes(sequence)
        self.sequences[submit.key] = sequence
        self.waiting.add(sequence)
        return None

    def abort(self, key: Key) -> None:
        if sequence := self.sequences.pop(key, None):
            self.waiting.discard(sequence)
            self._end_fetch(sequence)
            self._stop(sequence)
            sequence.finished = True
            if not sequence.steps_in_flight:
                self._release(sequence)

    def plan(self) -> Plan:
        """Schedule decodes, then prefill, within the budget. Every plan with chunks must be committed, in order."""
        plan = Plan()
        if self.fetching:
            self._requeue_fetched()
        if not (self._make_room() and self._displace_background()):
            return plan
        if self.encoder:
            self.encoder.begin_plan()
        budget = self.max_tokens
        has_decodes = False
        candidates = self._candidates(plan)
        if self.adapters.numbers:
            self.adapters.begin_step(self.running.values())
            candidates = filter(self.adapters.may_run, candidates)
        for sequence in self._one_microbatch(candidates) if self.stages > 1 else candidates:
            if length := sequence.decode_length():
                has_decodes = True
                chunk = Chunk(sequence, sequence.planned, length, length)
            else:
                budget = self._prefill_budget(sequence, budget, has_decodes)
                length = self._encode(sequence, next_positions(sequence, budget), plan)
                chunk = prefill_chunk(sequence, length)
            if length:
                if sequence.stops and sequence.stops[-1] == sequence.planned:  # The copy travels with the next chunk.
                    plan.state_copies += self.managers[sequence.rank].take_snapshot(sequence)
                plan.chunks.append(chunk)
                budget -= length
                sequence.planned += length
                sequence.steps_in_flight += 1
                page_end = (sequence.published_pages + 1) * PAGE_SIZE
                if sequence.planned >= page_end and len(sequence.tokens) >= page_end:
                    self.managers[sequence.rank].commit(sequence)
            if not budget:
                break
        for sequence in plan.encoding:  # Any that were admitted past these will soon decode, and must go first.
            if sequence.key in self.running:
                self.running[sequence.key] = self.running.pop(sequence.key)
        if plan.chunks:
            self.steps_in_flight += 1
        return plan

    def commit(self, chunks: list[Chunk], sampled: list[list[int]]) -> list[Output]:
        """`sampled` holds zero or more tokens for each chunk that samples. Those past a sequence's end are dropped."""
        self.steps_in_flight -= 1
        outputs = []
        remaining = iter(sampled)
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.steps_in_flight -= 1
            tokens = next(remaining) if chunk.samples else None
            if sequence.finished:
                if not sequence.steps_in_flight:
                    self._release(sequence)
            elif tokens is not None:
                outputs.append(self._append(sequence, tokens))
        return outputs

    def reserve(self, sequence: Sequence, drafts: int) -> int:
        """Reserve slots for drafts after the sequence's last token, without preempting. Return how many drafts fit."""
        known = len(sequence.tokens)
        manager = self.managers[sequence.rank]
        if manager.pool.free > len(manager.running):
            manager.pool.extend(sequence.pages, known + drafts)
        return min(drafts, len(sequence.pages) * PAGE_SIZE - known)

    def load(self, **counts: Any) -> Load:
        """`counts` are the fields that others keep."""
        tokens_in_use = sum(pool.count - pool.free for pool in self.pools) * PAGE_SIZE
        hits = {f"{tier}_hit_tokens": tokens for tier, tokens in self.hits.items()}
        running = len(self.running) + len(self.fetching)  # These have a slot, so the router must not move them.
        return Load(running, len(self.waiting), self.preemptions, tokens_in_use, **hits, **counts)

    @property
    def _has_slot(self) -> bool:
        return len(self.running) + len(self.fetching) < self.max_sequences

    def _candidates(self, plan: Plan) -> Iterator[Sequence]:
        """Yield sequences in the order in which they get budget. Background ones sit out another request's prefill."""
        if self.skipped_steps >= MAX_OVERTAKES:
            self.skipped_steps = 0
            yield from sorted(
                self.running.values(), key=lambda each: (not each.decode_length(), not each.is_background)
            )
        else:
            self.skipped_steps += bool(self.background)
            yield from [sequence for sequence in self.running.values() if sequence.priority != BACKGROUND]
            yield from self._admit(plan, background=False)
            if (self.background or self.waiting) and not all(chunk.is_decode for chunk in plan.chunks):
                return
            self.skipped_steps = 0
            yield from list(self.background.values())
        yield from self._admit(plan, background=True)

    def _one_microbatch(self, candidates: Iterator[Sequence]) -> Iterator[Sequence]:
        """Divide the decodes among the stages. The first stage needs a decode's token, but prefill need not wait."""
        self.has_streams = any(sequence.generated for sequence in self.running.values())
        # Allow at least one: a resumed reply may start with a decode, and a plan's copies travel only with its chunks.
        decodes = max(1, -(-len(self.running) // self.stages))
        for sequence in candidates:
            if sequence.planned >= len(sequence.tokens):
                continue
            if not sequence.decode_length():
                yield sequence
            elif decodes:
                decodes -= 1
                yield sequence

    def _share_hashes(self, sequence: Sequence) -> None:
        """A long prompt is hashed once for all its choices, which come one after another."""
        last = next(reversed(self.sequences.values()), None)
        if last and last.prompt is sequence.prompt and (last.scope, last.images) == (sequence.scope, sequence.images):
            sequence.chain.inherit(last.chain, sequence.prompt_length // PAGE_SIZE)

    def _prefill_budget(self, sequence: Sequence, budget: int, has_decodes: bool) -> int:
        if self.stages > 1:
            budget = min(budget, max(self.max_mixed_prefill, len(sequence.tokens) // (CHUNKS_PER_STAGE * self.stages)))
        # A long step would stall the streams, or the next request.
        if has_decodes or self.has_streams or sequence.is_background:
            budget = min(budget, self.max_mixed_prefill)
        if sequence.scores_prompt():
            budget = min(budget, MAX_SCORED)
        return budget

    def _encode(self, sequence: Sequence, positions: range, plan: Plan) -> int:
        """Return how many of these positions the step can compute, within its budget for encoding images."""
        if not (self.encoder and sequence.images):
            return len(positions)
        budget = self.max_mixed_prefill
        if self.has_streams and sequence.steps_in_flight:
            budget = 0  # A stream's token waits for every step in the pipeline.
        elif len(self.sequences) > 1 or sequence.is_background:
            budget = 1  # Others may be waiting for this step, so it gets only one part.
        length = self.encoder.encode(sequence, positions, budget)
        if length < len(positions):
            plan.encoding.append(sequence)
        return length

    def _append(self, sequence: Sequence, tokens: list[int]) -> Output:
        known = sequence.tokens
        before = len(known)
        position = before - sequence.prompt_length
        for token in tokens:
            known.append(token)
            stops = token in sequence.sampling.stop_tokens
            if stops or len(known) == sequence.max_length:
                self.abort(sequence.key)
                finish: Finish = "stop" if stops else "length"
                return Output(sequence.key, position, known[before:], finish)
        return Output(sequence.key, position, tokens)

    def _make_room(self) -> bool:
        """Give each running sequence slots for its next tokens, preempting the least urgent sequence if need be."""
        for sequence in self.running.values() if self.window else []:
            self.managers[sequence.rank].slide_window(sequence)
        for sequence in [sequence for sequence in self.running.values() if not sequence.has_room()]:
            length = sequence.decode_length() or sequence.prefill_length()
            while sequence.key in self.running and not self.managers[sequence.rank].extend(sequence, length):
                if self.steps_in_flight:
                    return False  # The step in flight still uses its pages. Wait for it; it may free some, too.
                self._preempt(max(other for other in self.running.values() if other.rank == sequence.rank))
        return True

    def _displace_background(self) -> bool:
        """Preempt background sequences if the next request needs their room. Return False while a step is in flight."""
        while self.background and self.waiting:
            sequence = self.waiting.peek()
            sequence.rank = choose_rank(sequence, self.managers)
            if sequence.is_background or (self._has_slot and self.managers[sequence.rank].can_start(sequence)):
                break
            if self.steps_in_flight:
                return False
            self._preempt(max(self.background.values()))
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._release(sequence)
        sequence.fetchable = len(sequence.tokens)
        self.waiting.add(sequence)
        self.preemptions += 1

    def _admit(self, plan: Plan, background: bool) -> Iterator[Sequence]:
        """Admit waiting sequences as the plan asks for more. A small request does not jump the queue."""
        while self.waiting and self._has_slot:
            sequence = self.waiting.peek()
            if sequence.is_background and not background:
                return
            sequence.rank = choose_rank(sequence, self.managers)
            manager = self.managers[sequence.rank]
            hit = manager.match_prefix(sequence)
            fits = manager.fits(sequence, hit or PrefixHit([], 0))
            if self.tier and not fits:
                return
            if self._begin_fetch(sequence, hit):
                continue
            if hit is None:
                plan.refused.append(Output(sequence.key, sequence.generated, [], "missing", MISSING))
                self.abort(sequence.key)
            elif fits and not (manager.should_wait(sequence, hit) or waits_for_tower(sequence, hit, plan)):
                # It may start before it can run, but its copies travel only in a plan that has chunks.
                if not (plan.chunks or self._can_run(sequence, hit, plan)):
                    return
                self.waiting.pop()
                self._start(sequence, hit, plan)
                yield sequence
            else:
                return

    def _can_run(self, sequence: Sequence, hit: PrefixHit, plan: Plan) -> bool:
        """Whether the sequence has its adapter's turn, and the first row of any image in which its copies end."""
        if not self.adapters.may_run(sequence):
            return False
        has_copies = hit.ragged is not None or hit.snapshot is not None
        return not has_copies or self._encode(sequence, range(hit.length, hit.length + 1), plan) > 0

    def _begin_fetch(self, sequence: Sequence, hit: PrefixHit | None) -> bool:
        """Set the next sequence aside if the tiers may lengthen its hit. Those behind it need not wait."""
        cached = hit_length(hit)
        longest = min(sequence.reusable_length // PAGE_SIZE * PAGE_SIZE, len(sequence.tokens) - 1, sequence.fetchable)
        if not (self.tier and cached < longest and self.tier.fetch(sequence, cached)):
            return False
        self.fetching[sequence.key] = self.waiting.set_aside()
        self.managers[sequence.rank].promise(sequence, hit or PrefixHit([], 0))
        return True

    def _requeue_fetched(self) -> None:
        for sequence in reversed(list(self.fetching.values())):
            if self.tier and not self.tier.is_fetching(sequence):
                self._end_fetch(sequence)
                hit = self.managers[sequence.rank].match_prefix(sequence)
                sequence.fetchable = hit_length(hit)
                self.waiting.put_back(sequence)

    def _end_fetch(self, sequence: Sequence) -> None:
        if self.tier and self.fetching.pop(sequence.key, None):
            del self.managers[sequence.rank].promised[sequence]
            self.tier.end_fetch(sequence)

    def _count_hit(self, sequence: Sequence) -> None:
        rest = sequence.planned
        for tier, tokens in sequence.fetched.items():
            self.hits[tier] += min(tokens, rest)
            rest -= min(tokens, rest)
        self.hits["device"] += rest

    def _start(self, sequence: Sequence, hit: PrefixHit, plan: Plan) -> None:
        self.managers[sequence.rank].allocate(sequence, hit)
        sequence.started_at = sequence.planned
        if sequence.cached is None:
            sequence.cached = sequence.planned
            self._count_hit(sequence)
        if self.tier:
            self.tier.note_use(sequence)
        if hit.ragged is not None:
            plan.copies.append((hit.ragged, sequence.pages[len(hit.pages)]))
        if hit.snapshot is not None:
            plan.state_copies.append((hit.snapshot, sequence.state))
        self.running[sequence.key] = sequence
        self.managers[sequence.rank].running.add(sequence)
        if sequence.is_background:
            self.background[sequence.key] = sequence

    def _stop(self, sequence: Sequence) -> None:
        self.running.pop(sequence.key, None)
        self.background.pop(sequence.key, None)
        self.managers[sequence.rank].running.discard(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.managers[sequence.rank].commit(sequence)
        self.before_release(sequence)
        if self.tier:
            self.tier.note_use(sequence)
        self.managers[sequence.rank].free(sequence)


def hit_length(hit: PrefixHit | None) -> int:
    """A sequence whose edited rows are gone is worse off than one with no hit."""
    return hit.length if hit else -1


def waits_for_tower(sequence: Sequence, hit: PrefixHit, plan: Plan) -> bool:
    """Whether to hold a sequence back because enough others are encoding, or one is about to cache pages for it."""
    if not (plan.encoding and sequence.images and hit.length < sequence.images[-1].end):
        return False
    end = hit.length + PAGE_SIZE
    return len(plan.encoding) >= PREPARED_AT_ONCE or any(
        other.planned < end <= min(sequence.reusable_length, other.prompt_length)
        and other.chain.ending_at(end) == sequence.chain.ending_at(end)
        for other in plan.encoding
    )


def next_positions(sequence: Sequence, budget: int) -> range:
    """Return the positions that a prefill would compute next. It pauses wherever a snapshot is to be taken."""
    start = sequence.planned
    stops = (stop for stop in sequence.stops if stop > start)
    return range(start, min(start + budget, len(sequence.tokens), *stops))


def prefill_chunk(sequence: Sequence, length: int) -> Chunk:
    is_last = length == sequence.prefill_length()
    rows = length if sequence.scores_prompt() else int(is_last)
    return Chunk(sequence, sequence.planned, length, logit_rows=rows, samples=is_last, is_decode=False)
