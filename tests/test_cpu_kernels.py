"""The C kernels against the reference, at every vector width that they can be built for."""

import math
import os
import random

import pytest
import torch

from latentserve.kernels.choose import choose
from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import NO_SLOT, AttentionShape, KernelsUnavailable, PageTable

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)


@pytest.fixture(scope="module", params=[(torch.float32, 0), *((torch.bfloat16, lanes) for lanes in (0, 4, 8))], ids=str)
def kernels(request):
    dtype, lanes = request.param
    with pytest.MonkeyPatch.context() as patch:
        if lanes:
            patch.setenv("CC", f"{os.environ.get('CC', 'cc')} -DLANES={lanes}")
        return CpuKernels(dtype, threads=3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weights(kernels, *shape):
    """The same values, packed for both."""
    stack = (torch.randn(shape) * shape[-1] ** -0.5).to(kernels.dtype)
    return kernels.pack(stack, *shape), REFERENCE.pack(stack, *shape)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("tokens", [1, 2, 7, 13, 130])
def test_linear_layers_match(kernels, tokens):
    for outputs, inputs in [(1, 1), (37, 51), (300, 1100)]:
        x, (own, plain) = torch.randn(tokens, inputs + 3)[:, 3:], weights(kernels, 1, outputs, inputs)
        close(kernels.linear(x, own), REFERENCE.linear(x, plain))
    x, (own, plain) = torch.randn(tokens, 5, 40)[..., :33], weights(kernels, 5, 21, 33)
    close(kernels.head_linear(x, own), REFERENCE.head_linear(x, plain))


@pytest.mark.parametrize("tokens", [1, 9, 200])
def test_experts_match_and_other_ranks_experts_add_nothing(kernels, tokens):
    x, gate_up, down = torch.randn(tokens, 50), weights(kernels, 6, 2 * 27, 50), weights(kernels, 6, 50, 27)
    experts, shares = torch.rand(tokens, 10).topk(3).indices.int() - 2, torch.rand(tokens, 3)
    close(kernels.moe(x, experts, shares, gate_up[0], down[0]), REFERENCE.moe(x, experts, shares, gate_up[1], down[1]))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "counts", [[(1, 700)], [(1, 1), (40, 40), (3, 100), (1, 0), (70, 333)]], ids=["split", "ragged"]
)
def test_paged_attention_matches(kernels, counts, causal):
    shape, queries, lengths = AttentionShape(5, 44, 10, 16, 0.2), *zip(*counts, strict=True)
    used = [math.ceil(length / 16) for length in lengths]
    parts = [0, *queries], lengths, [0, *used], random.Random(0).sample(range(64), sum(used))
    starts, lengths, page_starts, pages = (torch.tensor(part, dtype=torch.int32) for part in parts)
    table = PageTable(starts.cumsum(0).int(), lengths, page_starts.cumsum(0).int(), pages)
    query, cache = torch.randn(sum(queries), 5, 54), torch.randn(64, 16, 54).to(kernels.dtype)
    results = []
    for backend in (kernels, REFERENCE):
        attention = backend.attention(shape)
        attention.plan(table, causal)
        results.append(attention.run(query[..., :44], query[..., 44:], cache))
    close(*results)


def test_rotating_and_storing_matches_and_skips_tokens_without_a_slot(kernels):
    query, rows, weight, turns = torch.randn(4, 3, 20), torch.randn(4, 50), torch.randn(42), torch.randn(4, 4, 2)
    slots, results = torch.tensor([17, NO_SLOT, 0, 30], dtype=torch.int32), []
    for backend in (kernels, REFERENCE):
        own, cache = query.clone(), torch.zeros(2, 16, 50, dtype=kernels.dtype)
        backend.rotate_and_store(own[..., 12:], rows, weight, 1e-6, turns, slots, cache)
        results.append((own, cache))
    torch.testing.assert_close(*results)
    assert results[0][1].flatten(0, 1).any(1).nonzero().flatten().tolist() == [0, 17, 30]


def test_draws_match(kernels):
    logits, keys = torch.randn(200, 1000) * 3, torch.randint(2**32, (200, 2))
    logits[:, ::3] = -math.inf
    assert kernels.draw(logits, keys).tolist() == REFERENCE.draw(logits, keys).tolist()


def test_without_a_compiler_auto_says_so_and_takes_the_reference(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert choose("auto", CPU, torch.float32, 1).name == "reference"
    assert "need a C compiler" in caplog.text
    with pytest.raises(KernelsUnavailable, match="need a C compiler"):
        choose("cpu", CPU, torch.float32, 1)
