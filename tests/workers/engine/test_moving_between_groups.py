"""Requests that are moved at random between two crowded groups, which share their tiers."""

import dataclasses
import itertools
import random

import pytest
from engines import open_rank, outputs_of, set_draft_lengths

from latentserve.workers.engine import rolling_snapshots, write_through
from latentserve.workers.protocol.messages import Abort, Key, Sampling, Submit
from latentserve.workers.tiers.host import HostTier
from latentserve.workers.tiers.node_cache import NodeCache

pytestmark = pytest.mark.slow


def draws(outputs):
    return [pair for output in outputs for pair in zip(output.tokens, output.scores, strict=True)]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("model", ["v3", "glm5-next", "v4"])
def test_every_token_and_its_probability_are_those_of_a_group_with_no_cache(checkpoint, monkeypatch, model, overlap):
    monkeypatch.setattr(rolling_snapshots, "SHARE_ON_CPUS", 1e9)
    monkeypatch.setattr(write_through, "INTERVAL", 0)
    draw = random.Random(overlap)
    alone = open_rank(checkpoint(model), enable_prefix_caching=False).engine
    submits, expected, history = {}, {}, []
    for name in "abcdef":  # Each prompt parts from the previous reply, where a rolling snapshot may have seen drafts.
        prompt = history[: draw.choice([0, 64, 96, 130])] + draw.choices(range(3, 200), k=draw.randrange(2, 40))
        submit = Submit(Key(name, 0, 0), prompt, Sampling(7, 100, logprobs=0))
        expected[name] = draws(*outputs_of(alone, [submit]))
        history = prompt + [token for token, _ in expected[name]]
        drafts = tuple(token + (draw.random() < 0.15) for token in history[len(prompt) :])
        submits[name] = dataclasses.replace(submit, sampling=Sampling(7, 100, logprobs=0, prediction=drafts))

    store = NodeCache(HostTier(1 << 28))
    options = {"cache_tokens": 480, "max_num_seqs": 3, "speculate": "ngram", "max_num_batched_tokens": 64}
    engines = [set_draft_lengths(open_rank(checkpoint(model), page_store=store, **options).engine) for _ in range(2)]
    replies, places, attempts = {name: [] for name in submits}, {}, itertools.count()
    for engine in engines:
        engine.overlap = overlap
    while unfinished := [name for name in submits if len(replies[name]) < len(expected[name])]:
        name = draw.choice(unfinished)
        if name not in places or draw.random() < 0.3:
            engine = draw.choice(engines)
            if name in places:
                left, key = places[name]
                left.inbox.put([Abort(key)])
                left.tiers.writer.thread.submit(bool).result()  # Otherwise a hit would depend on that thread's turn.
                engine = engines[left is engines[0]]
            engine, key = places[name] = engine, Key(name, 0, next(attempts))
            generated = [token for token, _ in replies[name]]
            engine.inbox.put([dataclasses.replace(submits[name], key=key, generated=generated)])
        for engine in engines:
            engine.transfers.wake()
            for output in engine.turn():
                if output.key == places[output.key.request][1]:
                    replies[output.key.request] += draws([output])

    for name, reply in replies.items():
        assert [token for token, _ in reply] == [token for token, _ in expected[name]]
        logprobs = [[score.logprob for _, score in each] for each in (reply, expected[name])]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    assert all(engine.load().host_hit_tokens for engine in engines)
