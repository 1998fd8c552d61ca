"""DeepGEMM compiles a kernel for each tiling as it meets it. Its own C++ says which tilings there are."""

import subprocess
from pathlib import Path

import pytest
from flashinfer.jit.env import FLASHINFER_CSRC_DIR, FLASHINFER_INCLUDE_DIR

from latentserve.kernels.cuda.flash.fp8 import changes_tiles

INTERNAL = FLASHINFER_CSRC_DIR / "nv_internal"
FLAGS = ["-std=c++17", "--gpu-architecture=sm_90a", "--expt-relaxed-constexpr", f"-I{INTERNAL / 'tensorrt_llm'}"]
# Of one of 8 ranks of R1: outputs, inputs and matrices.
MATMULS = [(2112, 7168, 1), (3072, 1536, 1), (7168, 2048, 1), (4608, 7168, 1), (512, 7168, 1), (7168, 256, 1)]
EXPERTS = [(4096, 7168, 32), (7168, 2048, 32)]
PROCESSORS = {"H100 SXM": 132, "H100 PCIe": 114, "H20": 78}


@pytest.fixture(scope="module")
def ask(nvcc, tmp_path_factory):
    program = tmp_path_factory.mktemp("deepgemm") / "tilings"
    folders = [f"-I{folder}" for folder in (INTERNAL, INTERNAL / "include", FLASHINFER_INCLUDE_DIR)]
    unused = ["-Xcompiler=-ffunction-sections", "-Xlinker=--gc-sections"]  # Its headers call on libraries.
    subprocess.run([nvcc, *FLAGS, *folders, *unused, Path(__file__).with_name("tilings.cu"), "-o", program], check=True)
    return lambda *arguments: subprocess.check_output([program, *map(str, arguments)], text=True)


@pytest.mark.parametrize("gpu", PROCESSORS)
def test_a_tiling_changes_only_at_the_numbers_of_tokens_that_a_start_prepares(ask, gpu):
    for shape in MATMULS + EXPERTS:
        tilings = dict(enumerate(ask(*shape, PROCESSORS[gpu], 16384).splitlines(), start=1))
        changes = [tokens for tokens, tiling in tilings.items() if tiling != tilings.get(tokens - 1)]
        assert len(changes) > 2 and all(map(changes_tiles, changes)), shape


@pytest.mark.parametrize("tokens", [1, 2048])
@pytest.mark.parametrize("shape", [MATMULS[0], EXPERTS[0]], ids=["products", "experts"])
def test_the_kernel_for_a_tiling_compiles(ask, nvcc, tmp_path, shape, tokens):
    source = tmp_path / "kernel.cu"
    source.write_text(ask(*shape, 132, tokens, "source"))
    subprocess.run([nvcc, *FLAGS, "-O3", "-cubin", source, "-o", tmp_path / "kernel.cubin"], check=True)
    assert b"fp8_gemm_kernel" in (tmp_path / "kernel.cubin").read_bytes()
