"""Measures this machine's memories."""

import time

import torch

from latentserve.workers.executor.cgroups import free_host_memory, total_host_memory, usable_cores
from latentserve.workers.protocol.machine import Machine, Memory
from latentserve.workers.protocol.startup import StartupError

READ_BYTES = 1 << 30  # This is more than a processor's cache holds.


def survey() -> Machine:
    cores, free = usable_cores(), free_host_memory()
    torch.set_num_threads(cores)
    host = Memory("host", total_host_memory(), free, read_bandwidth(torch.device("cpu"), free))
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return Machine(host, cores, tuple(gpu_memory(torch.device("cuda", index)) for index in range(count)))


def gpu_memory(device: torch.device) -> Memory:
    try:
        free, total = torch.cuda.mem_get_info(device)
        return Memory(torch.cuda.get_device_name(device), total, free, read_bandwidth(device, free))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(f"GPU {device.index} cannot be measured ({reason}); give --gpu-memory.") from error


def read_bandwidth(device: torch.device, free: float) -> float:
    """Measure the bytes that the device reads in a second, with at most a quarter of its free memory."""
    values = torch.ones(max(1, int(min(READ_BYTES, free / 4)) // 4), device=device)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        values.sum().item()
        times.append(time.perf_counter() - start)
    return values.nbytes / min(times)
