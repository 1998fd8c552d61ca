"""Quicker ways to do an operation. None is used until it has proved itself, at the start, beside the plain way."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

ROUNDING = 0.02  # What two orders of summing may differ by in 16 bits.
REPEATS = 7  # The same on every rank, since a run may hold a collective.
L2_BYTES = 128 << 20  # More than any GPU's.

Run = Callable[[], Tensor]


class Case(NamedTuple):
    """Both on the same inputs, which neither may change. Each returns [rows, ...]."""

    fast: Run
    plain: Run


@dataclass(frozen=True)
class FastPath:
    kernel: str
    shapes: str  # All that its verdict depends on, beside the machine.
    cases: Callable[[], Iterable[Case]]
    adopt: Callable[[], None]
    tolerance: float = ROUNDING  # Of `relative_error`.
    recorded: bool = True  # Whether its cases are run as CUDA graphs, as a step would run it.
    prepare: Callable[[], None] = lambda: None  # Once it has passed: compiles what its cases did not reach.


@dataclass(frozen=True)
class Operation:
    name: str
    plain: str  # The kernel that serves it when no path does.
    paths: list[FastPath]


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Of the worst row, by its length. A row of nearly nothing is held to half the mean length."""
    if found.shape != expected.shape or not found.isfinite().all():
        return float("inf")
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    lengths = expected.norm(dim=1)
    errors = (found - expected).norm(dim=1) / lengths.clamp(min=float(lengths.mean()) / 2 + 1e-30)
    return float(errors.max())


def timed(run: Run, device: torch.device, recorded: bool) -> tuple[Tensor, float]:
    """Its result, and its median seconds. The result of a recording is that of a replay."""
    result = run()  # This compiles it.
    if device.type != "cuda":
        return result, statistics.median(host_seconds(run) for _ in range(REPEATS))
    repeat: Callable[[], object] = run
    if recorded:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = run()
        repeat = graph.replay
    filler = torch.empty(L2_BYTES, dtype=torch.uint8, device=device)
    seconds = statistics.median(device_seconds(repeat, filler) for _ in range(REPEATS))
    return result.clone(), seconds


def host_seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def device_seconds(run: Callable[[], object], filler: Tensor) -> float:
    """In a step, no weight is still in the L2 cache when its turn comes again."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    filler.zero_()
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
