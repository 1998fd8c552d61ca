"""Sparse attention against dense, in one layer of DeepSeek V3.2's attention with random weights and a random cache."""

import ctypes
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import shapes
import torch

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.runner import Runner
from latentserve.workers.kv_cache.pages import pages_for

CONTEXT = 32768
CHUNK = 256
ONLY_ATTENTION = {"num_hidden_layers": 1, "intermediate_size": 16, "vocab_size": 16}


@torch.inference_mode()
def against_dense() -> dict[str, float]:
    dense, sparse = open_runner(shapes.V3), open_runner(shapes.V32)
    torch.set_num_threads(1)
    rows = {}
    for name, work in {"attention alone": attention_alone, "with its projections": lambda each: step(each, 1)}.items():
        dense_ms, sparse_ms = milliseconds(work(dense), work(sparse))
        rows[f"decode, {name}: dense, ms"] = dense_ms
        rows[f"decode, {name}: sparse, ms"] = sparse_ms
        rows[f"decode, {name}: ratio"] = sparse_ms / dense_ms
    step(sparse, CHUNK, 4096)()
    for context in (CONTEXT // 4, CONTEXT // 2, CONTEXT):
        rows[f"peak of {CHUNK} tokens of prefill at {context:,}, MB"] = peak_bytes(step(sparse, CHUNK, context)) / 1e6
    return rows


def open_runner(config: dict) -> Runner:
    kernels = CpuKernels(torch.bfloat16, len(os.sched_getaffinity(0)))
    source = shapes.RandomWeights(config | ONLY_ATTENTION, kernels.device)
    runner = Runner(shapes.loaded_decoder(source, kernels, Collectives(), CONTEXT), pages_for(CONTEXT))
    for buffer in runner.cache.buffers.values():
        buffer.rows.normal_()
    return runner


def layout_of(tokens: int, context: int) -> BatchMetadata:
    return BatchMetadata.of([Span(torch.randperm(pages_for(CONTEXT)).tolist(), context - tokens, tokens)])


def step(runner: Runner, tokens: int, context: int = CONTEXT) -> Callable[[], object]:
    layout = layout_of(tokens, context)
    return lambda: runner.run(layout, torch.arange(tokens) % 16)


def attention_alone(runner: Runner) -> Callable[[], object]:
    """Planning, scoring, choosing and attending."""
    table, cache, attention = layout_of(1, CONTEXT).table, runner.cache.layers[0], runner.plans[0].attention
    query, index_query, head_weights = torch.randn(1, 128, 576), torch.randn(1, 64, 128), torch.randn(1, 64)

    def attend() -> None:
        attention.plan(table, causal=True)
        if "index" in cache:
            attention.choose(index_query, head_weights, cache["index"])
        attention.run(query[..., :512], query[..., 512:], cache["kv"])

    return attend


def milliseconds(*calls: Callable[[], object]) -> list[float]:
    """Medians of 21, taking turns. So neither finds its rows in the processor's cache."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(21):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times]


def peak_bytes(call: Callable[[], object]) -> int:
    """How far the process grows meanwhile."""

    def status(name: str) -> int:
        return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    before = status("VmRSS")
    call()
    return status("VmHWM") - before
