"""The machine's own limits, on all its cores."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from latentserve.kernels.cpu.backend import huge_empty

CORES = len(os.sched_getaffinity(0))


def best_rate(work: Callable[[int], float]) -> float:
    rates = []
    with ThreadPoolExecutor(CORES) as pool:
        for _ in range(9):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(CORES))) / (time.perf_counter() - start) / 1e9)
    return max(rates)


def limits() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_suffix(".c")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", f"{folder}/machine.so"], check=True)
        native = ctypes.CDLL(f"{folder}/machine.so")
    native.read_all.argtypes, native.multiply.argtypes = (
        [ctypes.c_void_p, ctypes.c_int64],
        [ctypes.c_int64, ctypes.c_void_p],
    )
    native.multiply.restype, data = ctypes.c_int64, huge_empty((CORES, (1 << 29) // CORES), torch.float32).fill_(0)

    def read(core: int) -> int:
        native.read_all(data[core].data_ptr(), data[core].nbytes)
        return data[core].nbytes

    return {
        "GB/s": best_rate(read),
        "GFLOP/s": best_rate(lambda core: native.multiply(20_000_000, data[core].data_ptr())),
    }
