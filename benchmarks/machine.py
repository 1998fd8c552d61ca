"""The machine's own limits, on all its cores."""

import ctypes
import functools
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
# Streams for each core, and the bytes to prefetch ahead. Which is fastest depends on the processor.
READ_PATTERNS = [(1, 4096), (1, 8192), (2, 2048), (4, 1024)]


def best_rate(work: Callable[[int], float]) -> float:
    rates = []
    with ThreadPoolExecutor(CORES) as pool:
        for _ in range(5):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(CORES))) / (time.perf_counter() - start) / 1e9)
    return max(rates)


@functools.cache
def native() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_suffix(".c")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", f"{folder}/machine.so"], check=True)
        library = ctypes.CDLL(f"{folder}/machine.so")
    library.read_all.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 3]
    library.multiply.argtypes = [ctypes.c_int64, ctypes.c_void_p]
    library.multiply.restype = ctypes.c_int64
    return library


def bandwidth() -> float:
    """The fastest that the cores read memory, in GB/s."""
    data = huge_empty((CORES, (1 << 28) // CORES // 1024 * 1024), torch.float32).fill_(0)

    def read(pattern: tuple[int, int], core: int) -> int:
        native().read_all(data[core].data_ptr(), data[core].nbytes, *pattern)
        return data[core].nbytes

    return max(best_rate(functools.partial(read, pattern)) for pattern in READ_PATTERNS)


def limits() -> dict[str, float]:
    sums = torch.zeros(CORES, 64)
    return {
        "GB/s": bandwidth(),
        "GFLOP/s": best_rate(lambda core: native().multiply(20_000_000, sums[core].data_ptr())),
    }
