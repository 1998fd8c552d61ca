"""The parts of the GPU check for FlashInfer. Each takes the device's name. On a CPU, its modules have stand-ins."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

import shapes
import torch
from flashinfer_stand_ins import kernels_on_a_cpu
from gpu_paths import NARROW_R1
from gpu_speed import proven_decoder

from latentserve.kernels import fast_paths
from latentserve.kernels.choose import choose
from latentserve.kernels.types import AttentionShape, PrefillShape
from latentserve.workers.check import flashinfer_checks as checks
from latentserve.workers.check import kernel_checks
from latentserve.workers.check.cases import Cases, Skipped, require
from latentserve.workers.check.results import flashinfer_cases
from latentserve.workers.executor.autotuning.autotuner import compare

STAND_INS = contextlib.ExitStack()  # They stay in place while a part's cases run, which is until the process ends.


def build(device: str) -> None:
    """Compile what the other parts will load: its modules, and DeepGEMM's kernels for their models' shapes."""
    gpu = require(device, gpu=True, flashinfer=True)
    two_layers = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    for config, ranks in [(shapes.V3 | shapes.FP8 | two_layers, 16), (NARROW_R1, 1), (NARROW_R1 | shapes.INDEXED, 1)]:
        proven_decoder(shapes.RandomWeights(config, gpu), ranks)


def kernels(device: str) -> Cases:
    own = STAND_INS.enter_context(open_kernels(device))
    yield from flashinfer_cases(own, (8, 16, 128) if device == "cuda" else (8,))


def fp8(device: str) -> None:
    with open_kernels(device) as own:
        if own.chip.capability != 90:
            raise Skipped("FlashInfer multiplies FP8 blocks only on Hopper.")
        for check in checks.HOPPER_CHECKS:
            check(own)


def samples(device: str) -> dict[str, float]:
    """Attention and the filters, on the inputs that a start tries them on. The interpreter would take an hour."""
    heads = 16 if device == "cuda" else 2
    with open_kernels(device) as own, contextlib.ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(mock.patch.object(fast_paths, "REPEATS", 1))
            own.plain_attention = kernel_checks.REFERENCE.plain_attention
            for name in ("paged attention", "sparse attention"):
                own.selection.kinds[name] = dataclasses.replace(own.selection.kinds[name], plain=own.plain_attention)
        for page_size in (16, 1):
            own.attention(AttentionShape(heads, 512, 64, page_size, 0.05, sparse=page_size == 1))
        own.prefill_attention(PrefillShape(heads, 192, 128, 0.05))
        logits, settings = torch.randn(1, shapes.V3["vocab_size"], device=device), torch.ones(1, 1, device=device)
        own.top_k(logits, settings)
        own.top_p(logits, settings)
        paths = {f"{each.name}, {path.kernel}": path for each in own.operations(8192) for path in each.paths}
        verdicts = {name: compare(path, own.device) for name, path in paths.items()}
    assert len(verdicts) >= 5 and not any(verdict.fault for verdict in verdicts.values()), verdicts
    return {f"error, {name}": verdict.error for name, verdict in verdicts.items()}


@contextlib.contextmanager
def open_kernels(device: str) -> Iterator[Any]:
    gpu = require(device, flashinfer=True)
    if device == "cuda":
        yield choose("flashinfer", gpu, torch.bfloat16, 1)
    else:
        with kernels_on_a_cpu() as own:
            yield own
