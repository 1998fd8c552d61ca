"""Formats whose keys index a codebook, on every backend. test_gguf_weights.py checks `dequantize` against `gguf`."""

import shutil

import pytest
import torch
from device_watch import watched
from test_codecs import CROSS_COMPILER, run_alone

from latentserve.kernels import stacks
from latentserve.kernels.choose import choose
from latentserve.kernels.quantized import dequantize
from latentserve.kernels.reference import Kernels
from latentserve.workers.check.codec_checks import already_rounded, assert_product
from latentserve.workers.check.random_weights import random_quantized
from latentserve.workers.checkpoint.gguf.types import LATTICES, lattice_format

CPU = torch.device("cpu")
# Between them, these have each width of a run, each kind of sign and each size of a group.
TELLING = ["IQ1_M", "IQ2_XXS", "IQ3_S"]
COMPILED = [name if name in TELLING else pytest.param(name, marks=pytest.mark.slow) for name in LATTICES]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", COMPILED)
def test_the_c_kernels_keep_every_value_in_the_bytes_that_plan_says(name):
    format = lattice_format(name)
    exact, rounding = (choose("cpu", CPU, dtype, 1) for dtype in (torch.float32, torch.bfloat16))
    for inputs in (40, 352, 2048):
        matrix = random_quantized(format, 64, inputs)
        packed = exact.pack([matrix], 1, 64, inputs, format)
        assert packed.data.nbytes == 64 * format.row_bytes(inputs)
        assert torch.equal(exact.lookup(torch.arange(64), packed), matrix.dequantize())
        packed = rounding.pack([matrix], 1, 64, inputs, format)
        for tokens in (1, 4, 20):
            x = already_rounded(tokens, inputs)
            assert_product(rounding.linear(x, packed), x, matrix)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="There is no AVX2 here.")
@pytest.mark.parametrize("name", TELLING)
def test_products_are_exact_without_byte_permutes(name, tmp_path):
    run_alone(["cc", "-march=haswell"], [], lattice_format(name), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", TELLING)
def test_products_are_exact_on_arm(name, tmp_path):
    if not shutil.which(CROSS_COMPILER) or not shutil.which("qemu-aarch64"):
        pytest.skip("There is no emulator for Arm here; install Debian's qemu-user and gcc-aarch64-linux-gnu.")
    compiler = [CROSS_COMPILER, "-march=armv8.2-a+dotprod"]
    run_alone(compiler, ["qemu-aarch64", "-cpu", "max"], lattice_format(name), tmp_path)


@pytest.mark.parametrize("name", LATTICES)
def test_a_stack_keeps_every_value_and_is_no_larger_than_planned(name):
    format = lattice_format(name)
    for inputs in (8, 352, 512):
        matrices = [random_quantized(format, 5, inputs) for _ in range(2)]
        held = stacks.pack(matrices, 2, 5, inputs, format, CPU)
        assert held.data.nbytes + held.parts["scales"].nbytes + held.parts["steps"].nbytes <= 10 * format.row_bytes(
            inputs
        )
        assert torch.equal(stacks.dequantize(held, 1), matrices[1].dequantize())


@pytest.mark.parametrize("name", LATTICES)
def test_triton_dequantizes_every_weight_exactly(name):
    format = lattice_format(name)
    kernels = choose("triton", CPU, torch.float32, 1)
    matrices = [random_quantized(format, 19, 296) for _ in range(2)]
    chosen = [*range(32), *range(32, 296, 9), 295]
    x = torch.eye(296)[chosen, None].expand(-1, 2, -1)
    found = kernels.head_linear(x, kernels.pack(matrices, 2, 19, 296, format))
    assert torch.equal(found[:, 1], matrices[1].dequantize().T[chosen])


def test_a_lookup_neither_waits_for_the_device_nor_copies_to_it():
    format = lattice_format("IQ2_S")
    kernels = Kernels(torch.device("meta"), torch.bfloat16)
    table = kernels.pack([random_quantized(format, 9, 64)], 1, 9, 64, format)
    with watched(), torch.inference_mode():
        assert kernels.lookup(torch.arange(3, device="meta"), table).shape == (3, 64)


@pytest.mark.parametrize(("start", "stop"), [(256, 512), (128, 384), (96, 104), (32, 61), (20, 300)])
def test_a_cut_of_the_columns_keeps_its_values(start, stop):
    matrix = random_quantized(lattice_format("IQ2_XS"), 3, 512)
    assert torch.equal(dequantize(matrix.columns(range(start, stop))), matrix.dequantize()[:, start:stop])
