"""A rank that compiles holds its group's start up without ending it, and a rank that leaves frees its graphs first."""

import json
import os
import subprocess
import sys
import weakref

import pytest
import torch.distributed as dist
from engines import open_rank
from paths import SUPPORT

from latentserve.workers.distributed.collectives import Distributed
from latentserve.workers.executor.progress import compiler_seconds
from latentserve.workers.protocol.messages import RankStatus


@pytest.fixture(scope="module")
def ranks(checkpoint, tmp_path_factory):
    """What the quick rank and the slow one saw, for each backend."""
    folder = tmp_path_factory.mktemp("slow")
    command = [sys.executable, SUPPORT / "slow_rank.py", checkpoint("v3"), folder]
    processes = [subprocess.Popen([*command, n], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for n in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{number}.json").read_text()) for number in "01"]


@pytest.mark.parametrize(
    ("kernels", "collectives", "late"),
    [("cpu", "shared memory", "did not join a collective within 4 s"), ("reference", "gloo", "waiting 4000ms")],
)
def test_a_slow_rank_is_waited_for_in_the_start_and_no_longer(ranks, kernels, collectives, late):
    quick = ranks[0][kernels]
    assert collectives in [fields.get("collectives") for fields in quick["news"]]
    assert late in quick["late"]


def test_compiling_changes_a_ranks_status_in_both_stages_that_compile(ranks):
    status, seconds = {}, {}
    for fields in ranks[1]["cpu"]["news"]:
        status |= fields
        seconds[status["stage"]] = RankStatus(1, 0, "", 0, **status).compiled
    assert 0 < seconds["compiling"] < seconds["warming"]


def test_a_compiler_counts_before_it_has_ended():
    work = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
    before = compiler_seconds()
    with subprocess.Popen([sys.executable, "-c", work], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as compiler:
        compiler.stdout.readline()
        during = compiler_seconds()
        compiler.communicate(b"\n")
    assert during > before


def recordings_of(graphs):
    return [weakref.ref(replay) for replay in graphs.replays.values()]


def test_closing_frees_the_graphs_before_it_destroys_the_process_group(checkpoint, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rank = open_rank(checkpoint("v3"), max_num_seqs=2)
    rank.runner.decoder.ranks = Distributed(dist.HashStore(), 0, 1, "gloo", 30)
    graphs = rank.runner.graphs  # Another reference to them must not matter.
    recordings, alive, destroy = recordings_of(graphs), [], dist.destroy_process_group
    monkeypatch.setattr(dist, "destroy_process_group", lambda: (alive.extend(ref() for ref in recordings), destroy()))
    rank.close()
    assert alive == [None, None]
    assert not dist.is_initialized()


def test_a_rank_that_fails_frees_its_graphs(checkpoint):
    rank = open_rank(checkpoint("v3"), max_num_seqs=2)
    recordings = recordings_of(rank.runner.graphs)
    rank.engine.inbox.put([])
    with pytest.raises(ZeroDivisionError):
        rank.serve(lambda report: 1 / 0)
    assert [ref() for ref in recordings] == [None, None]
