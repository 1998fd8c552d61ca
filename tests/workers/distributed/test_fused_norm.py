"""The fused all-reduce and norm, through FlashInfer's real wrappers, with a stand-in for its compiled module."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from flashinfer_decode_stand_ins import PEER, fused_all_reduces

from latentserve.kernels.reference import Kernels
from latentserve.workers.distributed.collectives import Distributed
from latentserve.workers.executor.autotuning.autotuner import compare
from latentserve.workers.layers.residual.module import Residual, Stream
from latentserve.workers.layers.residual.spec import ResidualSpec

pytest.importorskip("flashinfer", reason="`make test` installs FlashInfer.")

CPU = torch.device("cpu")
HIDDEN = 512


@pytest.fixture
def ranks(monkeypatch):
    """One rank, whose peer always adds `PEER`."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "all_reduce", lambda x: x.add_(PEER))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    ranks = Distributed(dist.HashStore(), 0, 1, "gloo", 10)
    ranks.shares_memory = True
    yield ranks
    ranks.close()


def read_after_a_block(ranks, tokens, backend="flashinfer"):
    kernels = Kernels(CPU, torch.bfloat16)
    kernels.name = backend
    residual = Residual(ResidualSpec(hidden=HIDDEN, epsilon=0.5), kernels)
    torch.manual_seed(0)
    rows, term = torch.randn(2, tokens, HIDDEN).bfloat16()
    weight, total = torch.randn(HIDDEN), rows.float() + term + PEER
    residual.write(stream := Stream(rows), term, ranks)
    normed = residual.read(stream, weight)
    torch.testing.assert_close(stream.rows.float(), total, atol=0.03, rtol=0.01)
    torch.testing.assert_close(normed.float(), F.rms_norm(total, [HIDDEN], weight, 0.5), atol=0.03, rtol=0.02)


def fused_operations(ranks):
    return [each for each in ranks.operations(HIDDEN, torch.bfloat16, CPU) if "norm" in each.name]


def test_it_passes_its_trial_and_then_serves_its_own_sizes_alone(ranks):
    read_after_a_block(ranks, 1)
    _, larger = fused_operations(ranks)
    with fused_all_reduces() as served:
        assert compare(larger.paths[0], CPU).fault == ""
        larger.paths[0].adopt()
        served.clear()
        for tokens in (16, 17, 128, 129):
            read_after_a_block(ranks, tokens)
    assert served == [17, 128]


def test_it_is_offered_only_with_flashinfer_to_a_model_that_norms_after_an_all_reduce(ranks):
    assert not fused_operations(ranks)
    read_after_a_block(ranks, 1, "triton")
    assert not fused_operations(ranks)
