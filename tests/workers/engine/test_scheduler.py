"""Seeded random workloads against a stand-in model whose every token depends on the whole cache of its sequence."""

import dataclasses
import random
from collections import Counter, deque

import pytest

from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.kv_cache.pages import PAGE_SIZE, HashChain, PagePool
from latentserve.workers.protocol.messages import BACKGROUND, Key, Prefix, Sampling, Scope, Submit

END = 0


def next_token(rows, window=None):
    return hash(tuple(rows[-window:] if window else rows)) % 60


def edited_rows(tokens, scope):
    """The rows of these tokens. Edited ones hold what no step would write."""
    return [token + 100 for token in tokens[: scope.edited]] + tokens[scope.edited :]


def alone(submit, capacity, window=None):
    """What a request must produce, worked out with no scheduler."""
    tokens = edited_rows(submit.prompt, submit.scope)
    limit = min(capacity, len(submit.prompt) + submit.sampling.max_tokens)
    while len(tokens) < limit:
        tokens.append(next_token(tokens, window))
        if tokens[-1] == END:
            return tokens[len(submit.prompt) :], "stop"
    return tokens[len(submit.prompt) :], "length"


def held_pages(sequence):
    return sequence.pages[sequence.skipped_pages :]


class Machine:
    """Runs plans over a cache of token IDs, up to `lookahead` steps before it commits them."""

    def __init__(self, scheduler, lookahead, window=None):
        self.scheduler, self.lookahead, self.window = scheduler, lookahead, window
        self.cache, self.in_flight, self.last = {}, deque(), {}
        self.tokens, self.finish = {}, {}
        self.seen = Counter()
        self.states = {}  # A fixed state is all the tokens that it has taken in.

    def step(self):
        if self.scheduler.tier:
            self.scheduler.tier.flush()
        plan = self.scheduler.plan()
        for source, target in plan.copies:
            self.write(target, self.read(source))
            self.seen["copies"] += 1
        for source, target in plan.state_copies:
            assert plan.chunks
            self.states[target] = self.states[source]
            self.seen["state copies"] += 1
        self.finish |= {output.key: output.finish for output in plan.refused}
        if chunks := plan.chunks:
            assert sum(chunk.length for chunk in chunks) <= self.scheduler.max_tokens
            assert len(chunks) <= self.scheduler.max_sequences
            self.in_flight.append((chunks, [[token] for chunk in chunks if (token := self.run(chunk)) is not None]))
        self.check_pages()
        if len(self.in_flight) > (self.lookahead if chunks else 0):
            for output in self.scheduler.commit(*self.in_flight.popleft()):
                assert output.position == len(self.tokens.setdefault(output.key, []))
                self.tokens[output.key] += output.tokens
                self.finish[output.key] = output.finish

    def run(self, chunk):
        sequence, end = chunk.sequence, chunk.start + chunk.length
        slots = [(sequence.pages[place // PAGE_SIZE], place % PAGE_SIZE) for place in range(end)]
        ids = sequence.tokens[chunk.start : end] or [self.last[sequence]]
        first_seen = max(0, chunk.start + 1 - self.window) if self.window else 0
        assert sequence.skipped_pages * PAGE_SIZE <= first_seen
        self.seen["slides"] += sequence.skipped_pages > 0
        # Another sequence may hold a page that is being written only to read those same tokens later in the step.
        for place in range(chunk.start, end, 5):
            for other in self.holders() - {sequence}:
                is_same = other.tokens[: place + 1] == sequence.tokens[: place + 1]
                assert slots[place][0] not in held_pages(other) or is_same
        for place, token in zip(range(chunk.start, end), ids, strict=True):
            if place >= sequence.edited:
                self.cache[slots[place]] = token
        if self.scheduler.state_pools:
            state = self.states[sequence.state] if chunk.start else []
            assert state == [self.cache[slot] for slot in slots[: chunk.start]]
            assert sequence.state % len(self.scheduler.pools) == sequence.rank
            self.states[sequence.state] = state + ids
        self.last[sequence] = next_token([self.cache[slot] for slot in slots[first_seen:]], self.window)
        return self.last[sequence] if chunk.samples else None

    def drain(self):
        for _ in range(6000):
            if not (self.scheduler.sequences or self.in_flight):
                return
            self.step()
        pytest.fail("Some sequences never end.")

    def read(self, page):
        return [self.cache.get((page, row)) for row in range(PAGE_SIZE)]

    def write(self, page, rows):
        self.cache.update(((page, row), value) for row, value in enumerate(rows))

    def add_pages(self, pages):
        """Put rows into the pool by their hashes, if there is room. Returns how many pages were new."""
        pool = self.scheduler.pools[0]
        held = [pool.index[page_hash] for page_hash in pages if page_hash in pool.index]
        new = [page_hash for page_hash in pages if page_hash not in pool.index]
        pool.acquire(held)
        if len(new) > pool.free:
            new = []
        for page_hash in new:
            held.append(pool.allocate())
            self.write(held[-1], pages[page_hash])
            pool.publish(page_hash, held[-1])
        pool.release(held)
        return len(new)

    def edit(self, scope, tokens):
        rows = edited_rows(tokens[: scope.edited], scope)
        hashes = HashChain(Prefix(scope, tokens)).covering(scope.edited)
        self.add_pages({each: rows[n * PAGE_SIZE : (n + 1) * PAGE_SIZE] for n, each in enumerate(hashes)})

    def holders(self):
        running = (chunk.sequence for chunks, _ in self.in_flight for chunk in chunks)
        return {*self.scheduler.sequences.values(), *running}

    def check_pages(self):
        held = {page for sequence in self.holders() for page in held_pages(sequence)}
        assert len(held) == sum(pool.count - pool.free for pool in self.scheduler.pools)
        for sequence in self.holders():
            assert all(page % len(self.scheduler.pools) == sequence.rank for page in sequence.pages)


class Disk:
    """A tier that keeps every page that the pool has published."""

    def __init__(self, machine):
        self.machine, self.pool, self.pages = machine, machine.scheduler.pools[0], {}

    def flush(self):
        while self.pool.unwritten:
            page, _ = self.pool.unwritten.popitem()
            self.pages[self.pool.hashes[page]] = self.machine.read(page)

    def fetch(self, sequence, cached):
        return True

    def is_fetching(self, sequence):
        found = {}
        for page_hash in sequence.chain.reusable(len(sequence.tokens)):
            if page_hash not in self.pages and page_hash not in self.pool.index:
                break
            found[page_hash] = self.pages.get(page_hash)
        self.machine.seen["fetched"] += self.machine.add_pages(found)
        return False

    def end_fetch(self, sequence):
        assert not sequence.pages

    def note_use(self, sequence):
        assert not sequence.steps_in_flight


def request(name, prompt, max_tokens, arrived=0.0):
    return Submit(Key(str(name), 0, 0), prompt, Sampling(0, max_tokens, stop_tokens=frozenset([END])), arrived=arrived)


def pools_of(pages, ranks):
    return [PagePool(pages, rank, ranks) for rank in range(ranks)]


@pytest.mark.parametrize(("lookahead", "stages", "ranks"), [(0, 1, 1), (1, 1, 1), (1, 1, 3), (2, 3, 1), (1, 2, 2)])
def test_every_request_gets_the_tokens_it_would_alone_and_no_page_leaks(lookahead, stages, ranks):
    preemptions = 0
    for seed in range(60 if stages == ranks == 1 else 20):
        rng = random.Random(seed)
        limits = pools_of(rng.randint(2, 20), ranks), rng.randint(40, 200), rng.randint(1, 9), rng.randint(1, 70)
        scheduler = Scheduler(*limits, stages=stages)
        machine, wanted = Machine(scheduler, lookahead), {}
        for number in range(25):
            prompt = rng.choices(range(1, 60), k=rng.randint(1, min(50, scheduler.capacity - 1)))
            submit = request(number, prompt, rng.randint(1, 150), number)
            if seed % 2:
                submit = dataclasses.replace(submit, priority=rng.choice([-1, 0, BACKGROUND]), tenant=rng.choice("ab"))
            wanted[submit.key] = alone(submit, scheduler.capacity)
            assert scheduler.submit(submit) is None
            for _ in range(rng.randint(0, 6)):
                machine.step()
            if rng.random() < 0.2:
                scheduler.abort(key := rng.choice(list(wanted)))
                del wanted[key]
        machine.drain()
        assert {key: (machine.tokens.get(key), machine.finish.get(key)) for key in wanted} == wanted
        assert scheduler.load().cache_tokens_in_use == 0
        preemptions += scheduler.preemptions
    assert preemptions > 20


@pytest.mark.parametrize("seed", range(10))
def test_a_large_request_is_not_starved_by_an_endless_flow_of_small_ones(seed):
    rng = random.Random(seed)
    machine = Machine(scheduler := Scheduler([PagePool(12)], 192, 8, 32), seed % 2)
    large = request("large", [7] * 150, 30, arrived=10.5)
    for step in range(400):
        scheduler.submit(request(step, rng.choices(range(1, 60), k=10), rng.randint(5, 20), arrived=step))
        if step == 10:
            scheduler.submit(large)
        machine.step()
    assert (machine.tokens[large.key], machine.finish[large.key]) == alone(large, 192)


def test_a_resubmitted_request_that_is_already_complete_ends_at_once():
    submit = Submit(Key("a", 0, 1), [1, 2], Sampling(0, 3), generated=[4, 5, 6])
    output = Scheduler([PagePool(4)], 64, 4, 64).submit(submit)
    assert (output.position, output.tokens, output.finish) == (3, [], "length")


@pytest.mark.parametrize("lookahead", [0, 1])
def test_requests_that_share_fork_and_evict_prefixes_get_the_tokens_they_would_alone(lookahead):
    reused = 0
    for seed in range(40):
        rng = random.Random(seed)
        scheduler = Scheduler([PagePool(rng.randint(8, 30))], 128, rng.randint(1, 6), rng.randint(8, 90))
        machine, wanted, histories, sequences = Machine(scheduler, lookahead), {}, [[1]], []
        for number in range(30):
            prompt = rng.choice(histories)[: rng.randint(1, 80)] + rng.choices(range(1, 60), k=rng.choice([0, 0, 30]))
            submit = dataclasses.replace(
                request(number, prompt, rng.randint(1, 40), number), scope=Scope(rng.choice("aab"))
            )
            wanted[submit.key] = alone(submit, scheduler.capacity)
            histories.append(prompt + wanted[submit.key][0])
            scheduler.submit(submit)
            sequences.append(scheduler.sequences[submit.key])
            for _ in range(rng.randint(0, 20)):
                machine.step()
        machine.drain()
        assert {key: (machine.tokens[key], machine.finish[key]) for key in wanted} == wanted
        assert scheduler.load().cache_tokens_in_use == 0
        reused += sum(sequence.cached > 0 for sequence in sequences)
    assert reused > 200


def random_request(rng, number, histories, machine):
    """Often the start of an earlier one, and sometimes on an edit, which may be new or long evicted."""
    scope, tokens = rng.choice(histories)
    prompt = tokens[: rng.randint(max(1, scope.edited), 80)] + rng.choices(range(1, 60), k=rng.choice([0, 0, 30]))
    if rng.random() < 0.2:
        scope = Scope(f"edit {number}", rng.randint(1, min(len(prompt), 70)))
        machine.edit(scope, prompt)
    return dataclasses.replace(request(number, prompt, rng.randint(1, 60), number), scope=scope)


@pytest.mark.parametrize("spills", [False, True])
@pytest.mark.parametrize("slides", [False, True])
@pytest.mark.parametrize("lookahead", [0, 1])
def test_windows_a_spill_and_edits_give_every_request_the_tokens_it_would_get_alone(lookahead, slides, spills):
    seen = Counter()
    for seed in range(15):
        rng = random.Random(seed)
        window = rng.randint(5, 50) if slides else None
        scheduler = Scheduler([PagePool(rng.randint(9, 20))], 140, rng.randint(1, 6), rng.randint(8, 60), window)
        machine = Machine(scheduler, lookahead, window)
        scheduler.tier = Disk(machine) if spills else None
        histories, submits, wanted = [(Scope(), [1])], [], {}
        for number in range(30):
            submit = random_request(rng, number, histories, machine)
            wanted[submit.key] = alone(submit, scheduler.capacity, window)
            histories.append((submit.scope, submit.prompt + wanted[submit.key][0]))
            submits.append(submit)
            assert scheduler.submit(submit) is None
            for _ in range(rng.randint(0, 30)):
                machine.step()
            if rng.random() < 0.1:
                scheduler.abort(key := rng.choice(list(wanted)))
                del wanted[key]
        machine.drain()
        for submit in (submit for submit in submits if submit.key in wanted):
            tokens, finish = machine.tokens.get(submit.key, []), machine.finish[submit.key]
            if finish == "missing":  # Its edit was evicted, perhaps after the reply had begun.
                assert submit.scope.edited and tokens == wanted[submit.key][0][: len(tokens)]
            else:
                assert (tokens, finish) == wanted[submit.key]
            seen["missing" if finish == "missing" else "edits served"] += submit.scope.edited > 0
        assert not any(scheduler.pools[0].ref_counts) and scheduler.load().cache_tokens_in_use == 0
        seen += machine.seen
    assert seen["edits served"] > 50 and seen["copies"] > 50
    assert (seen["slides"] > 100, seen["fetched"] > 50) == (slides, spills)
    assert spills or seen["missing"] > 10


def test_one_token_of_prefill_is_no_decode():
    scheduler = Scheduler([PagePool(8)], 128, 4, 16)
    scheduler.submit(request(0, [1] * 17, 5))
    kinds = []
    for sampled in ([], [[5]], [[5]]):
        [chunk] = scheduler.plan().chunks
        kinds.append((chunk.length, chunk.is_decode))
        scheduler.commit([chunk], sampled)
    assert kinds == [(16, False), (1, False), (1, True)]


def test_the_least_recently_used_prefix_goes_first_and_a_wholly_cached_prompt_still_generates():
    machine = Machine(scheduler := Scheduler([PagePool(8)], 128, 1, 128), 0)

    def cached(token):
        scheduler.submit(submit := request(next(scheduler.numbers), [token] * 48, 1))
        sequence = scheduler.sequences[submit.key]
        machine.step()
        assert machine.tokens[submit.key] == alone(submit, 128)[0]
        return sequence.cached

    assert [cached(token) for token in (1, 2, 1, 3, 4, 2)] == [0, 0, 32, 0, 0, 0]
    assert [cached(token) for token in (4, 5, 4)] == [32, 0, 32]


def test_a_long_prompt_comes_in_small_chunks_only_while_it_would_stall_a_stream():
    scheduler = Scheduler([PagePool(1024)], 8192, 4, 1024)
    scheduler.submit(stream := request(0, [1], 100, 0))
    scheduler.commit(scheduler.plan().chunks, [[5]])
    scheduler.submit(request(1, [2] * 4096, 1, 1))
    assert [chunk.length for chunk in scheduler.plan().chunks] == [1, 160]
    scheduler.abort(stream.key)
    assert [chunk.length for chunk in scheduler.plan().chunks] == [1024]


def test_a_prompts_choices_share_its_hashes_but_not_across_salts():
    scheduler, prompt = Scheduler([PagePool(64)], 200, 8, 64), list(range(100))
    for choice, salt in enumerate("aab"):
        scheduler.submit(Submit(Key("many", choice, 0), prompt, Sampling(0, 9), scope=Scope(salt)))
    first, second, third = (sequence.chain.whole(0, 6) for sequence in scheduler.sequences.values())
    assert second == HashChain(Prefix(Scope("a"), prompt)).whole(0, 6) and second[5] is first[5]
    assert third == HashChain(Prefix(Scope("b"), prompt)).whole(0, 6) != first


def endless(name, prompt_length=20, **fields):
    prompt = random.Random(str(name)).choices(range(1, 60), k=prompt_length)
    return Submit(Key(str(name), 0, 0), prompt, Sampling(0, 60), **fields)


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize(("pages", "slots"), [(200, 6), (20, 64)], ids=["no slot", "no pages"])
def test_a_request_beside_a_batch_is_prefilled_in_as_many_steps_as_alone_and_shares_none(lookahead, pages, slots):
    scheduler = Scheduler([PagePool(pages)], 400, slots, 64)
    machine = Machine(scheduler, lookahead)
    rows = [endless(number, priority=BACKGROUND) for number in range(30)]
    for row in rows:
        scheduler.submit(row)
    for _ in range(8):
        machine.step()
    assert scheduler.load().waiting > 10
    scheduler.submit(urgent := endless("urgent", 150, arrived=9))
    steps = []
    run = machine.run
    machine.run = lambda chunk: steps[-1].append(chunk.sequence.key.request) or run(chunk)
    for _ in range(3 + lookahead):
        steps.append([])
        machine.step()
    assert steps[lookahead:] == [["urgent"]] * 3
    while scheduler.sequences or machine.in_flight:
        machine.step()
    assert all(len(machine.tokens[submit.key]) == 60 for submit in [urgent, *rows])


def test_a_batch_goes_on_under_endless_prefill():
    scheduler = Scheduler([PagePool(200)], 400, 8, 32)
    machine = Machine(scheduler, 0)
    scheduler.submit(row := endless("row", 100, priority=BACKGROUND))
    machine.step()
    for number in range(16 * 64):
        if len(scheduler.waiting) < 2:
            scheduler.submit(request(number, endless(number, 100).prompt, 1))
        machine.step()
    assert machine.finish[row.key] == "length"


def test_the_least_urgent_is_preempted_however_old():
    scheduler = Scheduler([PagePool(8)], 400, 8, 64)
    machine = Machine(scheduler, 0)
    scheduler.submit(endless("old", priority=3))
    machine.step()
    scheduler.submit(young := endless("young", arrived=9))
    while not scheduler.preemptions:
        machine.step()
    assert list(scheduler.running) == [young.key]


def of_prompt(name, prompt):
    return Submit(Key(str(name), 0, 0), prompt, Sampling(0, 100))


def test_a_pipeline_has_a_step_of_equal_size_for_each_stage():
    machine = Machine(scheduler := Scheduler([PagePool(200)], 400, 16, 256, stages=3), 2)
    for number in range(12):
        scheduler.submit(of_prompt(number, [number + 1] * 5))
    for _ in range(10):
        machine.step()
    scheduler.commit(*machine.in_flight.popleft())
    sizes = [len(chunks) for chunks, _ in machine.in_flight]
    assert sizes + [len(scheduler.plan().chunks) for _ in range(3)] == [4, 4, 4, 0]


def test_a_long_prompts_chunks_follow_each_other_into_a_pipeline():
    scheduler = Scheduler([PagePool(200)], 4000, 4, 4000, stages=2)
    scheduler.submit(of_prompt("long", [7] * 2400))
    assert [(chunk.start, chunk.length) for _ in range(3) for chunk in scheduler.plan().chunks] == [
        (0, 300), (300, 300), (600, 300),
    ]  # fmt: skip


def test_a_sequence_goes_to_the_rank_with_its_prefix_until_that_is_far_busier():
    machine = Machine(scheduler := Scheduler(pools_of(200, 2), 400, 32, 512), 0)

    def rank_of(name, prompt):
        scheduler.submit(submit := of_prompt(name, prompt))
        machine.step()
        return scheduler.running[submit.key].rank

    assert [rank_of(number, [number + 1] * 100) for number in range(4)] == [0, 1, 1, 0]  # The first has grown most.
    ranks = [rank_of(f"again {number}", [2] * 100) for number in range(8)]
    assert ranks[:3] == [1, 1, 1] and 0 in ranks


def test_a_step_of_a_batchs_rows_alone_is_as_short_as_one_beside_streams():
    scheduler = Scheduler([PagePool(200)], 2000, 4, 1024)
    scheduler.submit(dataclasses.replace(of_prompt("row", [7] * 1000), priority=BACKGROUND))
    assert [chunk.length for chunk in scheduler.plan().chunks] == [160]


@pytest.mark.parametrize(("lookahead", "stages", "ranks"), [(0, 1, 1), (1, 1, 1), (1, 1, 2), (2, 3, 1)])
def test_a_hit_starts_from_the_state_of_its_own_tokens_and_no_state_leaks(lookahead, stages, ranks):
    hits = ragged = preemptions = 0
    for seed in range(12):
        rng = random.Random(seed)
        limits = pools_of(rng.randint(14, 60), ranks), 220, rng.randint(1, 6), rng.randint(10, 200)
        scheduler = Scheduler(*limits, stages=stages, state_pools=pools_of(rng.randint(1, 12), ranks))
        machine, wanted, texts, sequences = Machine(scheduler, lookahead), {}, [[]], []
        for number in range(25):
            earlier = rng.choice(texts[-4:])
            prompt = earlier[: rng.choice([len(earlier), rng.randint(0, 200)])]
            prompt = prompt[:150] + rng.choices(range(1, 60), k=rng.choice([1, 3, 60]))
            submit = request(number, prompt, rng.randint(1, 40), number)
            submit = dataclasses.replace(submit, priority=rng.choice([-1, 0, 0, BACKGROUND]))
            wanted[submit.key] = alone(submit, scheduler.capacity)
            texts.append(prompt + wanted[submit.key][0])
            scheduler.submit(submit)
            sequences.append(scheduler.sequences[submit.key])
            for _ in range(rng.choice([0, 3, 40])):
                machine.step()
            if rng.random() < 0.2:
                scheduler.abort(key := rng.choice(list(wanted)))
                del wanted[key]
        machine.drain()
        assert {key: (machine.tokens.get(key), machine.finish.get(key)) for key in wanted} == wanted
        assert all(pool.free == pool.count for pool in scheduler.pools + scheduler.state_pools)
        hits += sum(bool(sequence.cached) for sequence in sequences)
        ragged += machine.seen["copies"]
        preemptions += scheduler.preemptions
    assert min(hits, 4 * ragged, 10 * preemptions) > 30


def cached_with_snapshots(*rounds, states=32):
    """Run each round's prompts together, and return how many tokens each one reused."""
    machine = Machine(scheduler := Scheduler([PagePool(400)], 1000, 8, 2000, state_pools=[PagePool(states)]), 0)
    sequences = []
    for prompts in rounds:
        for prompt in prompts:
            scheduler.submit(submit := request(len(sequences), prompt, 1, len(sequences)))
            sequences.append(scheduler.sequences[submit.key])
        while scheduler.sequences:
            machine.step()
    return [sequence.cached for sequence in sequences]


def test_the_next_turn_reuses_a_conversation_even_if_the_template_rewrites_its_end():
    first = list(range(1, 301))
    assert cached_with_snapshots([first], [[*first, 7, 7]], [[*first[:-3], 7, 7, 7, 7]]) == [0, 300, 288]


def test_choices_that_arrive_together_wait_for_the_first_one_s_snapshot():
    assert cached_with_snapshots([list(range(1, 301))] * 3) == [0, 288, 288]


def test_prompts_that_part_get_a_snapshot_where_they_part():
    prompts = [[*range(1, 201), *[end] * 100] for end in (1, 2, 3, 4)]
    assert cached_with_snapshots(prompts) == [0, 0, 192, 192]


def test_the_turns_of_a_busy_conversation_do_not_push_out_the_snapshot_of_a_quiet_one():
    quiet, busy = [1] * 100, [[[2] * length] for length in range(100, 900, 50)]
    cached = cached_with_snapshots([quiet], *busy, [[*quiet, 3]], states=6)
    assert cached[2:-1] == list(range(100, 850, 50)) and cached[-1] == 80
