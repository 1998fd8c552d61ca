"""Pick a backend at start."""

import logging
import os

import torch

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.cpu.deterministic import DeterministicCpuKernels
from latentserve.kernels.cuda import needs
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import KernelsUnavailable

FASTEST_FIRST = {"cpu": ["cpu"], "cuda": ["flashinfer", "triton"]}
log = logging.getLogger(__name__)


def choose(
    name: str, device: torch.device, dtype: torch.dtype, threads: int, fp8_activations: bool = True,
    cpu_kernels: type[CpuKernels] = CpuKernels,
) -> Kernels:  # fmt: skip
    """A named backend loads or raises. `auto` takes the fastest that loads, and says why it passed over another.

    Without Triton's tools even `auto` raises `GpuNotReady`: the reference would waste a GPU for want of one package.
    """
    if name != "auto":
        return load(name, device, dtype, threads, fp8_activations, cpu_kernels)
    for candidate in FASTEST_FIRST[device.type]:
        try:
            return load(candidate, device, dtype, threads, fp8_activations, cpu_kernels)
        except KernelsUnavailable as error:
            log.warning("%s Using slower kernels.", error)
    return Kernels(device, dtype)


def choose_deterministic(name: str, device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    """Loads the kernels whose results for a token do not depend on its batch. No other backend can stand in."""
    if device.type == "cpu" and name in ("auto", "cpu"):
        return DeterministicCpuKernels(dtype, threads)
    load("triton" if name == "auto" else name, device, dtype, threads, False)  # This says what is missing, if anything.
    from latentserve.kernels.cuda.deterministic import DeterministicTritonKernels

    return DeterministicTritonKernels(device, dtype)


def load(
    name: str, device: torch.device, dtype: torch.dtype, threads: int, fp8_activations: bool,
    cpu_kernels: type[CpuKernels] = CpuKernels,
) -> Kernels:  # fmt: skip
    if name == "reference":
        return Kernels(device, dtype)
    if name == "cpu" and device.type == "cpu":
        return cpu_kernels(dtype, threads)
    if name == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        if dtype == torch.bfloat16:
            raise KernelsUnavailable("Triton's interpreter cannot multiply bfloat16; add --dtype float32.")
    elif name not in FASTEST_FIRST[device.type]:
        raise KernelsUnavailable(f"The {name} kernels do not run on the device {device.type!r}.")
    elif torch.cuda.get_device_capability(device) < (8, 0):
        raise KernelsUnavailable(f"The {name} kernels need a GPU of compute capability 8.0 or later.")
    else:
        needs.check_triton_tools()
    try:
        return load_for_gpu(name, device, dtype, fp8_activations)
    except Exception as error:  # Both libraries compile as they load, and fail in many ways.
        if name == "flashinfer":
            raise KernelsUnavailable(needs.why_no_flashinfer(error)) from error
        raise KernelsUnavailable(f"The {name} kernels did not load ({needs.summary(error)}).") from error


def load_for_gpu(name: str, device: torch.device, dtype: torch.dtype, fp8_activations: bool) -> Kernels:
    if name == "triton":
        from latentserve.kernels.cuda.backend import TritonKernels

        kernels = TritonKernels(device, dtype, fp8_activations=fp8_activations)
    else:
        needs.expose_ninja()
        from latentserve.kernels.cuda.flash.backend import FlashInferKernels

        kernels = FlashInferKernels(device, dtype, fp8_activations=fp8_activations)
    kernels.prove()
    return kernels
