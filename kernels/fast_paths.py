"""Faster kernels for an operation. None is used until it is checked and timed against the plain one, at the start."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

ROUNDING = 0.02  # The error that another order of summation may cause in 16 bits.
REPEATS = 7  # Every rank must repeat equally often, since a run may contain a collective.
COLLECTIVE_CALLS = 50  # Ranks launch a graph at different times. That skew is spread over this many calls in it.
L2_BYTES = 128 << 20  # This is more than any GPU's L2 cache.

Run = Callable[[], Tensor]


class Case(NamedTuple):
    """The two kernels, bound to the same inputs, which neither may change. Each returns [rows, ...]."""

    fast: Run
    plain: Run


@dataclass(frozen=True)
class FastPath:
    kernel: str
    shapes: str  # All that the autotuning result depends on, besides the machine.
    cases: Callable[[], Iterable[Case]]
    adopt: Callable[[], None]
    tolerance: float = ROUNDING  # The largest `relative_error` that is allowed.
    recorded: bool = True  # Whether its cases are run as CUDA graphs, as a step would run it.
    prepare: Callable[[], None] = lambda: None  # Called after it passes, to compile what its cases missed.
    collective: bool = False  # Whether a rank that runs its cases waits for the other ranks.


@dataclass(frozen=True)
class Operation:
    name: str
    plain: str  # The kernel that serves it when no path does.
    paths: list[FastPath]


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the worst row's error relative to its norm. A norm under half the mean counts as half the mean."""
    if found.shape != expected.shape or not found.isfinite().all():
        return float("inf")
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    lengths = expected.norm(dim=1)
    errors = (found - expected).norm(dim=1) / lengths.clamp(min=float(lengths.mean()) / 2 + 1e-30)
    return float(errors.max())


def timed(run: Run, device: torch.device, recorded: bool, collective: bool = False) -> tuple[Tensor, float]:
    """Return a run's result and its median seconds. If the run is captured, the result is that of a replay."""
    result = run()  # The first run compiles the kernel.
    if device.type != "cuda":
        return result, statistics.median(host_seconds(run) for _ in range(REPEATS))
    repeat: Callable[[], object] = run
    calls = COLLECTIVE_CALLS if recorded and collective else 1  # A second matmul would find its weights in L2.
    if recorded:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(calls):
                result = run()
        repeat = graph.replay
    filler = torch.empty(L2_BYTES, dtype=torch.uint8, device=device)
    seconds = statistics.median(device_seconds(repeat, filler) for _ in range(REPEATS))
    return result.clone(), seconds / calls


def host_seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def device_seconds(run: Callable[[], object], filler: Tensor) -> float:
    """Time a run with a flushed L2 cache, because in a real step no weight is still cached when it is next read."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    filler.zero_()
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
