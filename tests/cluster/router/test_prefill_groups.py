"""Hand-overs from prefill groups: first between scripted groups, and then between real engines that share a cache."""

import dataclasses
import random
import time

import pytest
import tiny
import torch.distributed as dist
from engines import PLAIN, open_rank, outputs_of

from latentserve.cluster.cli.preflight import check_model
from latentserve.cluster.router import placement, prefill
from latentserve.cluster.router.affinity import Prefixes
from latentserve.cluster.router.dispatch import Dispatcher
from latentserve.cluster.router.replicas import Replica
from latentserve.cluster.settings.sources import gather
from latentserve.workers.protocol.messages import (
    BACKGROUND,
    Abort,
    Commands,
    Key,
    Load,
    Output,
    Sampling,
    Scope,
    Submit,
)
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.protocol.tasks import Mailbox
from latentserve.workers.rank import Rank, RankContext
from latentserve.workers.tiers.host import HostTier
from latentserve.workers.tiers.node_cache import NodeCache

LONG = random.Random(0).choices(range(5, 250), k=400)


class Router:
    def __init__(self, prefill_longest=4096, slots=8):
        self.dispatcher, self.inbox = Dispatcher(100), Mailbox()
        self.dispatcher.inboxes.add(self.inbox)
        self.dispatcher.prefill.threshold = 256
        self.dispatcher.prefill.enlist("prefill")
        self.decode = Replica(4096, slots, Prefixes(4096), name="decode")
        self.prefill = Replica(prefill_longest, slots, Prefixes(4096), name="prefill")
        self.dispatcher.add(self.decode)
        self.dispatcher.add(self.prefill)

    def submit(self, name, prompt, sampling=None, **fields):
        self.dispatcher.handle(self.inbox, [Submit(Key(name, 0, 0), prompt, sampling or Sampling(0, 999), **fields)])

    def answer(self, replica, submit, tokens, finish=None, position=0, busy=0.0):
        self.dispatcher.deliver(replica, [Output(submit.key, position, tokens, finish)], Load(busy_seconds=busy))

    @property
    def tally(self):
        return dataclasses.astuple(self.dispatcher.prefill.tallies["prefill"])


def taken(replica):
    commands, replica.commands.items = replica.commands.items, []
    return commands


def submits(replica):
    return [command for command in taken(replica) if isinstance(command, Submit)]


def test_a_long_prompt_streams_from_the_prefill_group_until_its_pages_arrive_and_its_next_turn_stays():
    router = Router()
    router.submit("first", LONG)
    [prefetch], [running] = taken(router.decode), taken(router.prefill)
    assert (prefetch.prefetch, running.prefetch) == (True, False)
    router.answer(router.prefill, running, [7])
    router.answer(router.decode, prefetch, [], position=192)
    router.answer(router.prefill, running, [8], position=1)
    assert [output.tokens for output in router.inbox.items] == [[7], [8]] and not taken(router.decode)
    router.answer(router.decode, prefetch, [], "stop", position=384)
    [moved] = submits(router.decode)
    assert (moved.generated, taken(router.prefill), router.tally) == ([7, 8], [Abort(running.key)], (1, 0))
    router.answer(router.prefill, running, [9], position=2)
    router.answer(router.decode, moved, [9] * 400, "stop", position=2)
    assert [output.position for output in router.inbox.items] == [0, 1, 2]
    router.submit("next", LONG + [7, 8] + [9] * 400 + [1] * 100)
    assert [each.prefetch for each in taken(router.decode)] == [False] and not taken(router.prefill)
    router.submit("scored", LONG, Sampling(0, 9, score_prompt=True))
    assert len(taken(router.prefill)) == 1


@pytest.mark.parametrize(("prompt", "scope"), [(LONG[:255], Scope()), (LONG, Scope("handle", 9)), (LONG * 2, Scope())])
def test_a_prompt_that_is_short_or_edited_or_too_long_for_the_prefill_group_stays_where_it_decodes(prompt, scope):
    router = Router(prefill_longest=512)
    router.submit("a", prompt, scope=scope)
    assert [each.prefetch for each in taken(router.decode)] == [False] and not taken(router.prefill)


def test_a_prefix_that_is_still_being_computed_does_not_count_as_cached():
    router = Router()
    router.submit("a", LONG)
    router.submit("b", [*LONG, 1])
    assert len(taken(router.prefill)) == 2


def test_a_reply_outgrows_a_prefill_groups_smaller_cache():
    router = Router(prefill_longest=402)
    router.submit("a", LONG)
    router.answer(router.prefill, *taken(router.prefill), [7, 8], "length")
    assert [output.finish for output in router.inbox.items] == [None] and submits(router.decode)[1].generated == [7, 8]


def test_a_transfer_is_given_up_only_when_it_stops_progressing():
    router = Router()
    router.submit("a", LONG)
    [prefetch], [running] = taken(router.decode), taken(router.prefill)
    for position, busy in enumerate([50, 51.5, 53]):
        router.answer(router.prefill, running, [7], position=position, busy=busy)
        router.answer(router.decode, prefetch, [], position=16 * position)
    assert router.tally == (0, 0)
    router.answer(router.prefill, running, [7], position=3, busy=55.5)
    assert router.tally == (1, 1) and submits(router.decode)[0].generated == [7] * 4


@pytest.mark.parametrize("ending", ["abort", "stop", "displaced"])
def test_a_request_that_leaves_during_its_hand_over_strands_nothing(ending):
    router = Router(slots=1)
    router.submit("a", LONG, priority=BACKGROUND)
    [prefetch], [running] = taken(router.decode), taken(router.prefill)
    if ending == "abort":
        router.dispatcher.handle(router.inbox, [Abort(Key("a", 0, 0))])
    elif ending == "stop":
        router.answer(router.prefill, running, [1], "stop")
    else:
        router.submit("urgent", [1, 2])
    assert Abort(prefetch.key) in taken(router.decode) and taken(router.prefill) == [Abort(running.key)]
    assert not (router.prefill.requests or router.prefill.backlog.tokens or router.dispatcher.prefill.hand_overs)
    assert router.decode.load == (ending == "displaced")


@pytest.mark.parametrize(("longest", "stands_in"), [(4096, True), (512, False)])
def test_a_prefill_group_that_is_large_enough_decodes_until_a_decode_group_is_back(longest, stands_in):
    router = Router(longest)
    router.dispatcher.remove(router.decode, crashed=True)
    router.submit("a", [1, 2])
    assert len(taken(router.prefill)) == stands_in
    router.dispatcher.add(router.decode)
    assert len(taken(router.prefill)) == stands_in and len(submits(router.decode)) == 1
    assert (router.dispatcher.replicas, router.prefill.load) == ([router.decode], 0)


class Engines(Router):
    def __init__(self, folder, shared=True):
        super().__init__()
        options = Options(model=str(folder), cache_tokens=4096, max_num_batched_tokens=128, max_num_seqs=8, **PLAIN)
        stores = [NodeCache(HostTier(1 << 28)) for _ in range(2)]
        self.engines = {
            replica: Rank.load(RankContext(dist.HashStore(), cores=1, page_store=store), options).engine
            for replica, store in [(self.prefill, stores[0]), (self.decode, stores[not shared])]
        }

    def run(self, until):
        deadline = time.monotonic() + 60
        while not until():
            assert time.monotonic() < deadline
            for replica, engine in self.engines.items():
                engine.inbox.put(Commands.pack(taken(replica)).unpack())
                self.dispatcher.deliver(replica, engine.turn(), engine.load())
            time.sleep(0.004)  # A step of so small a model would otherwise outrun any transfer.

    def kill(self, replica):
        del self.engines[replica]
        self.dispatcher.remove(replica, crashed=True)


def requests():
    plain = Sampling(1, 60, logprobs=2)
    grammar = Sampling(2, 60, grammar="start: /([a-f]{3} ){30}/", stop_tokens=frozenset([1]))
    return [
        *(Submit(Key("two", choice, 0), LONG, plain) for choice in range(2)),
        Submit(Key("grammar", 0, 0), LONG[::-1], grammar, priority=BACKGROUND),
        Submit(Key("scored", 0, 0), LONG[7:], Sampling(3, 60, logprobs=0, score_prompt=True)),
    ]


def reply(outputs):
    scores = outputs[0].opening.scores + [score for output in outputs for score in output.scores or []]
    return [token for output in outputs for token in output.tokens], [score.logprob for score in scores]


@pytest.mark.parametrize(
    ("model", "fault"),
    [("v3", None), ("glm5-next", None), ("v4", None), ("v3", "transfer"), ("glm5-next", "prefill"), ("v4", "decode")],
)
def test_replies_and_logprobs_are_those_of_one_group_whatever_fails(checkpoint, monkeypatch, model, fault):
    expected = outputs_of(open_rank(checkpoint(model), cache_tokens=4096).engine, requests())
    router = Engines(checkpoint(model), shared=fault != "transfer")
    monkeypatch.setattr(prefill, "PATIENCE_SECONDS", 0 if fault == "transfer" else 60)
    router.dispatcher.handle(router.inbox, requests())
    if fault in ("prefill", "decode"):
        router.run(until=lambda: router.inbox.items)
        router.kill(getattr(router, fault))
    router.run(until=lambda: not router.dispatcher.requests)
    for submit, alone in zip(requests(), expected, strict=True):
        outputs = [output for output in router.inbox.items if output.key == submit.key]
        (tokens, scores), (wanted_tokens, wanted_scores) = reply(outputs), reply(alone)
        assert tokens == wanted_tokens and scores == pytest.approx(wanted_scores, abs=1e-4)
        assert outputs[0].opening.cached == 0 or submit.key.choice or fault in ("prefill", "decode")
    if not fault:
        assert router.tally == (4, 0) and router.decode.report.prefill_tokens < len(LONG)
    if fault == "transfer":
        assert router.tally == (4, 4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"prefill_tensor_parallel": 2}, "--prefill-tensor-parallel needs --prefill-groups"),
        ({"prefill_groups": 1, "host_cache_gb": 0}, "--prefill-groups does not work with --host-cache-gb 0"),
        ({"prefill_groups": 1, "disable_radix_cache": True}, "caching does not work with --prefill-groups"),
        ({"disaggregation_mode": "prefill"}, "give it --prefill-groups N"),
        ({"hicache_size": 100}, "with --host-cache-gb"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(flags, message):
    with pytest.raises(StartupError, match=message):
        gather(flags)


def test_a_split_that_cannot_run_or_that_lays_out_pages_differently_is_refused(checkpoint, tmp_path):
    def check(folder, stages):
        check_model(gather({"model": str(folder), "prefill_groups": 1, "prefill_pipeline_parallel": stages}), False)

    check(checkpoint("v3"), 3)
    with pytest.raises(StartupError, match="--prefill-pipeline-parallel is 4, but the model has 3 layers"):
        check(checkpoint("v3"), 4)
    with pytest.raises(StartupError, match="share pages within a stage"):
        check(tiny.write("v4", tmp_path, compress_ratios=[128, 4, 0, 128]), 2)


@pytest.mark.parametrize(
    ("flags", "decode", "prefill"),
    [({}, 8, (8, 1)), ({"prefill_pipeline_parallel": 2}, 8, (4, 2)), ({"prefill_tensor_parallel": 4}, 12, (4, 1))],
)
def test_by_default_decode_and_prefill_groups_share_out_all_the_gpus(monkeypatch, flags, decode, prefill):
    monkeypatch.setattr(placement, "node_resources", lambda: [{"GPU": 8}] * 2)
    settings = placement.settle(gather({"prefill_groups": 1} | flags))
    own = settings.for_prefill
    assert (settings.tensor_parallel, (own.tensor_parallel, own.pipeline_parallel)) == (decode, prefill)
    placement.check_room([(settings, 1)])
    with pytest.raises(StartupError, match="or --prefill-groups"):
        placement.check_room([(settings.model_copy(update={"prefill_groups": 2}), 1)])
