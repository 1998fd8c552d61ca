"""The C kernels at every vector width, and the Triton kernels in the interpreter, against the reference."""

import functools
import os

import pytest
import torch
import triton_bounds
from kernel_list import every_kernel

from latentserve.kernels.choose import choose
from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.cuda.matmul import QUANTIZED_IN_MATMUL
from latentserve.kernels.types import AttentionShape, Capacity, KernelsUnavailable
from latentserve.workers.check.kernel_checks import CHECKS, fp8_weights, page_table, paged_attention, values
from latentserve.workers.executor.graphs import padded

CPU = torch.device("cpu")
# The interpreter cannot multiply bf16, so float16 stands in for it.
BACKENDS = ["cpu float32", "cpu bfloat16", "cpu bfloat16 4", "cpu bfloat16 8", "triton float32", "triton float16"]


@pytest.fixture(scope="module", params=BACKENDS)
def kernels(request):
    name, dtype, *lanes = request.param.split()
    with pytest.MonkeyPatch.context() as patch:
        if lanes:
            patch.setenv("CC", f"{os.environ.get('CC', 'cc')} -DLANES={lanes[0]}")
        return choose(name, CPU, getattr(torch, dtype), threads=3)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_a_backend_matches_the_reference_in(kernels, check):
    run_check(check, kernels)


@functools.cache
def run_check(check, kernels):
    """Return the Triton kernels that it launched."""
    torch.manual_seed(0)
    with triton_bounds.watching() as launched:
        check(kernels)
    return launched


@pytest.mark.parametrize("kernels", ["triton float16"], indirect=True)
def test_every_triton_kernel_runs_within_bounds_and_on_poisoned_memory(kernels):
    """A new kernel fails this until one of `CHECKS` launches it."""
    quantizing = TritonKernels(CPU, torch.float16, Chip(2, 227 << 10, 90))
    quantizing.selection.trusted = "triton in FP8"
    weights = fp8_weights(kernels, 1, 200, 300)[0]
    with triton_bounds.watching() as launched:
        for tokens in (3, QUANTIZED_IN_MATMUL + 1):
            assert quantizing.linear(values(kernels, tokens, 300)[0], weights).isfinite().all()
    assert launched.union(*(run_check(check, kernels) for check in CHECKS)) == every_kernel()


def test_without_a_compiler_auto_says_so_and_takes_the_reference(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert choose("auto", CPU, torch.float32, 1).name == "reference"
    assert "need a C compiler" in caplog.text
    with pytest.raises(KernelsUnavailable, match="need a C compiler"):
        choose("cpu", CPU, torch.float32, 1)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_narrow_weights_lose_no_bit_and_a_matrix_with_too_many_outliers_stays_whole(lanes, monkeypatch):
    if choose("cpu", CPU, torch.bfloat16, 1).native.panel_width() != 2 * lanes:  # Any flag costs another build.
        monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -DLANES={lanes}")
    kernels, _ = choose("cpu", CPU, torch.bfloat16, 2), torch.manual_seed(0)
    matrix = (torch.randn(70, 1024) * torch.logspace(-30, 30, 70)[:, None]).bfloat16()
    matrix[3], matrix[5, ::500], matrix[69, -1], matrix[0, 0] = 0, 0, -1e-9, -1e-37
    for weight, narrow in [(matrix, True), (matrix * (torch.rand(70, 1024) < 0.5), False)]:
        packed = kernels.pack([weight], 1, 70, 1024)
        assert (packed.data[0, 0].nbytes < 0.77 * 1024 * 4 * lanes) == narrow
        assert torch.equal(kernels.linear(torch.eye(1024), packed), weight.T.float())
        assert torch.equal(kernels.linear(torch.eye(1024)[-2:], packed), weight.T[-2:].float())


@pytest.mark.parametrize("kernels", [name for name in BACKENDS if "cpu" in name], indirect=True)
def test_a_decode_with_few_heads_to_a_group_matches_the_reference(kernels):
    """These widths fill whole vectors, so the C kernels attend along the keys."""
    batches = [[(1, 301)], [(1, 1), (1, 6), (3, 40)]]
    paged_attention(kernels, AttentionShape(18, 32, 32, 16, 0.2, 18, False, 57), batches)
    paged_attention(kernels, AttentionShape(3, 64, 32, 16, 0.2), batches)


@pytest.mark.parametrize("kernels", [name for name in BACKENDS if "cpu" in name], indirect=True)
@pytest.mark.parametrize("heads", [3, 20, 140])
def test_a_draft_has_the_very_sums_of_a_plain_decode_at_its_position(kernels, heads):
    """The drafts cross the lengths at which the threads share out the keys differently."""
    torch.manual_seed(0)
    attention = kernels.attention(AttentionShape(heads, 64, 32, 16, 0.2))
    cache = torch.randn(60, 16, 96).to(kernels.dtype)

    def attend(query, keys):
        table = page_table([(len(query), keys)])
        table.pages.copy_(torch.arange(len(table.pages)))
        attention.plan(table, causal=True)
        return attention.run(*query.split(64, 2), cache)[0]

    for keys in (40, 200, 295, 775):
        query = torch.randn(16, heads, 96)
        alone = [attend(query[token : token + 1], keys - 15 + token) for token in range(16)]
        assert torch.equal(attend(query, keys), torch.cat(alone))


@pytest.mark.parametrize("kernels", ["triton float32"], indirect=True)
def test_drafts_keep_the_grid_and_the_addresses_of_a_recorded_decode(kernels):
    shape = AttentionShape(5, 44, 10, 16, 0.2)
    fixed, plain = kernels.attention(shape, Capacity(4, 40)), kernels.attention(shape)
    (query, _), (cache, _) = values(kernels, 4, 5, 54), values(kernels, 40, 16, 54)
    launches = set()
    for counts in ([(1, 30)] * 4, [(4, 150)], [(2, 17), (1, 40)]):
        table = page_table(counts)
        fixed.plan(padded(table, 4), causal=True)
        plain.plan(table, causal=True)
        launches.add((len(fixed.table[0]), fixed.splits, *(part.data_ptr() for part in fixed.table)))
        tokens = int(table.query_starts[-1])
        expected, _ = plain.run(*query[:tokens].split(44, 2), cache)
        torch.testing.assert_close(fixed.run(*query.split(44, 2), cache)[0][:tokens], expected)
    assert len(launches) == 1


@pytest.mark.parametrize("kernels", ["cpu float32", "triton float32"], indirect=True)
def test_a_backend_names_the_operations_that_it_leaves_to_the_reference(kernels):
    assert kernels.fallbacks() == {"cpu": [], "triton": ["lookup", "threshold"]}[kernels.name]
