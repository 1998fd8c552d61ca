"""The parts that time kernels, at the shapes of DeepSeek R1. A CPU gets smaller batches."""

import functools
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch

from latentserve.kernels.choose import choose
from latentserve.kernels.formats import FP8
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import AttentionShape, Matrices
from latentserve.workers.check import kernel_checks
from latentserve.workers.check.cases import Cases, Figures, Skipped, backend_for, require
from latentserve.workers.check.random_weights import FORMATS, random_quantized
from latentserve.workers.check.supervisor import CORES

OUTPUTS, INPUTS = 18432, 7168  # A matrix of a dense layer.


def seconds_of(run: Callable[[], Any], device: torch.device) -> float:
    if device.type != "cuda":
        return statistics.median(timeit.repeat(run, number=1, repeat=7))
    from triton.testing import do_bench

    return do_bench(run) / 1000


def open_kernels(device: str) -> Kernels:
    if device == "cpu" and backend_for(device) == "triton":
        raise Skipped("There is no GPU.")
    return choose(backend_for(device), require(device), torch.bfloat16, CORES)


def attention(device: str) -> Figures:
    """Decode, beside a plain copy."""
    kernels = open_kernels(device)
    source = torch.ones(2 << 30 if device == "cuda" else 1 << 28, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    copy = 2 * source.nbytes / seconds_of(functools.partial(target.copy_, source), kernels.device) / 1e9
    torch.set_num_threads(1)  # From here torch's threads would only compete with the kernels' own.
    return {
        "copy GB/s": copy,
        f"{kernels.name} GB/s": decode_rate(kernels),
        f"{kernels.name} GB/s, FP8 cache": decode_rate(kernels, fp8=True),
    }


def flashinfer_attention(device: str) -> Figures:
    from latentserve.workers.check.flashinfer_checks import serving
    from latentserve.workers.check.results import open_flashinfer

    kernels = open_flashinfer(device)
    with serving(kernels):
        return {"flashinfer GB/s": decode_rate(kernels)}


def decode_rate(kernels: Kernels, fp8: bool = False) -> float:
    """GB/s of cache that 16 heads read, in sequences of 4,096 keys."""
    sequences = 128 if kernels.device.type == "cuda" else 16
    shape, table = AttentionShape(16, 512, 64, 16, 0.05, fp8=fp8), kernel_checks.page_table([(1, 4096)] * sequences)
    page = kernel_checks.stored(kernels, torch.randn(1, 16, shape.width), shape, fp8)
    cache = page.to(kernels.device).repeat(len(table.pages) + 3, 1, 1)
    query = [kernel_checks.values(kernels, sequences, 16, width)[0] for width in (512, 64)]
    planned = kernels.attention(shape)
    planned.plan(table, causal=True)
    return cache.nbytes / seconds_of(lambda: planned.run(query[0], query[1], cache), kernels.device) / 1e9


def products(device: str) -> Cases:
    """The bytes a second that one token reads, and the arithmetic of many."""
    kernels = open_kernels(device)
    graphs = []  # All stay alive, since they share a pool of memory.

    def product(name: str) -> Figures:
        weight = random_matrix(kernels, name)
        x = kernel_checks.values(kernels, 2048 if device == "cuda" else 64, INPUTS)[0]
        one: Callable[[], Any] = functools.partial(kernels.linear, x[:1], weight)
        if device == "cuda":  # A graph leaves out the time that Python takes to launch.
            one = kernels.record(one)
            graphs.append(one)
        size = sum(part.nbytes for part in (weight.data, *weight.parts.values()))
        many = seconds_of(functools.partial(kernels.linear, x, weight), kernels.device)
        return {
            f"{name} product GB/s": size / seconds_of(one, kernels.device) / 1e9,
            f"{name} product TFLOP/s, {len(x)} tokens": 2 * len(x) * OUTPUTS * INPUTS / many / 1e12,
        }

    for name in ["bf16", "Q4_K", "FP8", "NVFP4", "MXFP4", "AWQ"] if device == "cuda" else ["bf16", "Q4_K"]:
        yield name, functools.partial(product, name)


def random_matrix(kernels: Kernels, name: str) -> Matrices:
    with kernels.device:
        if name == "bf16":
            return kernels.pack([torch.randn(OUTPUTS, INPUTS, dtype=torch.bfloat16)], 1, OUTPUTS, INPUTS)
        if name == "FP8":
            return kernels.pack(kernel_checks.fp8_rows(1, OUTPUTS, INPUTS), 1, OUTPUTS, INPUTS, FP8)
        return kernels.pack([random_quantized(FORMATS[name], OUTPUTS, INPUTS)], 1, OUTPUTS, INPUTS, FORMATS[name])
