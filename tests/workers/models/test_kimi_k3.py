"""Kimi K3 against Moonshot's code, and K3.1 against llama.cpp, by their recorded logits."""

import functools

import pytest
import tiny_k3
from groups import open_group
from score_on_ranks import score_all

LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 256, "cache_tokens": 768}
DATA = {"data_parallel_attention": True}
CASES = [
    ("k3", 1, {"kernels": "reference"}),
    ("k3", 1, {"kernels": "cpu"}),
    ("k3", 2, {"kernels": "reference", "cpu_experts": "all"}),
    ("k3", 3, {"kernels": "cpu"}),
    ("k3", 3, {"kernels": "cpu", "pipeline_parallel": 3}),
    ("k3", 2, {"kernels": "cpu", **DATA}),
    ("k31", 1, {"kernels": "cpu"}),
    ("k31", 2, {"kernels": "cpu"}),
    ("k31", 3, {"kernels": "reference"}),
    ("k31", 4, {"kernels": "reference", "pipeline_parallel": 2, **DATA}),
]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(lambda name: tiny_k3.write(name, tmp_path_factory.mktemp(name)))


def largest_error(name, path, ranks=1, **options):
    with open_group(path, ranks, **LIMITS | options) as [leader, *_]:
        found = score_all(leader).values()
    return max(float((logits[:, tiny_k3.KEPT] - tiny_k3.expected(name)).abs().max()) for logits in found)


@pytest.mark.parametrize(("name", "ranks", "options"), CASES, ids=str)
def test_logits_match_the_oracle_in_prefill_chunks_and_decode(published, name, ranks, options):
    assert largest_error(name, published(name), ranks, **options) < 1e-3
