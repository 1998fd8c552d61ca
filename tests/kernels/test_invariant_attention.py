"""The CPU's attention gives a token the same bits in any chunk, on any count of threads, and behind any window."""

import platform
from dataclasses import replace

import pytest
import torch
from amx import emulating_compiler

from latentserve.kernels.cpu.deterministic import DeterministicCpuKernels
from latentserve.kernels.types import AttentionShape
from latentserve.workers.check.kernel_checks import REFERENCE, page_table, stored

LENGTH = 700
GROUPED = AttentionShape(6, 64, 64, 16, 0.2, 2, False)
SHAPES = {
    "latent": AttentionShape(17, 44, 10, 16, 0.2),
    "rounded": AttentionShape(5, 64, 32, 16, 0.2, rounded=True),
    "grouped": GROUPED,
    "window": replace(GROUPED, window=300),
    "more groups than a task takes": AttentionShape(3, 264, 264, 16, 0.05, 3, False, window=20, rounded=True),
    "grouped in fp8": replace(GROUPED, fp8=True, window=20),
    "a head to a group": replace(GROUPED, heads=2, window=300),
    "fp8": replace(GROUPED, heads=2, fp8=True),
}
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="These are x86's instructions.")
BUILDS = [
    "bfloat16",
    "float32",
    pytest.param("amx", marks=pytest.mark.slow),  # The emulator takes a signal for each instruction.
    *(pytest.param(march, marks=[ON_X86, pytest.mark.slow]) for march in ("haswell", "x86-64")),
]


@pytest.fixture(scope="module", params=BUILDS)
def backends(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param not in ("bfloat16", "float32"):
            patch.setenv("CC", emulating_compiler() if request.param == "amx" else f"cc -march={request.param}")
        dtype = torch.float32 if request.param == "float32" else torch.bfloat16
        return [DeterministicCpuKernels(dtype, threads) for threads in (1, 3)]


def attend(kernels, shape, table, query, cache):
    attention = kernels.attention(shape)
    attention.plan(table, causal=True)
    out, lse = attention.run(*query.tensor_split([-shape.rope], dim=2), cache)
    return torch.cat([out, lse[..., None]], dim=2)


def inputs(kernels, shape, table):
    torch.manual_seed(0)
    query = torch.randn(int(table.query_starts[-1]), shape.heads, shape.latent * shape.latent_in_key + shape.rope)
    return query, stored(kernels, torch.randn(len(table.pages) + 3, 16, shape.width), shape, shape.fp8)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_decodes_drafts_and_chunks_have_the_bits_of_one_prefill(backends, shape):
    first = 250
    whole = page_table([(LENGTH - first, LENGTH)])
    query, cache = inputs(backends[0], shape, whole)
    expected = attend(backends[0], shape, whole, query, cache)
    exact = attend(REFERENCE, shape, whole, query, cache)
    assert (expected - exact).norm() < exact.norm() * (2**-8 if shape.rounded else 2**-16)
    for start, end in [(250, 251), (254, 259), (256, 257), (490, 530), (555, 556), (599, 602), (640, 700)]:
        released = max(0, start + 1 - shape.window) // 16
        table = page_table([(end - start, end - 16 * released)])
        table = replace(table, pages=whole.pages[released:], skipped=torch.tensor([16 * released], dtype=torch.int32))
        own = slice(start - first, end - first)
        for kernels in backends:
            assert torch.equal(attend(kernels, shape, table, query[own], cache), expected[own]), (start, end)


def test_segments_that_take_several_rounds_are_merged_in_order(backends):
    """Each segment's results take 2 MB, and a round keeps 8."""
    shape = AttentionShape(32, 1024, 32, 16, 0.05, rounded=True)
    table = page_table([(16, 1700)])
    query, cache = inputs(backends[0], shape, table)
    assert torch.equal(*(attend(kernels, shape, table, query, cache) for kernels in backends))
