"""Engines that share their tiers, as groups share their nodes' caches."""

import dataclasses
import random
import shutil
import threading

import pytest
import torch
from engines import call_from_thread, flush, generate, open_rank, outputs_of, scored, set_draft_lengths
from groups import open_group
from safetensors.torch import save

from latentserve.workers.engine import prefetching, rolling_snapshots, tiers
from latentserve.workers.engine.fetching import Fetch
from latentserve.workers.kv_cache.pages import HashChain
from latentserve.workers.protocol.messages import Abort, Key, Prefix, Sampling, Scope, Submit
from latentserve.workers.tiers.host import ENTRY_BYTES, HostTier
from latentserve.workers.tiers.node_cache import NodeCache

PROMPT = list(range(100))
LIMITS = {"cache_tokens": 1024, "max_num_seqs": 4}


@pytest.fixture
def store():
    return NodeCache(HostTier(1 << 28))


@pytest.fixture
def start(checkpoint, store):
    return lambda model="v3", **options: open_rank(checkpoint(model), page_store=store, **LIMITS | options)


def use(engine, prompt=PROMPT, **fields):
    cached, _ = scored(engine, prompt, **fields)
    flush(engine)
    return cached


def test_salts_weights_and_dtypes_stay_apart_and_a_copy_of_the_weights_hits(start, checkpoint, store, tmp_path):
    assert [use(start().engine, scope=Scope(salt)) for salt in ("", "y", "")] == [0, 0, 96]
    assert use(open_rank(shutil.copytree(checkpoint("v3"), tmp_path / "copy"), page_store=store).engine) == 96
    for other in {"model": "v2"}, {"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8"}:
        assert use(start(**other).engine) == 0


def test_hits_are_counted_by_tier_and_recomputing_can_be_asked_for(start):
    use(start().engine)
    assert use(start().engine, recompute=True) == 0
    engine = start().engine
    assert [use(engine), use(engine, PROMPT[:50])] == [96, 48]
    load = engine.load()
    assert (load.host_hit_tokens, load.device_hit_tokens, load.fetched_tokens, load.prefill_tokens) == (96, 48, 96, 6)


def test_without_prefix_caching_nothing_is_written_or_fetched(start, store):
    assert (use(start(enable_prefix_caching=False).engine), store.host.held) == (0, 0)
    use(start().engine)
    assert use(start(enable_prefix_caching=False).engine) == 0


@pytest.mark.parametrize(
    ("model", "options", "split"),
    [
        ("v3", {"speculate": "mtp"}, {"pipeline_parallel": 2}),
        ("glm5-next", {"speculate": "mtp"}, {"tensor_parallel": 2}),
        ("v4", {"speculate": "ngram"}, {"tensor_parallel": 2, "data_parallel_attention": True}),
    ],
)
def test_a_reply_goes_on_unchanged_in_another_group_from_near_its_end(
    checkpoint, predicting, store, monkeypatch, model, options, split
):
    monkeypatch.setattr(rolling_snapshots, "SHARE_ON_CPUS", 1e9)
    folder = predicting(model) if options["speculate"] == "mtp" else checkpoint(model)
    submit = Submit(Key("a", 0, 0), random.Random(0).choices(range(3, 200), k=45), Sampling(7, 110))
    [whole] = generate(open_rank(folder, **LIMITS).engine, [submit])
    drafts = tuple(token + (place % 7 == 6) for place, token in enumerate(whole))
    submit = dataclasses.replace(submit, sampling=Sampling(7, 110, prediction=drafts))
    doomed = set_draft_lengths(open_rank(folder, page_store=store, **LIMITS | options).engine, (5, 3, 2))
    doomed.inbox.put([submit])
    tokens = []
    while len(tokens) < 95:
        tokens += [token for output in doomed.turn() for token in output.tokens]
    flush(doomed)
    sizes = [len(sealed.value) for sealed in store.host.entries.values()]
    assert sizes.count(doomed.transfers.page_bytes[1]) <= 2  # The prompt's snapshot, and one that rolls.
    with open_group(folder, 2, page_store=store, **LIMITS | options | split) as [leader, _]:
        [rest] = generate(leader.engine, [dataclasses.replace(submit, generated=tokens)])
        flush(leader.engine)
    assert tokens + rest == whole
    assert leader.engine.load().prefill_tokens <= 48


def test_an_edit_outlives_its_rank(start):
    rank = start()
    body = save({"kv": torch.ones(1, 3, 70, 48), "tokens": torch.tensor(PROMPT[:70])})
    call_from_thread(rank.engine, rank.editor.store, Prefix(Scope("edit", 70), []), body, 0)
    heir = scored(start().engine, PROMPT, scope=Scope("edit", 70))
    assert heir[0] == 70 and heir == scored(rank.engine, PROMPT, scope=Scope("edit", 70), recompute=True)


def test_a_stuck_fetch_holds_up_nobody_and_gives_way_or_is_cancelled(start, store, monkeypatch):
    use(start().engine)
    engine, answers, get = start().engine, threading.Event(), store.get
    monkeypatch.setattr(store, "get", lambda keys: answers.wait(60) and get(keys))
    monkeypatch.setattr(tiers, "GRACE_SECONDS", 60)
    stuck, other = (Submit(Key(str(n), 0, 0), each, Sampling(0, 2)) for n, each in enumerate([PROMPT, [5] * 40]))
    outputs = engine.handle([stuck, other])
    while not any(output.finish for output in outputs):
        outputs += engine.turn()
    assert {output.key for output in outputs} == {other.key}
    assert (engine.load().running, engine.load().waiting) == (1, 0)
    engine.handle([Abort(stuck.key)])
    assert not (engine.busy or engine.tiers.fetches or engine.scheduler.managers[0].promised)
    monkeypatch.setattr(tiers, "GRACE_SECONDS", 0)
    [outputs] = outputs_of(engine, [stuck])
    answers.set()
    assert (outputs[0].opening.cached, engine.load().cache_tokens_in_use) == (0, 0)


@pytest.mark.parametrize(("free", "pages"), [(8, [6]), (2, [2, 2, 2]), (1, [1] * 6)])
def test_a_fetch_imports_a_piece_for_each_free_reader_between_two_steps(start, monkeypatch, free, pages):
    use(start().engine)
    engine, imported = start().engine, []
    engine.tiers.source.readers = readers = threading.Semaphore(free)
    hashes = HashChain(Prefix(Scope(), PROMPT)).reusable(len(PROMPT))
    fetch = Fetch(engine.tiers.source, engine.transfers.pools[0], hashes, piece_bytes=1)

    def between_steps(call):
        before = fetch.pages_held
        with torch.inference_mode():
            has_room = call()
        imported.append(fetch.pages_held - before)
        return has_room

    monkeypatch.setattr(engine.transfers, "call_between_steps", between_steps)
    fetch.load_all()
    assert (imported, fetch.tokens) == (pages, {"host": 96})
    assert all(readers.acquire(blocking=False) for _ in range(free))


def test_pages_that_the_tiers_lost_are_written_again_when_their_prefix_is_used(start, store):
    engine = start().engine
    use(engine)
    store.discard(list(store.host.entries)[:3])
    assert [use(engine), use(start().engine)] == [96, 96]


def test_a_conversation_that_returns_outlasts_a_later_prompt(checkpoint):
    engine = open_rank(checkpoint("v3"), cache_tokens=256).engine
    counts = [use(engine, returns=True), use(engine, [7] * 100), use(engine, [8] * 100), use(engine)]
    assert counts == [0, 0, 0, 96]


def test_a_transfer_that_fails_costs_its_pages_and_not_the_group(start, monkeypatch, caplog):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError("no room")

    use(start().engine)
    rank = start()
    for name in ("_import", "_export"):
        monkeypatch.setattr(rank.runner.cache, name, out_of_memory)
    assert use(rank.engine) == 0
    with pytest.raises(torch.OutOfMemoryError):
        call_from_thread(rank.engine, rank.editor.retrieve, Prefix(Scope(), PROMPT), 0)
    assert (use(rank.engine), rank.engine.load().cache_tokens_in_use) == (96, 0)
    assert "could not be loaded" in caplog.text and "could not be written" in caplog.text


@pytest.mark.parametrize("room", [0, 4])
def test_a_prefix_larger_than_the_host_tier_keeps_its_start_there_and_is_not_written_at_every_use(
    start, store, monkeypatch, room
):
    engine, put, written = start().engine, store.put, []
    store.host.resize(room * (engine.transfers.page_bytes[0] + ENTRY_BYTES))
    use(engine)
    monkeypatch.setattr(store, "put", lambda items, **options: written.extend(items) or put(items, **options))
    assert (use(engine), len(written)) == (96, 0)
    assert use(start().engine) == 16 * room


def test_a_prefetch_whose_prompt_is_still_queued_elsewhere_asks_ever_less_often(start, monkeypatch):
    prefetch = prefetching.Prefetch(start().engine.tiers.source, Submit(Key("a", 0, 0), PROMPT, Sampling(0, 2)))
    pauses = []

    def wait(seconds):
        pauses.append(seconds)
        if sum(pauses) > 10:
            prefetch.cancelled.set()

    monkeypatch.setattr(prefetch.cancelled, "wait", wait)
    prefetch.follow()
    assert len(pauses) < 50 and pauses[0] < 0.03 and max(pauses) == prefetching.MAX_POLL_SECONDS
