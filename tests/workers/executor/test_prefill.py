"""Steps with prefill: their keys in parts, and all but their attention in graphs."""

import random
from unittest import mock

import pytest
import tiny
import torch
import torch.distributed as dist
from engines import open_rank
from stand_in_graphs import stand_in_for_graphs

from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.executor.autotuning.autotuner import Autotuner
from latentserve.workers.executor.autotuning.prefill_graphs import try_prefill_graphs
from latentserve.workers.executor.autotuning.results import TrialResults
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.layers.mla import expansion
from latentserve.workers.models.decoder import Decoder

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
    runner = open_rank(checkpoint("v3"), kernels=kernels, cache_tokens=2048).runner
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


def test_graphs_that_leave_out_attention_are_set_aside_and_freed(checkpoint, tmp_path, monkeypatch):
    def verdict(machine):
        tuner = Autotuner(Rendezvous(dist.HashStore(), 0, 1), torch.device("cpu"), TrialResults(tmp_path, machine))
        try_prefill_graphs(tuner, runner, 32)
        return tuner.choices[0].why

    runner = open_rank(checkpoint("v3"), kernels="reference", cache_tokens=256).runner
    runner.kernels.prefill_graph_sizes = (8, 32)
    with monkeypatch.context() as broken:
        broken.setattr("latentserve.workers.executor.prefill_graphs.call_now", lambda call: None)
        assert "its results differ" in verdict("one") and runner.prefill_graphs is None
    assert "differs by 0.0%" in verdict("another")
