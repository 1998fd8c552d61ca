"""The all-reduces through symmetric memory, against torch's own schemas, with a stand-in for each GPU kernel."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from latentserve.workers import actor
from latentserve.workers.distributed.collectives import Distributed
from latentserve.workers.executor.autotuning.autotuner import compare

CPU = torch.device("cpu")
HIDDEN = 24


@pytest.fixture
def ranks(monkeypatch):
    """One rank, whose peer always adds 1."""

    def summed(shared, operation, group):
        assert (shared.data_ptr(), operation, group) == (*mapped, "sum", dist.group.WORLD.group_name)
        used.append(len(shared))
        return shared.add_(1)

    mapped, used = [], []
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(_symmetric_memory, "empty", torch.empty)
    monkeypatch.setattr(_symmetric_memory, "rendezvous", lambda buffer, group: mapped.append(buffer.data_ptr()))
    monkeypatch.setattr(dist, "all_reduce", lambda x: x.add_(1))
    kernels = torch.library.Library("symm_mem", "IMPL")
    kernels.impl("multimem_all_reduce_", summed, "CPU")
    kernels.impl("two_shot_all_reduce_out", lambda *given: given[3].copy_(summed(*given[:3])), "CPU")
    ranks = Distributed(dist.HashStore(), 0, 1, "gloo", 10)
    ranks.shares_memory, ranks.used = True, used
    yield ranks
    ranks.close()
    kernels._destroy()


@pytest.mark.parametrize("place", [0, 1], ids=["multimem", "two-shot"])
def test_a_path_passes_its_trial_and_then_serves_its_own_sizes_alone(ranks, place):
    _, larger = ranks.operations(HIDDEN, torch.bfloat16, CPU)
    assert compare(larger.paths[place], CPU).fault == ""
    larger.paths[place].adopt()
    ranks.used.clear()
    inputs = [torch.full((tokens, HIDDEN), float(tokens % 7), dtype=torch.bfloat16) for tokens in (0, 16, 17, 512, 513)]
    inputs += [torch.zeros(20, HIDDEN), torch.zeros(20, 2, HIDDEN, dtype=torch.bfloat16)]
    sums = [ranks.all_reduce(x.clone()) for x in inputs]
    assert all(map(torch.equal, sums, [x + 1 for x in inputs])) and ranks.used == [17, 512]


def test_float32_stays_with_the_plain_all_reduce(ranks):
    assert [operation.paths for operation in ranks.operations(HIDDEN, torch.float32, CPU)] == [[]]


@pytest.mark.parametrize(("visible", "given", "index"), [(None, 5, 5), ("5", "5", 0), ("GPU-b,GPU-a", "GPU-a", 1)])
def test_a_rank_finds_its_gpu_among_those_that_it_sees(monkeypatch, visible, given, index):
    monkeypatch.setattr(actor.ray, "get_gpu_ids", lambda: [given])
    monkeypatch.setattr(actor.os, "environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert actor.own_gpu() == index
