"""Chooses the matmuls' prefetching, tasks and tiles by timing them on this processor. No choice changes a result."""

import contextlib
import ctypes
import hashlib
import itertools
import json
import operator
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from latentserve.kernels.cpu.codecs import ROUNDED
from latentserve.kernels.cpu.panels import huge_empty
from latentserve.kernels.folders import cache_folder
from latentserve.kernels.types import UNGATED

Choice = dict[str, int]
# The fields of `Tuning` in codec.h, in its order. The first candidate wins a tie.
CANDIDATES = {
    "lead": (8192, 4096, 16384),
    "locality": (0, 3, 2),  # At 0 the weights bypass the outer caches, which then keep the KV cache and Python's data.
    "task_bytes": (128 << 10, 32 << 10, 512 << 10),
    "block_bytes": (480 << 10, 160 << 10, 960 << 10),
    "tile_rows": (6, 4, 3),
    "amx": (0, 1),
}
PREFERRED = {name: values[0] for name, values in CANDIDATES.items()}
UNTUNED = PREFERRED | {"locality": 3}  # A small model's weights should stay in the caches.
# Each trial times every combination of some fields, on a number of tokens and of outputs for each thread.
TRIALS = (
    (("lead", "locality"), 1, 8192),
    (("task_bytes",), 1, 2048),
    (("block_bytes", "tile_rows"), 384, 512),
    (("amx",), 64, 1024),
)
TRIAL_SECONDS = 0.25
MARGIN = 0.98  # Another choice wins only if it takes less than this share of the first one's time in most rounds.
STREAMED_BYTES = 256 << 20  # More than the caches hold. A model with fewer quantized weights is not tuned.
INPUTS = 2048


class Tuning(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in CANDIDATES)


class Tuner:
    def __init__(self, native: ctypes.CDLL, pool: int, threads: int) -> None:
        self.native = native
        self.pool = pool
        self.threads = threads
        self.weight_bytes = 0
        self.tuning = Tuning.from_address(native.pool_tuning(pool))
        self.apply(UNTUNED)

    def apply(self, choice: Choice) -> None:
        for name, value in choice.items():
            setattr(self.tuning, name, value)

    def note_weights(self, codec: int, size: int) -> None:
        """Tune once, as soon as the model has proved large enough to gain from it."""
        was_small = self.weight_bytes < STREAMED_BYTES
        self.weight_bytes += size
        if was_small and self.weight_bytes >= STREAMED_BYTES:
            subject = f"{Path(self.native._name).name} {processor()} {self.threads} {TRIALS}"
            name = f"tuning-{hashlib.sha256(subject.encode()).hexdigest()[:16]}.json"
            self.apply(cached(name, lambda: self.measure(codec)))

    def measure(self, codec: int) -> Choice:
        weights = huge_empty((STREAMED_BYTES,), torch.uint8).fill_(0x3C)  # As a scale, this byte makes no subnormal.
        best = PREFERRED
        for names, tokens, outputs in TRIALS:
            combinations = itertools.product(*(CANDIDATES[name] for name in names))
            choices = [best | dict(zip(names, values, strict=True)) for values in combinations]
            best = self.fastest(choices, self.matmul(codec, weights, tokens, outputs * self.threads))
        return best

    def matmul(self, codec: int, weights: torch.Tensor, tokens: int, outputs: int) -> Callable[[], None]:
        """Return a matmul that reads the next part of `weights` at each call, so that it finds nothing in a cache."""
        width, panel_bytes = self.native.panel_width(), self.native.packed_bytes(codec, INPUTS)
        panels = min(outputs // width, len(weights) // 2 // panel_bytes)
        parts = itertools.cycle(weights.split(panels * panel_bytes)[:-1])
        x, y = torch.ones(tokens, INPUTS), torch.empty(tokens, panels * width)
        return lambda: self.native.linear(
            self.pool, next(parts).data_ptr(), ROUNDED, codec, 1, y.shape[1], INPUTS, *UNGATED,
            x.data_ptr(), tokens, INPUTS, 0, y.data_ptr(),
        )  # fmt: skip

    def fastest(self, choices: list[Choice], work: Callable[[], None]) -> Choice:
        """The choices take turns, so that other work on the machine, such as another rank's, slows them all alike."""
        times: list[list[float]] = [[] for _ in choices]
        until = time.perf_counter() + TRIAL_SECONDS
        while len(times[0]) < 4 or time.perf_counter() < until:
            for choice, own in zip(choices, times, strict=True):
                self.apply(choice)
                start = time.perf_counter()
                work()
                own.append(time.perf_counter() - start)
        # The upper quartile, because a winner is kept for good and must not owe its lead to noise.
        ratios = [statistics.quantiles(map(operator.truediv, own, times[0]), n=4)[-1] for own in times]
        return choices[ratios.index(min(ratios)) if min(ratios) < MARGIN else 0]


def cached(name: str, measure: Callable[[], Choice]) -> Choice:
    """Ranks that start together each measure, and the last to finish is kept. A failure to save costs only time."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads((cache_folder() / name).read_text())
        return {field: values[values.index(saved[field])] for field, values in CANDIDATES.items()}
    choice = measure()
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        unfinished = Path(scratch, name)
        unfinished.write_text(json.dumps(choice))
        unfinished.replace(cache_folder() / name)
    return choice


def processor() -> list[str]:
    """Name the processor's model, because machines may share a cache folder."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return sorted({line for line in lines if line.startswith(("cpu family", "model", "CPU part"))})
