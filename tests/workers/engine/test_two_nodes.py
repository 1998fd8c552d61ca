"""Seeded replies of two groups on two nodes, whose caches talk over real sockets."""

import dataclasses
import random

import pytest
from engines import flush, generate, open_rank, outputs_of

from latentserve.workers.engine import rolling_snapshots, write_through
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.tiers.client import ClusterCache
from latentserve.workers.tiers.host import HostTier
from latentserve.workers.tiers.node_cache import NodeCache
from latentserve.workers.tiers.server import CacheServer

pytestmark = pytest.mark.parametrize("model", ["v3", "glm5-next", "v4"])
AGENTS, TURNS = 6, 3


@pytest.fixture
def stores():
    addresses = {node: CacheServer(NodeCache(HostTier(1 << 28)), "127.0.0.1").address for node in "ab"}
    stores = [ClusterCache(node) for node in addresses]
    for store in stores:
        store.use(addresses)
    yield stores
    for link in (link for store in stores for link in store.links.values()):
        link.close()


def request(seed, prompt, tokens):
    return Submit(Key(str(seed), 0, 0), prompt, Sampling(seed, tokens))


def words(seed, count):
    return random.Random(seed).choices(range(3, 200), k=count)


def test_replies_go_on_unchanged_from_their_second_copies_when_their_node_is_lost(
    checkpoint, stores, monkeypatch, model
):
    monkeypatch.setattr(rolling_snapshots, "SHARE_ON_CPUS", 1e9)
    monkeypatch.setattr(write_through, "INTERVAL", 0)
    submits = [request(seed, words(seed, 140 + 9 * seed), 50) for seed in range(2)]
    expected = generate(open_rank(checkpoint(model), cache_tokens=1024).engine, submits)
    doomed, heir = (open_rank(checkpoint(model), cache_tokens=1024, page_store=store).engine for store in stores)
    doomed.inbox.put(submits)
    sent = {submit.key: [] for submit in submits}
    while min(map(len, sent.values())) < 40:
        for output in doomed.turn():
            sent[output.key] += output.tokens
    doomed.tiers.writer.thread.submit(bool).result()
    stores[1].links["a"].close()
    rests = generate(heir, [dataclasses.replace(submit, generated=sent[submit.key]) for submit in submits])
    assert [sent[submit.key] + rest for submit, rest in zip(submits, rests, strict=True)] == expected
    assert heir.load().host_hit_tokens >= 128 + 144 and heir.load().remote_hit_tokens == 0


def test_agents_that_outgrow_the_groups_caches_get_the_replies_that_no_cache_gives(checkpoint, stores, model):
    plain = open_rank(checkpoint(model), cache_tokens=2048, enable_prefix_caching=False).engine
    groups = [open_rank(checkpoint(model), cache_tokens=256, max_num_seqs=2, page_store=each).engine for each in stores]
    contexts = [words(agent, 90 + agent) for agent in range(AGENTS)]
    for turn in range(TURNS):
        submits = [request(agent, context + words(turn, 40), 4) for agent, context in enumerate(contexts)]
        group = groups[turn % 2]
        found = outputs_of(group, submits)
        flush(group)
        replies = [[token for output in outputs for token in output.tokens] for outputs in found]
        assert replies == generate(plain, submits)
        for outputs, context in zip(found, contexts, strict=True):
            assert not turn or outputs[0].opening.cached >= len(context) - 32
        contexts = [submit.prompt + reply for submit, reply in zip(submits, replies, strict=True)]
