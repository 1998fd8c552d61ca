"""The Triton kernels run a shared expert as one more routed expert, if it is like them."""

import pytest
import tiny
import torch
from engines import open_rank

from latentserve.workers.executor.metadata import BatchMetadata, Span

TOKENS = [9, 8, 7, 100, 3]
ONE_SHARED = {"n_shared_experts": 1, "num_hidden_layers": 2}


def open_with_triton(name, folder, **changes):
    tiny.write(name, folder, **changes)
    runner = open_rank(folder, kernels="triton", cache_tokens=64, max_num_seqs=1, max_context=16).runner
    return runner, runner.decoder.layers[1].mlp


def test_a_stacked_shared_expert_gives_transformers_logits_in_a_prefill_and_a_decode(tmp_path):
    runner, experts = open_with_triton("v3", tmp_path, **ONE_SHARED)
    assert [stack.count for stack in experts.matrices] == [9, 9]
    with torch.inference_mode():
        expected = tiny.oracle(tmp_path)(torch.tensor([TOKENS])).logits[0, -2:]
        found = [
            runner.run(BatchMetadata.of([Span([0], start, end - start)]), torch.tensor(TOKENS[start:end])).clone()
            for start, end in [(0, 4), (4, 5)]
        ]
    torch.testing.assert_close(torch.cat(found), expected, atol=1e-3, rtol=0)


@pytest.mark.skipif("kimi-k25" in tiny.UNWRITABLE, reason="It needs compressed-tensors.")
def test_a_shared_expert_in_another_format_stays_apart(tmp_path):
    _, experts = open_with_triton("kimi-k25", tmp_path, **ONE_SHARED)
    assert experts.matrices[0].count == 4 and experts.shared.matrices[0].format is None
