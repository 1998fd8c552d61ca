"""What a GPU needs of its machine, checked before any weights are read. Each message names the remedy."""

import ctypes
import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

DRIVER_LIBRARY = "libcuda.so.1"
FIRST_DRIVERS = {12: 525, 13: 580}  # NVIDIA's first release for each major version of CUDA.
WITHOUT_TRITON = "or add --kernels reference, which is far slower"


class GpuNotReady(RuntimeError):
    """The machine lacks something that its owner can install. `--kernels auto` does not work around it."""


def check_cuda() -> None:
    import torch  # The other checks also serve processes that do not compute.

    if not torch.version.cuda:
        raise GpuNotReady(
            f"torch {torch.__version__} was built without CUDA; install PyPI's default build, or add --device cpu."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise GpuNotReady(why_no_cuda(torch.version.cuda, error)) from error


def why_no_cuda(built_for: str, error: Exception) -> str:
    """Explain why CUDA did not start. A driver runs every minor version of the major versions that it knows."""
    needed = int(built_for.partition(".")[0])
    driver = f"driver {FIRST_DRIVERS[needed]} or later" if needed in FIRST_DRIVERS else f"a driver for CUDA {needed}"
    supported = driver_cuda_version()
    if supported is None:
        return (
            f"There is no NVIDIA driver here; install {driver} (or start the container with --gpus all), "
            "or add --device cpu."
        )
    if supported[0] < needed:
        return (
            f"The NVIDIA driver is for CUDA {supported[0]}.{supported[1]}, and this torch is for CUDA {built_for}; "
            f"install {driver}, or a torch built for CUDA {supported[0]}."
        )
    return f"No GPU can be used ({summary(error)}); check nvidia-smi and CUDA_VISIBLE_DEVICES, or add --device cpu."


def driver_cuda_version() -> tuple[int, int] | None:
    """The latest CUDA that the driver runs, as (major, minor)."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def check_triton_tools() -> None:
    """Check for the tools that build Triton's launcher, a Python extension, where `triton.runtime.build` looks."""
    named = os.environ.get("CC")
    if named is not None and not shutil.which(named):
        raise GpuNotReady(f"Triton needs a C compiler, and CC={named!r} is no program; correct it, {WITHOUT_TRITON}.")
    missing = {}
    if named is None and not shutil.which("gcc") and not shutil.which("clang"):
        missing["a C compiler"] = "build-essential"
    if not (python_headers() / "Python.h").exists():
        missing["Python.h"] = f"python3-dev, for Python {sysconfig.get_python_version()}"
    if missing:
        raise GpuNotReady(
            f"Triton needs {' and '.join(missing)}; install {' and '.join(missing.values())} "
            f"(on Debian and Ubuntu), {WITHOUT_TRITON}."
        )


def python_headers() -> Path:
    scheme = sysconfig.get_default_scheme()
    # Debian's own scheme points into /usr/local, where its headers are not.
    return Path(sysconfig.get_paths("posix_prefix" if scheme == "posix_local" else scheme)["include"])


def expose_ninja() -> None:
    """FlashInfer calls `ninja` by name, and pip puts it beside the interpreter, which need not be on the path."""
    beside = Path(sys.executable).parent
    if not shutil.which("ninja") and (beside / "ninja").exists():
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(beside)])


def why_no_flashinfer(error: Exception) -> str:
    """Explain a failure to load. Nothing is checked before one, because FlashInfer's prebuilt kernels need no tools."""
    if not importlib.util.find_spec("flashinfer"):
        return "FlashInfer is not installed; install latentserve with its [cuda] extra."
    if not isinstance(error, ImportError):
        if not find_nvcc():
            return "FlashInfer needs the CUDA toolkit, and there is no nvcc; install the toolkit, or set CUDA_HOME."
        if not shutil.which("ninja"):
            return "FlashInfer needs ninja; run `pip install ninja`."
    return f"The flashinfer kernels did not load ({summary(error)})."


def find_nvcc() -> str | None:
    """Look for nvcc where `flashinfer.jit.cpp_ext` does."""
    if named := os.environ.get("FLASHINFER_NVCC"):
        return shutil.which(named)
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which(Path(home, "bin", "nvcc").as_posix())
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def summary(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
