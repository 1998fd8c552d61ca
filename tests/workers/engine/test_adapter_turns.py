"""Requests with adapters, in one engine. peft gives the expected replies."""

import itertools

import pytest
import tiny
import tiny_adapters
from adapting import offer
from engines import flush, generate, open_rank, outputs_of

from latentserve.workers.engine.adapter_turns import TURN_STEPS
from latentserve.workers.protocol.messages import Abort, Key, Sampling, Scope, Submit
from latentserve.workers.tiers.host import HostTier
from latentserve.workers.tiers.node_cache import NodeCache

PROMPT = list(range(3, 43))


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    """Each one's folder, and the start of peft's greedy reply."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(3)]
    models = [tiny_adapters.write(checkpoint("llama"), folder, seed) for seed, folder in enumerate(folders)]
    return {folder: tiny.greedy(model, PROMPT, 8) for folder, model in zip(folders, models, strict=True)}


def request(name, digest, tokens=8):
    return Submit(Key(str(name), 0, 0), PROMPT, Sampling(0, tokens, temperature=0), scope=Scope(adapter=digest))


def test_more_adapters_than_slots_take_turns_and_hold_up_no_request_for_the_base(checkpoint, adapters):
    rank = open_rank(checkpoint("llama"), enable_lora=True, max_loras=1)
    digests = [offer([rank], folder) for folder in adapters]
    submits = [request(number, digest, 4 * TURN_STEPS) for number, digest in enumerate([*digests, ""])]
    rank.engine.handle(submits)
    steps = []
    while rank.engine.busy:
        steps.append({output.key: output.tokens for output in rank.engine.step()})

    for submit, expected in zip(submits, adapters.values(), strict=False):
        assert [token for step in steps for token in step.get(submit.key, [])][:8] == expected
        turns = [-1] + [number for number, step in enumerate(steps) if submit.key in step]
        assert max(later - earlier for earlier, later in itertools.pairwise(turns)) <= 2 * TURN_STEPS + 1
    base = [number for number, step in enumerate(steps) if submits[-1].key in step]
    assert base == list(range(base[0], base[0] + 4 * TURN_STEPS))
    assert max(map(len, steps)) == 2


def test_pages_are_reused_only_with_the_same_adapter_in_any_tier(checkpoint, adapters):
    tiers = NodeCache(HostTier(1 << 24), None)
    first, second, third = adapters

    def cached(rank, folder):
        [outputs] = outputs_of(rank.engine, [request("one", offer([rank], folder) if folder else "")])
        assert not folder or [token for output in outputs for token in output.tokens] == adapters[folder]
        flush(rank.engine)
        return outputs[0].opening.cached

    rank = open_rank(checkpoint("llama"), page_store=tiers, enable_lora=True)
    assert [cached(rank, folder) for folder in (None, first, second, first)] == [0, 0, 0, 32]
    rebuilt = open_rank(checkpoint("llama"), page_store=tiers, enable_lora=True)
    assert [cached(rebuilt, folder) for folder in (third, second)] == [0, 32]


def test_an_adapter_stays_until_its_requests_end_and_is_never_replaced_by_the_base(checkpoint, adapters):
    rank = open_rank(checkpoint("llama"), enable_lora=True)
    digest = offer([rank], next(iter(adapters)))
    running = request("running", digest)
    rank.engine.handle([running])
    rank.engine.step()
    assert rank.adapter_loader.withdraw(digest) is None
    rank.engine.handle([Abort(running.key)])
    rank.adapter_loader.remove(rank.adapter_loader.withdraw(digest))

    [[late]] = outputs_of(rank.engine, [request("late", digest)])
    assert (late.tokens, late.finish) == ([], "error") and "unloaded or replaced" in late.error
    assert generate(rank.engine, [request("base", "")]) == [tiny.greedy(tiny.oracle(checkpoint("llama")), PROMPT, 8)]
