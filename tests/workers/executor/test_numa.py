"""Ranks on a host with several NUMA nodes, which a made-up /sys describes."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from latentserve.cluster.router import placement
from latentserve.cluster.settings import Settings
from latentserve.workers import rank
from latentserve.workers.executor import numa
from latentserve.workers.protocol.startup import Options

MEMINFO = "Node {0} MemFree:  {1} kB\nNode {0} Inactive(file): 24 kB\nNode {0} HugePages_Free: 0\n"
TWO_SOCKETS = ["0-3,8-11", "4-7,12-15"]  # With each core's second thread numbered as Linux does.
FIRST, SECOND = {0, 1, 2, 3, 8, 9, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}


@pytest.fixture
def describe(tmp_path, monkeypatch):
    def write(cpulists, free_kilobytes=1000):
        for number, cpulist in enumerate(cpulists):
            (folder := tmp_path / f"node{number}").mkdir()
            (folder / "cpulist").write_text(f"{cpulist}\n")
            (folder / "meminfo").write_text(MEMINFO.format(number, free_kilobytes))
        monkeypatch.setattr(numa, "NODES", tmp_path)

    return write


@pytest.fixture
def machine(describe, monkeypatch):
    """One with more cores than this. Returns the masks that are set."""

    def pretend(cpulists, allowed=range(64)):
        masks = []
        describe(cpulists)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: masks.append(cores))
        return masks

    return pretend


@pytest.mark.parametrize(
    ("cpulists", "allowed", "ranks", "expected", "threads"),
    [
        (TWO_SOCKETS, range(16), 1, [], 16),
        (TWO_SOCKETS, range(16), 2, [FIRST, SECOND], 8),
        (TWO_SOCKETS, range(16), 3, [FIRST, FIRST | SECOND, SECOND], 5),
        (TWO_SOCKETS, range(16), 4, [FIRST, FIRST, SECOND, SECOND], 4),
        (TWO_SOCKETS, [2, 3, 4, 5], 2, [{2, 3}, {4, 5}], 2),
        (TWO_SOCKETS, range(4), 2, [], 2),  # All on one node.
        (TWO_SOCKETS, range(5), 2, [], 2),  # The rank with one core would hold the other up.
        (["0-1", "", "2-3"], range(4), 2, [{0, 1}, {2, 3}], 2),  # A node of memory alone.
        ([str(core) for core in range(12)], range(12), 2, [set(range(6)), set(range(6, 12))], 6),
        ([], range(4), 2, [], 2),
    ],
)
def test_ranks_share_out_the_nodes_that_their_mask_allows(machine, cpulists, allowed, ranks, expected, threads):
    masks = machine(cpulists, allowed)
    shares = [numa.take_share(len(allowed), number, ranks, 1) for number in range(ranks)]
    assert masks == expected
    assert [share.threads for share in shares] == [threads] * ranks


def test_groups_take_different_nodes_and_a_rebuilt_one_takes_the_one_that_is_free(machine):
    masks = machine(TWO_SOCKETS)
    first, second, third = (numa.take_share(16, 0, 1, 2) for _ in range(3))
    assert masks == [FIRST, SECOND] and not third.nodes
    first.claim.close()
    rebuilt = numa.take_share(16, 0, 1, 2)
    assert masks[2:] == [FIRST] and rebuilt.free_bytes == 1 << 20
    second.claim.close()
    rebuilt.claim.close()


@pytest.mark.parametrize(("cpu_experts", "expected"), [(None, []), (1, [SECOND])])
def test_a_gpus_rank_is_pinned_only_if_it_has_experts_on_the_host(machine, cpu_experts, expected):
    masks, store = machine(TWO_SOCKETS), dist.HashStore()
    for number, host in enumerate("abab"):
        store.set(f"host/{number}", host)
    share = rank.share_host(rank.RankContext(store, 2, 4, "a", "cuda", cores=16), Options(cpu_experts=cpu_experts))
    assert (masks, share.threads) == (expected, 8)


@pytest.mark.parametrize(
    ("nodes", "cpus", "flags", "ranks"),
    [
        (2, 16, {}, 2),
        (4, 16, {"groups": 2}, 2),
        (2, 16, {"groups": 2}, 1),
        (4, 16, {"groups": 3}, 1),
        (2, 16, {"tensor_parallel": 3}, 3),
        (8, 16, {}, 1),  # The model has five heads.
        (2, 1, {}, 1),  # A container's limit.
        (2, 2, {}, 1),  # One node has as many cores as that limit.
        (2, 16, {"rank_cpus": 8}, 1),  # It leaves room for `scale 2`.
        (2, 16, {"cache_tokens": 4096}, 1),
        (2, 16, {"cache_tokens": 4096, "shard_cache": True}, 2),
    ],
)
def test_by_default_each_node_gets_a_rank(checkpoint, machine, monkeypatch, nodes, cpus, flags, ranks):
    machine([f"{2 * node}-{2 * node + 1}" for node in range(nodes)])
    monkeypatch.setattr(placement, "node_resources", lambda: [{"CPU": cpus}])
    assert placement.settle(Settings(model=str(checkpoint("v3")), **flags)).tensor_parallel == ranks


def test_a_rank_is_on_its_node_before_its_threads_start_and_its_weights_load(checkpoint, describe, caplog):
    """A mask belongs to a thread, so this one's is left as it was."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("Two nodes need two cores.")
    describe(cores, free_kilobytes=1)
    options, store, seen = Options(str(checkpoint("v3")), cache_tokens=64, max_num_seqs=1), dist.HashStore(), {}

    def start(number):
        def look(stage=None, **_):
            if stage == "loading":
                seen[number] = os.sched_getaffinity(0)

        return rank.Rank.load(rank.RankContext(store, number, 2, cores=2), options, look)

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(start, range(2)))
    assert seen == {0: {cores[0]}, 1: {cores[1]}}
    assert [each.share.threads for each in ranks] == [1, 1]
    assert "free on NUMA node 1" in caplog.text
    for each in ranks:
        each.close()
