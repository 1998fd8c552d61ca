"""The C kernels' matmuls on bf16 and FP8 weights, with each instruction set that multiplies them."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from amx import emulated_products, emulating_compiler, refusing

from latentserve.kernels.cpu import build
from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.formats import FP8
from latentserve.kernels.quantized import Quantized
from latentserve.workers.check.kernel_checks import fp8_and_meant

COMPILERS = {
    "native": lambda: os.environ.get("CC", "cc"),
    "FMA": lambda: f"{os.environ.get('CC', 'cc')} -DLANES=8",
    "AMX": emulating_compiler,
}
# Between them these end inside a pair, a chunk, a block of FP8 and a slab. Whole chunks of bf16 are stored narrow.
WEIGHTS = [("bf16", 51), ("bf16", 531), ("bf16", 576), ("fp8", 1), ("fp8", 301)]
TOKENS = [1, 2, 7, 8, 9, 16, 17, 32, 35, 50]
OUTPUTS = 37


def built_by(compiler):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", compiler)
        return CpuKernels(torch.bfloat16, 3)


@pytest.fixture(scope="module", params=COMPILERS)
def kernels(request):
    return built_by(COMPILERS[request.param]())


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def matrix_of(kernels, kind, inputs):
    """Return the packed matrix, and its values in float64."""
    if kind == "fp8":
        rows, meant = fp8_and_meant(1, OUTPUTS, inputs)
        return kernels.pack(rows, 1, OUTPUTS, inputs, FP8), meant[0].double()
    values = (torch.randn(1, OUTPUTS, inputs) * inputs**-0.5).bfloat16()
    return kernels.pack(values, 1, OUTPUTS, inputs), values[0].double()


def sixteen_bits(*shape):
    """Random numbers that two bf16 terms hold exactly, and one does not."""
    return (torch.randn(shape).view(torch.int32) & -256).view(torch.float32)


def as_multiplied(kernels, kind, x):
    cpu = Path("/proc/cpuinfo")
    rounds = kernels.native.panel_width() == 32 and cpu.exists() and "avx512_bf16" in cpu.read_text().split()
    return (x.bfloat16() if rounds and kind == "fp8" else x).double()


def assert_exact(found, expected):
    torch.testing.assert_close(found.double(), expected, atol=5e-6, rtol=1e-6)


@pytest.mark.parametrize(("kind", "inputs"), WEIGHTS)
def test_only_fp8_rounds_the_activations_and_a_row_has_the_same_bits_in_any_batch(kernels, kind, inputs):
    packed, values = matrix_of(kernels, kind, inputs)
    x = sixteen_bits(max(TOKENS) + 1, inputs)
    x[-1] = torch.nan
    whole = kernels.linear(x, packed)
    assert_exact(whole[:-1], as_multiplied(kernels, kind, x[:-1]) @ values.T)
    for tokens in TOKENS:
        assert torch.equal(kernels.linear(x[-1 - tokens : -1], packed), whole[-1 - tokens : -1])


def test_every_fp8_number_keeps_its_value(kernels):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    matrix = Quantized(FP8, codes[:, None].repeat(1, 2), torch.ones(len(codes), 1))
    found = kernels.linear(torch.eye(2), kernels.pack([matrix], 1, len(codes), 2, FP8))
    assert torch.equal(found, codes.view(torch.float8_e4m3fn).float().expand(2, -1))


def test_experts_give_a_token_the_same_bits_alone_and_among_others(kernels):
    """An expert's rows lie at uneven distances."""
    gate_up, down = (torch.randn(3, *shape).bfloat16() / 8 for shape in [(2 * 20, 64), (64, 20)])
    packed = [kernels.pack(part, *part.shape) for part in (gate_up, down)]
    x, shares, picks = torch.randn(60, 64), torch.rand(60, 2), torch.rand(60, 3).topk(2).indices.int()
    together = kernels.moe(x, picks, shares, *packed)
    for token in range(0, 60, 3):
        alone = kernels.moe(*(part[token : token + 1] for part in (x, picks, shares)), *packed)
        assert torch.equal(alone[0], together[token])


def test_weights_may_be_a_view_that_starts_anywhere_or_is_transposed():
    kernels, flat = CpuKernels(torch.bfloat16, 1), torch.randn(1 + 64 * 64).bfloat16()
    for matrix in (flat[1:].view(64, 64), flat[1:].view(64, 64).T, flat[:-1].view(64, 64).T):
        assert torch.equal(kernels.linear(torch.eye(64), kernels.pack([matrix], 1, 64, 64)), matrix.T.float())


def test_float32_rounds_no_activation_for_fp8_weights():
    kernels, x = CpuKernels(torch.float32, 1), torch.randn(9, 301)
    packed, values = matrix_of(kernels, "fp8", 301)
    assert_exact(kernels.linear(x, packed), x.double() @ values.T)


@pytest.mark.parametrize("refused", [False, True])
def test_amx_multiplies_even_one_row_unless_linux_refuses_it(refused, monkeypatch, tmp_path):
    """A library keeps the first answer that it gets, so this loads a copy."""
    compiler, built = emulating_compiler(refused), build.build
    monkeypatch.setattr(build, "build", lambda *arguments: shutil.copy(built(*arguments), tmp_path))
    kernels, x = built_by(compiler), sixteen_bits(1, 64)
    with refusing(kernels) if refused else contextlib.nullcontext():
        packed, values = matrix_of(kernels, "bf16", 64)
        before = emulated_products(kernels)
        assert_exact(kernels.linear(x, packed), x.double() @ values.T)
    assert (emulated_products(kernels) == before) == refused
