"""DeepSeek V4 through the Triton kernels in the interpreter, in graphs whose replays run none of the model's Python."""

import random

import pytest
import tiny
import tiny_drafters
import torch
from engines import open_rank, set_draft_lengths
from speculating import drafts_of
from stand_in_graphs import stand_in_for_graphs

from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.protocol.messages import Key, Sampling, Submit

TOKENS = random.Random(0).choices(range(tiny.VOCABULARY), k=80)
SMALL = {"num_attention_heads": 2, "o_groups": 2, "n_routed_experts": 3, "num_experts_per_tok": 2, "index_topk": 2}
SMALL |= {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32}}


def record_graphs(runner, monkeypatch, prefill_size):
    stand_in_for_graphs(monkeypatch)
    runner.kernels.graph_pool = "a pool"
    runner.kernels.prefill_graph_sizes = (prefill_size,)
    runner.kernels.graph_sizes = (3,)
    runner.capture(3)
    runner.prefill_graphs = PrefillGraphs(runner.decoder, runner.cache, prefill_size)
    runner.prefill_graphs.pool = "a pool"
    runner.prefill_graphs.capture()
    monkeypatch.setattr(runner.decoder, "last_states", None)


@pytest.mark.parametrize(
    ("ratios", "ends"),
    [([4], [7, 13, 16]), pytest.param([128, 4, 0, 128], [15, 30, 33, 47, 62, 64, 66, 79, 80], marks=pytest.mark.slow)],
)
@torch.inference_mode()
def test_prefill_and_decode_graphs_give_transformers_logits(tmp_path, monkeypatch, ratios, ends):
    """Steps of up to three tokens replay a decode graph. Rejected drafts come before each."""
    layers = {"num_hidden_layers": len(ratios), "mlp_layer_types": ["hash_moe", *["moe"] * (len(ratios) - 1)]}
    folder = tiny.write("v4", tmp_path, compress_ratios=ratios, **layers, **SMALL)
    runner = open_rank(folder, kernels="triton", cache_tokens=256, max_context=96, enforce_eager=True).runner
    spans = list(zip([0, *ends], ends, strict=False))
    record_graphs(runner, monkeypatch, max(end - start for start, end in spans))
    for store in runner.stores.values():
        for buffer in store.buffers.values():
            buffer.rows[:, 1:] = torch.nan

    def step(start, ids):
        span = Span([5, 2, 7, 1, 4, 3], start, len(ids), logit_rows=len(ids), state=1)
        return runner.run(BatchMetadata.of([span]), torch.tensor(ids)).clone()

    found = []
    for start, end in spans:
        if end - start > 3:
            found.append(step(start, TOKENS[start:end]))
            continue
        found.append(step(start, [TOKENS[start], 7, 8])[:1])
        found += [step(start + 1, TOKENS[start + 1 : end])] if end - start > 1 else []
    expected = tiny.oracle(folder)(torch.tensor([TOKENS[: ends[-1]]])).logits[0]
    torch.testing.assert_close(torch.cat(found), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny_drafters.CONFIGS)
def test_the_drafters_draft_as_on_the_reference_kernels(tmp_path, name):
    folder, results = tiny_drafters.write(name, tmp_path), []
    for kernels in ("triton", "reference"):
        engine = open_rank(folder, kernels=kernels, speculate="mtp", max_context=16, max_num_seqs=1).engine
        submit = Submit(Key("a", 0, 0), TOKENS[:3], Sampling(0, 5, temperature=0))
        results.append(drafts_of(set_draft_lengths(engine, [2]), submit))
    assert results[0] == results[1] and results[0][1]
