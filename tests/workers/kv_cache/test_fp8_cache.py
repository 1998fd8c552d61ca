"""--kv-cache-dtype fp8, against transformers with a cache that rounds as the docs say."""

import pytest
import tiny
import torch
import transformers
from engines import open_rank
from score_on_ranks import SEQUENCES, logits_of, score_all

from latentserve.kernels.cache_rows import from_stored, to_stored


def rounded(values):
    """To e4m3, under the power of two that brings the largest value over 224 and to at most 448."""
    scale = 2 ** (values.abs().amax(-1, keepdim=True).double() / 448).log2().ceil().float()
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


def test_each_part_of_a_group_is_rounded_under_its_own_scale_and_bf16_holds_the_result():
    torch.manual_seed(0)
    parts = torch.randn(50, 3, 20) * 1e-3, torch.randn(50, 3, 6) * 900
    stored = to_stored(torch.cat(parts, 2).flatten(1), 20, 6, torch.uint8)
    found = from_stored(stored, 20, 6, torch.bfloat16)
    assert stored.shape == (50, 3 * 32)
    assert torch.equal(found.float(), torch.cat([rounded(part) for part in parts], 2).flatten(1))
    assert torch.equal(from_stored(to_stored(found, 20, 6, torch.uint8), 20, 6, torch.bfloat16), found)


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("model", ["v3", "qwen3"])
def test_logits_are_those_of_transformers_with_a_rounded_cache(checkpoint, monkeypatch, model, kernels):
    oracle = tiny.oracle(checkpoint(model))
    exact = logits_of(oracle)
    update = transformers.DynamicCache.update

    def round_and_update(cache, keys, values, *rest, **named):
        return update(cache, rounded(keys), rounded(values), *rest, **named)

    monkeypatch.setattr(transformers.DynamicCache, "update", round_and_update)
    with torch.inference_mode():
        expected = torch.cat([oracle(torch.tensor([tokens]), use_cache=True).logits[0] for tokens in SEQUENCES])
    rank = open_rank(checkpoint(model), kernels=kernels, kv_cache_dtype="fp8", cache_tokens=256, max_num_seqs=2)
    for found in score_all(rank).values():
        # A value on the edge between two codes may go either way, so the largest error says little.
        assert (found - expected).abs().median() < (exact - expected).abs().median() / 5
