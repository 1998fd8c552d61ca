"""The C kernels' quantized products, in every layout and instruction set, against the dequantized weights."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from amx import emulated_products, emulating_compiler

from latentserve.kernels.cpu import build, codecs
from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.quantized import Quantized
from latentserve.kernels.reference import Kernels
from latentserve.workers.check.codec_checks import already_rounded, assert_product, integer_products, with_extremes
from latentserve.workers.check.random_weights import FORMATS, random_quantized
from latentserve.workers.checkpoint.gguf.types import lattice_format

# Between them, these take every path of codec/dot.h: each length of partial sum, signed bytes, and a table.
TELLING = ["Q4_K", "Q5_1", "Q6_K", "IQ4_XS", "Q8_0"]
# The compiler's target, and the flag in /proc/cpuinfo that it needs.
X86 = {
    "AVX-512 with VNNI": ("cascadelake", "avx512_vnni"),
    "AVX-512": ("skylake-avx512", "avx512bw"),
    "AVX2": ("haswell", "avx2"),
    "SSE4": ("nehalem", "sse4_2"),
}
ARM = {"NEON's dot product": "armv8.2-a+dotprod", "NEON": "armv8-a"}
CROSS_COMPILER = "aarch64-linux-gnu-gcc"


@pytest.fixture(scope="module")
def rounding():
    return CpuKernels(torch.bfloat16, 3)


@pytest.fixture(scope="module")
def exact():
    return CpuKernels(torch.float32, 3)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", FORMATS)
def test_a_layout_loses_no_value_and_takes_the_bytes_that_plan_says(exact, name):
    format = FORMATS[name]
    matrix = random_quantized(format, 64, 811)
    packed = exact.pack([matrix], 1, 64, 811, format)
    assert packed.data.nbytes == 64 * format.row_bytes(811)
    torch.testing.assert_close(exact.linear(torch.eye(811), packed).T, matrix.dequantize(), atol=1e-8, rtol=1e-6)
    rows = exact.lookup(torch.tensor([-1, 0, 37, 63, 64]), packed)
    torch.testing.assert_close(rows[1:4], matrix.dequantize()[[0, 37, 63]], atol=1e-8, rtol=1e-6)
    assert not rows[[0, 4]].any()


@pytest.mark.parametrize("name", FORMATS)
def test_integer_products_are_exact_for_any_count_of_tokens(rounding, name):
    integer_products(rounding, FORMATS[name])


@pytest.mark.parametrize(("name", "run"), [("Q4_K", 128), ("Q8_0", 32)])
def test_activations_go_to_the_nearest_of_255_levels_and_an_outlier_spoils_only_its_run(rounding, name, run):
    matrix = random_quantized(FORMATS[name], 40, 512)
    x = torch.randn(5, 512)
    x[1, 7] = 30
    x[2, :256] = 0
    runs = x.view(5, -1, run)
    scales = runs.abs().amax(-1, keepdim=True) / 127
    nearest = ((runs / scales).nan_to_num().round() * scales).flatten(1)
    assert_product(rounding.linear(x, rounding.pack([matrix], 1, 40, 512, matrix.format)), nearest, matrix)


def test_each_head_has_its_own_matrix_and_may_share_its_input(rounding):
    heads = [random_quantized(FORMATS["Q5_1"], 21, 96) for _ in range(3)]
    packed = rounding.pack(heads, 3, 21, 96, heads[0].format)
    for x in (already_rounded(9, 3, 128)[..., :96], already_rounded(9, 1, 96).expand(-1, 3, -1)):
        found = rounding.head_linear(x, packed)
        for head, matrix in enumerate(heads):
            assert_product(found[:, head], x[:, head], matrix)


@pytest.mark.parametrize("tokens", [1, 9, 700])
def test_experts_of_two_layouts_match_the_reference(exact, rounding, tokens):
    """Some picks are other ranks' experts. Rounding twice to 8 bits costs about a hundredth each time."""
    stacks = [
        [random_quantized(FORMATS[name], *shape) for _ in range(4)]
        for name, shape in [("Q4_K", (2 * 96, 256)), ("Q8_0", (256, 96))]
    ]
    x = torch.randn(tokens, 256)
    picks = torch.rand(tokens, 6).topk(3).indices.int() - 1
    shares = torch.rand(tokens, 3)

    def result(kernels):
        packed = [kernels.pack(stack, 4, *stack[0].shape, stack[0].format) for stack in stacks]
        return kernels.moe(x, picks, shares, *packed)

    expected = result(Kernels(torch.device("cpu"), torch.float32))
    assert (result(exact) - expected).norm() < 1e-5 * expected.norm()
    assert (result(rounding) - expected).norm() < 0.02 * expected.norm()


# codec/amx_tile.h sees only a format's run, its group, and whether it has a base or offsets. These are all the kinds.
AMX_FORMATS = FORMATS | {"IQ3_S": lattice_format("IQ3_S")}
AMX_CASES = ["Q4_K", "Q6_K", "Q8_0", *(pytest.param(n, marks=pytest.mark.slow) for n in ("Q2_K", "GPTQ-8", "IQ3_S"))]


@pytest.mark.parametrize("name", AMX_CASES)
def test_amx_gives_the_bits_that_vectors_give_and_runs_only_when_it_is_chosen(name, monkeypatch):
    monkeypatch.setenv("CC", emulating_compiler())
    kernels = CpuKernels(torch.bfloat16, 2)
    matrix = with_extremes(AMX_FORMATS[name], 37, 424)
    packed = kernels.pack([matrix], 1, 37, 424, matrix.format)
    x = torch.cat([already_rounded(17, 424), torch.randn(18, 424)])
    results, counts = [], [emulated_products(kernels)]
    for amx in (0, 1):
        kernels.tuner.apply({"amx": amx})
        results.append(kernels.linear(x, packed))
        counts.append(emulated_products(kernels))
    assert counts[0] == counts[1] < counts[2]
    assert torch.equal(*results)
    assert_product(results[1][:17], x[:17], matrix)


def test_parts_of_the_wrong_size_never_reach_the_c_code(exact):
    matrix = random_quantized(FORMATS["Q4_0"], 8, 64)
    with pytest.raises(AssertionError):
        exact.pack([Quantized(matrix.format, matrix.codes, matrix.scales[:, :1])], 1, 8, 64, matrix.format)


def run_alone(compiler, emulator, format, folder):
    """One product, by a program that is built for the processor."""
    matrix = with_extremes(format, 37, 296)
    x = already_rounded(9, 296)
    for name, part in (matrix.parts | {"x": x}).items():
        (folder / name).write_bytes(part.contiguous().view(torch.uint8).numpy().tobytes())
    source = Path(__file__).with_name("one_product.c")
    options = [*build.OPTIONS, *codecs.flags(format), f"-I{build.FOLDER}", "-static"]
    subprocess.run([*compiler, *options, source, "-lm", "-o", folder / "product"], check=True)
    for tokens in (1, 3, 9):
        command = [*emulator, folder / "product", "37", "296", str(tokens)]
        output = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=60).stdout
        assert_product(torch.frombuffer(bytearray(output), dtype=torch.float32).view(tokens, 37), x[:tokens], matrix)


def cases(sets):
    """The plain sets treat all layouts alike, but for their tables and signs."""
    plain = ("SSE4", "NEON", "AVX-512 with VNNI", "AVX-512")
    return [(each, name) for each in sets for name in (["Q4_K", "IQ4_XS"] if each in plain else TELLING)]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="This machine's compiler is not for x86-64.")
@pytest.mark.parametrize(("instructions", "name"), cases(X86))
def test_products_are_exact_on_x86(instructions, name, tmp_path):
    target, flag = X86[instructions]
    emulator = []
    if flag not in Path("/proc/cpuinfo").read_text().split():
        if "512" in flag or not shutil.which("qemu-x86_64"):
            pytest.skip(f"This processor has no {instructions}, and no emulator here has it.")
        emulator = ["qemu-x86_64", "-cpu", "max"]
    run_alone([*os.environ.get("CC", "cc").split(), f"-march={target}"], emulator, FORMATS[name], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("instructions", "name"), cases(ARM))
def test_products_are_exact_on_arm(instructions, name, tmp_path):
    if not shutil.which(CROSS_COMPILER) or not shutil.which("qemu-aarch64"):
        pytest.skip("There is no emulator for Arm here; install Debian's qemu-user and gcc-aarch64-linux-gnu.")
    run_alone([CROSS_COMPILER, f"-march={ARM[instructions]}"], ["qemu-aarch64", "-cpu", "max"], FORMATS[name], tmp_path)
