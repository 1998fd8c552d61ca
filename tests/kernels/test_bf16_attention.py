"""Attention that multiplies in bf16, with AVX-512 and with an emulated AMX."""

from dataclasses import replace

import pytest
import torch
from amx import emulated_products, emulating_compiler

from latentserve.kernels.choose import choose
from latentserve.kernels.types import AttentionShape, PrefillShape
from latentserve.workers.check.kernel_checks import REFERENCE, page_table, stored

CPU = torch.device("cpu")
LATENT = AttentionShape(17, 44, 10, 16, 0.2)
GROUPED = AttentionShape(6, 20, 36, 16, 0.2, 2, False, 57)
# The error relative to the result. A bf16 number is off by up to 2^-9 of its size, and the sum of two by 2^-18.
BOUNDS = {True: 2**-8, False: 2**-16}


@pytest.fixture(scope="module", params=["native", "amx"])
def kernels(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "amx":
            patch.setenv("CC", emulating_compiler())
        own = choose("cpu", CPU, torch.bfloat16, threads=3)
    before = request.param == "amx" and emulated_products(own)
    yield own
    assert request.param != "amx" or emulated_products(own) > before


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def attend(kernels, shape, table, query, cache):
    attention = kernels.attention(shape)
    attention.plan(table, causal=True)
    return attention.run(*query.tensor_split([-shape.rope], dim=2), cache)


def inputs(kernels, shape, table):
    torch.manual_seed(0)
    query = torch.randn(int(table.query_starts[-1]), shape.heads, shape.latent * shape.latent_in_key + shape.rope)
    return query, stored(kernels, torch.randn(len(table.pages) + 3, 16, shape.width), shape, shape.fp8)


@pytest.mark.parametrize("rounded", [True, False])
@pytest.mark.parametrize("shape", [LATENT, GROUPED, replace(LATENT, fp8=True)], ids=["latent", "window", "fp8"])
def test_paged_attention_loses_no_more_than_its_terms_do(kernels, shape, rounded):
    table = page_table([(1, 1), (1, 300), (19, 19), (20, 270)])
    query, cache = inputs(kernels, shape, table)
    found = attend(kernels, replace(shape, rounded=rounded), table, query, cache)
    for own, expected in zip(found, attend(REFERENCE, shape, table, query, cache), strict=True):
        assert error(own, expected) < BOUNDS[rounded]


@pytest.mark.parametrize("causal", [True, False])
def test_expanded_attention_with_rounded_inputs_is_close_to_float32(kernels, causal):
    torch.manual_seed(0)
    shape = PrefillShape(2, 40, 22, 0.16, rounded=True)
    key_rope = torch.randn(305, 1, 6).expand(-1, 2, -1)
    tensors = torch.randn(273, 2, 40), torch.randn(305, 2, 34), key_rope, torch.randn(305, 2, 22)
    results = []
    for backend in (kernels, REFERENCE):
        attention = backend.prefill_attention(shape)
        attention.plan([3, 270], [5, 300], causal, with_lse=True)
        results.append(attention.run(*tensors))
    for own, expected in zip(*results, strict=True):
        assert error(own, expected) < BOUNDS[True]


@pytest.mark.parametrize("shape", [LATENT, replace(LATENT, window=130)], ids=["whole", "window"])
def test_a_rounded_draft_has_the_very_sums_of_a_plain_decode(kernels, shape):
    """The drafts cross the end of a block of keys, and the window's start crosses another."""
    shape = replace(shape, rounded=True)
    table = page_table([(5, 260)])
    query, cache = inputs(kernels, shape, table)
    together, _ = attend(kernels, shape, table, query, cache)
    for token in range(5):
        alone = replace(page_table([(1, 256 + token)]), pages=table.pages)
        assert torch.equal(attend(kernels, shape, alone, query[token : token + 1], cache)[0][0], together[token])
