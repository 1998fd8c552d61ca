"""The dispatcher in simulated time, with tiers that fail and with prefill groups."""

import itertools
import random
import statistics
from dataclasses import replace

import pytest
from simulated_cluster import Hardware, SimulatedCluster, agents, reused

from latentserve.cluster.router.suspects import is_suspect

SMALL = Hardware(slots=8, cache_tokens=50_000)
NO_TIERS = replace(SMALL, tier_tokens=0)
FAULTS = ["slow", "full", "dead", "corrupt"]


def mean_reply(streams):
    return statistics.mean(stream.times[-1] - stream.sent for stream in streams)


def test_agents_that_outgrow_the_groups_own_caches_reuse_nearly_all_that_they_could():
    trace = agents(24, turns=5, context=16_000)
    repeated = sum(turn.tokens_in for turns in trace for turn in turns[:-1])
    reusable = repeated / sum(turn.tokens_in for turn in itertools.chain(*trace))
    assert reused(SimulatedCluster(2, SMALL).replay(trace)) > 0.97 * reusable
    assert reused(SimulatedCluster(2, NO_TIERS).replay(trace)) < 0.5 * reusable


@pytest.mark.parametrize("with_node", [False, True], ids=["a rank", "a node"])
def test_a_stream_whose_group_dies_pauses_for_a_fetch_and_not_for_a_prefill(with_node):
    pauses = []
    for hardware in SMALL, NO_TIERS:
        cluster = SimulatedCluster(2, hardware)
        [[request]] = agents(1, turns=1, context=30_000)
        cluster.at(6, lambda cluster=cluster: cluster.kill_group(0, down_for=60, with_node=with_node))
        [stream] = cluster.replay([[replace(request, seconds=0, tokens_in=40_000, tokens_out=200)]])
        pauses.append(max(stream.gaps))
    assert pauses[0] < 0.5 and pauses[1] > 4  # 40,000 tokens take 0.28 s to fetch, and 4 s to compute.


@pytest.mark.parametrize("fault", FAULTS)
def test_failing_tiers_cost_little_more_than_none_and_are_used_again_once_they_recover(fault):
    trace = agents(8, turns=30, context=8_000)
    hardware = replace(SMALL, cache_tokens=60_000)
    cluster = SimulatedCluster(3, hardware)
    cluster.tiers.fault = fault
    cluster.at(60, lambda: setattr(cluster.tiers, "fault", None))
    streams = cluster.replay(trace)
    without = SimulatedCluster(3, replace(hardware, tier_tokens=0)).replay(trace)
    assert mean_reply(each for each in streams if each.sent < 60) < 1.4 * mean_reply(
        each for each in without if each.sent < 60
    )
    assert reused(streams[-40:]) > 0.9 > reused(without[-40:])


def test_prefill_groups_keep_long_prompts_out_of_the_streams_steps():
    trace = agents(12, turns=1, context=16_000)
    trace = [[replace(request, tokens_out=300)] for [request] in trace]
    mixed, apart = (SimulatedCluster(2, Hardware(), count).replay(trace) for count in (0, 1))
    gaps = [
        statistics.quantiles([gap for each in streams for gap in each.gaps], n=100)[98] for streams in (mixed, apart)
    ]
    assert gaps[0] > 0.2  # A step with 2,048 tokens of prefill.
    assert gaps[1] < 0.2


def test_prompts_stay_where_they_decode_once_a_hand_over_has_proved_slower_than_computing():
    cluster = SimulatedCluster(2, Hardware(fetch_seconds=1e-3), prefill_groups=1)
    trace = [[replace(turn, seconds=60 * number, tokens_out=300)] for number, [turn] in enumerate(agents(5, 1, 16_000))]
    cluster.replay(trace)
    assert cluster.dispatcher.prefill.tallies["0"].hand_overs == 1


@pytest.mark.parametrize("seed", range(12))
def test_through_deaths_failing_tiers_and_cancellations_every_reply_is_whole_and_nothing_is_stranded(seed):
    rng = random.Random(seed)
    cluster = SimulatedCluster(4, SMALL, prefill_groups=seed % 3)

    def disturb():
        chance = rng.random()
        has_suspects = any(map(is_suspect, cluster.dispatcher.requests.values()))
        if chance < 0.3 and not has_suspects:  # A request that sees crash after crash is rightly taken for the cause.
            cluster.kill_group(rng.randrange(4), down_for=rng.uniform(1, 10), with_node=chance < 0.1)
        elif chance < 0.7:
            cluster.tiers.fault = rng.choice([None, None, *FAULTS])
        elif running := list(cluster.dispatcher.requests):
            cluster.cancel(rng.choice(running))

    for _ in range(30):
        cluster.at(rng.uniform(0, 40), disturb)
    streams = cluster.replay(agents(16, turns=4, context=12_000, seed=seed))

    assert len(streams) == 64
    for stream in streams:
        assert stream.finish == "cancelled" or (stream.finish, len(stream.times)) == (
            "length",
            stream.request.tokens_out,
        )
    assert not cluster.dispatcher.requests and not cluster.dispatcher.prefill.hand_overs
    for group in cluster.groups.values():
        assert not (group.has_work or group.replica.load or group.replica.backlog.tokens)
