"""Pick a backend at start."""

import logging

import torch

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import KernelsUnavailable

log = logging.getLogger(__name__)


def choose(name: str, device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    """A named backend loads or raises. `auto` takes the fastest that loads, and says why it passed over another."""
    if name != "auto":
        return load(name, device, dtype, threads)
    try:
        return load("cpu", device, dtype, threads)
    except KernelsUnavailable as error:
        log.warning("%s Using the reference kernels, which are slower.", error)
    return Kernels(device, dtype)


def load(name: str, device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    return CpuKernels(dtype, threads) if name == "cpu" else Kernels(device, dtype)
