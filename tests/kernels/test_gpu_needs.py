"""What a machine lacks for the GPU path is named, with its remedy, before any weights are fetched."""

import os
import subprocess
import sys
import types

import pytest
import shapes
import torch
import torch.distributed as dist
import torch.nn.functional as F

from latentserve.kernels import choose as choosing
from latentserve.kernels.cuda import needs
from latentserve.kernels.reference import Kernels
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.rank import Rank, RankContext

GPU = torch.device("cuda", 0)


def refusal(**options):
    def fetch():
        pytest.fail("The weights were fetched.")

    with pytest.raises(StartupError) as caught:
        Rank(
            RankContext(dist.HashStore(), device="cuda"),
            Options(device="cuda", **options),
            declared_model(shapes.DEMO),
            fetch,
        )
    [line] = str(caught.value).splitlines()
    return line


def program(path, script=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o700)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A folder that is the whole path and holds Python's headers, on a machine whose torch sees a GPU."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(needs, "python_headers", lambda: tmp_path)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv" / "python"))
    for name in ("CC", "TRITON_INTERPRET", "FLASHINFER_NVCC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    program(tmp_path / "gcc")
    (tmp_path / "Python.h").touch()
    return tmp_path


def test_a_torch_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA; install PyPI's default build, or add --device cpu" in refusal()


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (None, "no NVIDIA driver here; install driver 580 or later"),
        (12080, "driver is for CUDA 12.8, and this torch is for CUDA 13.0; install driver 580 or later"),
        (13000, "No GPU can be used (torch's two lines); check nvidia-smi and CUDA_VISIBLE_DEVICES"),
    ],
)
def test_no_driver_an_old_one_and_no_visible_gpu(monkeypatch, tmp_path, version, message):
    def init():
        raise RuntimeError("torch's\ntwo lines")

    if version:
        source = f"int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}"
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "driver.so"], input=source.encode(), check=True)
    monkeypatch.setattr(needs, "DRIVER_LIBRARY", str(tmp_path / "driver.so"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", init)
    assert message in refusal()


@pytest.mark.parametrize("kernels", ["auto", "triton", "flashinfer"])
def test_tritons_missing_tools_stop_the_start(machine, monkeypatch, kernels):
    (machine / "Python.h").unlink()
    assert "Triton needs Python.h; install python3-dev" in refusal(kernels=kernels)
    (machine / "gcc").unlink()
    assert "a C compiler and Python.h; install build-essential and python3-dev" in refusal(kernels=kernels)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "CC='no-such-compiler' is no program; correct it, or add --kernels reference" in refusal(kernels=kernels)
    assert choosing.choose("reference", GPU, torch.bfloat16, 1).name == "reference"


def test_the_headers_are_sought_where_triton_tells_its_compiler_to_look(monkeypatch, tmp_path):
    from triton.runtime.build import _build

    program(tmp_path / "cc", f'printf "%s\\n" "$@" > {tmp_path}/arguments')
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    _build("launcher", "launcher.c", str(tmp_path), [], [], [], [])
    assert f"-I{needs.python_headers()}" in (tmp_path / "arguments").read_text().splitlines()


@pytest.fixture
def build_with_ninja(monkeypatch, tmp_path):
    """Both backends load without a GPU, and FlashInfer's first use is its own call of ninja.

    Ask for it before `machine`, so that Triton is imported with its interpreter on, as the other tests need it.
    """
    flash = pytest.importorskip("latentserve.kernels.cuda.flash.backend", reason="`make test` installs FlashInfer.")
    from flashinfer.jit.cpp_ext import run_ninja

    def prove():
        run_ninja(tmp_path, tmp_path / "build.ninja", verbose=False)

    triton = types.SimpleNamespace(name="triton", prove=lambda: None)
    flashinfer = types.SimpleNamespace(name="flashinfer", prove=prove)
    monkeypatch.setattr("latentserve.kernels.cuda.backend.TritonKernels", lambda *arguments, **options: triton)
    monkeypatch.setattr(flash, "FlashInferKernels", lambda *arguments, **options: flashinfer)


def test_flashinfer_finds_ninja_beside_the_interpreter(build_with_ninja, machine):
    program(machine / "venv" / "ninja")
    assert choosing.choose("auto", GPU, torch.bfloat16, 1).name == "flashinfer"
    assert os.environ["PATH"].startswith(f"{machine}:")


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (["ninja"], "FlashInfer needs the CUDA toolkit, and there is no nvcc"),
        (["bin/nvcc"], "FlashInfer needs ninja"),
        (["ninja", "bin/nvcc"], "did not load (Ninja build failed"),
    ],
)
def test_auto_says_what_flashinfer_lacks_and_takes_triton(build_with_ninja, machine, caplog, tools, message):
    for tool in tools:
        program(machine / tool, "exit 1")
    assert choosing.choose("auto", GPU, torch.bfloat16, 1).name == "triton"
    assert message in caplog.text


def test_expanded_attention_never_lets_torch_choose_cudnn(monkeypatch):
    allowed = []

    def attend(query, *arguments, **options):
        allowed.append((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()))
        return query

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    Kernels(torch.device("cpu"), torch.float32).expanded_attention(*torch.zeros(3, 4, 2, 8), scale=1.0)
    assert allowed == [(False, True)]
