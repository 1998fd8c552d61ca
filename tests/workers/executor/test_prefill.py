"""Steps with prefill: their keys in parts, and all but their attention in graphs."""

import functools
import itertools
import random
from unittest import mock

import pytest
import tiny
import torch
import torch.distributed as dist
from engines import open_rank
from stand_in_graphs import stand_in_for_graphs

from latentserve.kernels import fast_paths
from latentserve.kernels.types import NO_SLOT
from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.executor import memory, startup
from latentserve.workers.executor.autotuning.autotuner import Autotuner
from latentserve.workers.executor.autotuning.prefill_graphs import try_prefill_graphs
from latentserve.workers.executor.autotuning.results import TrialResults
from latentserve.workers.executor.context import RankContext
from latentserve.workers.executor.memory import MemoryShare
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.layers.mla import expansion
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.protocol.features import PREFILL_GRAPHS
from latentserve.workers.protocol.startup import Options

TOKENS = random.Random(0).choices(range(tiny.VOCABULARY), k=520)


def step(runner, *chunks):
    """Each chunk is its sequence's first page, its start and its end. Returns the logits of the last token of each."""
    layout = BatchMetadata.of([Span(range(page, page + 40), start, end - start) for page, start, end in chunks])
    return runner.run(layout, torch.tensor([token for _, start, end in chunks for token in TOKENS[start:end]])).clone()


def expected(folder, *ends):
    with torch.inference_mode():
        return tiny.oracle(folder)(torch.tensor([TOKENS[: max(ends)]])).logits[0, [end - 1 for end in ends]]


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_short_prompts_are_expanded_together_and_a_long_context_in_parts(checkpoint, monkeypatch, kernels):
    monkeypatch.setattr(expansion, "MAX_EXPANDED_KEYS", 150)
    runner = open_rank(checkpoint("v3"), kernels=kernels, cache_tokens=2048, deterministic=False).runner
    step(runner, (0, 0, 330))
    with mock.patch.object(Decoder, "__call__", autospec=True, side_effect=Decoder.__call__) as decoder:
        found = step(runner, (40, 0, 1), (50, 0, 64), (60, 0, 70), (70, 0, 90), (0, 330, 520))
    _, _, batch, _ = decoder.call_args.args
    assert [(len(each.parts), each.tokens.stop - each.tokens.start) for each in batch.plans[0].expanded] == [
        (1, 134),
        (1, 90),
        (4, 190),
    ]
    torch.testing.assert_close(found, expected(checkpoint("v3"), 1, 64, 70, 90, 520), atol=1e-3, rtol=0)


@pytest.mark.parametrize("model", ["v3", "qwen3"])
def test_attention_is_rounded_only_where_the_weights_are_quantized(checkpoint, model):
    for quantization in (None, "int8"):
        [plan] = open_rank(checkpoint(model), dtype="bfloat16", quantization=quantization, cache_tokens=64).runner.plans
        assert plan.attention.shape.rounded == bool(quantization)


@pytest.mark.parametrize("model", ["v2-lite", "glm5", "qwen3"])
def test_padded_graphs_give_transformers_logits_and_run_no_python_but_attentions(checkpoint, monkeypatch, model):
    runner = open_rank(checkpoint(model), kernels="triton", cache_tokens=256, max_num_seqs=1).runner
    stand_in_for_graphs(monkeypatch)
    runner.kernels.prefill_graph_sizes = (12,)
    with torch.inference_mode():
        runner.prefill_graphs = graphs = PrefillGraphs(runner.decoder, runner.cache, 64)
        graphs.pool = "a pool"
        graphs.capture()
    assert not runner.cache.buffers["kv"].rows.any()
    monkeypatch.setattr(runner.decoder, "last_states", None)
    found = torch.cat([step(runner, (1, 0, 11)), step(runner, (1, 11, 12), (2, 0, 3))])
    torch.testing.assert_close(found, expected(checkpoint(model), 11, 12, 3), atol=1e-3, rtol=0)
    assert runner.cache.buffers["kv"].rows.any(0).any(-1).sum(-1).tolist()[:4] == [0, 12, 3, 0]


def garbage_row(graphs, replay):
    replay()
    graphs.states[57] = graphs.states[57].flip(0)


def zeroed_rows(graphs, replay):
    replay()
    graphs.states[8:16] = 0


def no_attention(graphs, replay):
    graphs.step = None
    replay()


def no_cache_writes(graphs, replay):
    graphs.slots.fill_(NO_SLOT)
    replay()


def no_work(graphs, replay):
    pass


FAULTS = [(128, garbage_row), (128, zeroed_rows), (16, zeroed_rows), (16, no_attention), (16, no_cache_writes)]


@pytest.mark.parametrize(("size", "fault"), [*FAULTS, (160, no_work), (0, None)])
def test_graphs_that_are_wrong_in_any_row_at_any_size_are_set_aside(checkpoint, tmp_path, monkeypatch, size, fault):
    def capture_badly(graphs, capture=PrefillGraphs.capture):
        capture(graphs)
        if fault:
            graphs.replays[size] = functools.partial(fault, graphs, graphs.replays[size])

    runner = open_rank(checkpoint("v3"), kernels="reference", cache_tokens=256).runner
    runner.kernels.prefill_graph_sizes = (16, 128, 160)
    monkeypatch.setattr(PrefillGraphs, "capture", capture_badly)
    monkeypatch.setattr(fast_paths, "host_seconds", mock.Mock(side_effect=itertools.count(1000, -1)))
    tuner = Autotuner(Rendezvous(dist.HashStore(), 0, 1), torch.device("cpu"), TrialResults(tmp_path, "H100"))
    try_prefill_graphs(tuner, runner, 160)
    assert ("its results differ" if fault else "differs by 0.0%") in tuner.choices[0].why
    assert (runner.prefill_graphs is None) == bool(fault)


def test_the_cache_leaves_room_for_the_prefill_graphs(checkpoint, monkeypatch):
    """The GPU has a MiB free, and the graphs' work takes a quarter of it."""
    decoder = open_rank(checkpoint("v3"), kernels="reference", cache_tokens=64).runner.decoder
    decoder.kernels.prefill_graph_sizes = (16, 32)
    monkeypatch.setattr(memory, "HOST_SHARE", 1)
    monkeypatch.setattr(memory, "tape_bytes", lambda *_: 0)
    monkeypatch.setattr(memory, "free_host_memory", lambda: 1 << 20)
    monkeypatch.setattr(startup, "try_prefill_graphs", mock.Mock())
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", mock.Mock())
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 1 << 30)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: (1 << 30) + (1 << 18))

    def cache_bytes(*features):
        context = RankContext(dist.HashStore())
        runner, *_ = startup.warm_runner(context, Options(speculate="off"), features, decoder, None, MemoryShare(1))
        return runner.cache.buffers["kv"].rows.nbytes

    assert cache_bytes(PREFILL_GRAPHS) <= 3 << 18 < cache_bytes() <= 1 << 20
