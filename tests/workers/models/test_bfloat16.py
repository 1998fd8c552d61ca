"""In 16 bits, rounding flips some choices of experts and rows, so a family is judged by its typical row."""

import pytest
import tiny
import torch
from engines import open_rank
from score_on_ranks import logits_of, score_all


@pytest.mark.parametrize("family", ["kimi-linear", "glm5-next", "ling", "v4", "mistral-large4"])
def test_bfloat16_is_as_close_to_float32_as_transformers_bfloat16_is(checkpoint, family):
    folder = checkpoint(family)
    exact = logits_of(tiny.oracle(folder))

    def error(logits):
        return (logits - exact).abs().amax(1).median()

    theirs = error(logits_of(tiny.oracle(folder, torch.bfloat16)))
    rank = open_rank(folder, dtype="bfloat16", max_num_seqs=2, cache_tokens=256)
    ours = {name: error(logits) for name, logits in score_all(rank).items()}
    assert max(ours.values()) <= theirs
