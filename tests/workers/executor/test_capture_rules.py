"""Every family's Triton kernels in graphs that enforce a real capture's rules, and faults that those rules catch."""

import gc
import random

import pytest
import tiny
import tiny_k3
import tiny_v41
import torch
from device_watch import Fault
from engines import open_rank
from stand_in_graphs import stand_in_for_graphs

from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.prefill_graphs import PrefillGraphs

TOKENS = random.Random(0).choices(range(tiny.VOCABULARY), k=7)
SMALL = {"cache_tokens": 128, "max_context": 32, "max_num_seqs": 2, "enforce_eager": True}
WRITERS = {"k3": lambda folder: tiny_k3.write("k3", folder), "v41": tiny_v41.write}
# One family for each kind of layer. test_compressed_graphs.py has V4.
FAMILIES = ["v3", "mistral", "v32", "glm5-next", "ling", "mistral-large4", *WRITERS]


@pytest.fixture
def kernels(monkeypatch):
    stand_in_for_graphs(monkeypatch)
    kernels = TritonKernels(torch.device("cpu"), torch.float32)
    kernels.graph_pool = "a pool"
    with torch.inference_mode():
        yield kernels


def logits_of(runner):
    """A prefill, then a decode, then a decode with a draft."""
    steps = [
        Span([2, 1], start, length, logit_rows=1 + (length == 2), state=1) for start, length in [(0, 4), (4, 1), (5, 2)]
    ]
    ids = torch.tensor(TOKENS)
    return torch.cat([runner.run(BatchMetadata.of([span]), ids[span.start :][: span.length]).clone() for span in steps])


@pytest.mark.slow
@pytest.mark.parametrize(("family", "cpu_experts"), [*((each, None) for each in FAMILIES), ("glm5-next", "all")])
@torch.inference_mode()
def test_graphs_give_the_reference_kernels_logits(checkpoint, tmp_path, monkeypatch, family, cpu_experts):
    folder = WRITERS[family](tmp_path) if family in WRITERS else checkpoint(family)
    runner = open_rank(folder, kernels="triton", cpu_experts=cpu_experts, **SMALL).runner
    stand_in_for_graphs(monkeypatch)
    runner.kernels.graph_pool, runner.kernels.graph_sizes, runner.kernels.prefill_graph_sizes = "a pool", (2,), (5,)
    if cpu_experts:
        capture_in_pieces(runner)
    else:
        runner.capture(2)
        runner.prefill_graphs = PrefillGraphs(runner.decoder, runner.cache, 5)
        runner.prefill_graphs.pool = "another pool"
        runner.prefill_graphs.capture()
        monkeypatch.setattr(runner.decoder, "last_states", None)
    expected = logits_of(open_rank(folder, kernels="reference", **SMALL).runner)
    torch.testing.assert_close(logits_of(runner), expected, atol=1e-3, rtol=0)


def capture_in_pieces(runner):
    pool, runner.kernels.graph_pool = runner.kernels.graph_pool, None
    runner.capture(2)
    runner.graphs.pool = pool
    runner.graphs.replays[2] = runner.graphs._capture(2)


@pytest.mark.parametrize("in_triton", [False, True])
def test_a_buffer_that_is_replaced_after_the_capture_is_caught(kernels, in_triton):
    held, weight = {"x": torch.ones(1, 16)}, torch.ones(16)
    replay = kernels.record(lambda: kernels.norm(held["x"], weight, 1e-6) if in_triton else held["x"] + 1)
    replay()
    held["x"] = torch.ones(2, 16)
    gc.collect()  # Triton's interpreter leaves its arguments in a cycle.
    with pytest.raises(Fault, match="stale"):
        replay()


def test_a_result_that_is_left_in_the_pool_is_overwritten_by_an_earlier_graph(kernels):
    x, kept = torch.ones(4), {}
    earlier = kernels.record(lambda: x * 3)
    kernels.record(lambda: kept.update(result=x * 2))()
    assert kept["result"].tolist() == [2] * 4
    earlier()
    assert kept["result"].isnan().all()


def test_memory_that_a_graph_never_wrote_holds_garbage(kernels):
    out = torch.zeros(4)
    kernels.record(lambda: out.copy_(torch.empty(4)))()
    assert out.isnan().all()


def test_a_scalar_keeps_the_value_that_it_had_in_the_capture(kernels):
    x, weight, out, step = torch.ones(1, 16), torch.ones(16), torch.zeros(1, 16), {"epsilon": 3.0, "scale": 10}
    replay = kernels.record(lambda: out.copy_(kernels.norm(x, weight, step["epsilon"]) * step["scale"]))
    step.update(epsilon=0.0, scale=1)
    x.neg_()
    replay()
    assert out.unique().tolist() == [-5]


READS = {
    "item": lambda x: x[0].item(),
    "if": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "cpu": lambda x: x.cpu(),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "a list as an index": lambda x: x[[0, 2]],
    "a tensor from values": lambda x: torch.tensor([1, 2]),
}


@pytest.mark.parametrize("read", READS)
def test_a_wait_for_the_device_in_a_capture_is_caught(kernels, read):
    x = torch.ones(4)
    with pytest.raises(Fault, match="wait"):
        kernels.record(lambda: READS[read](x))
