"""Treats prefill graphs as a fast path, which is checked and timed against eager execution."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from latentserve.kernels.fast_paths import Case, FastPath, Operation
from latentserve.workers.executor.autotuning.autotuner import Autotuner
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.executor.runner import Runner
from latentserve.workers.kv_cache.pages import PAGE_SIZE, pages_for


def try_prefill_graphs(tuner: Autotuner, runner: Runner, max_tokens: int) -> None:
    graphs = PrefillGraphs(runner.decoder, runner.cache, max_tokens)
    tuner.choose([Operation("steps with prefill", "eager", [as_fast_path(runner, graphs)])])
    if not runner.prefill_graphs:
        graphs.close()


def as_fast_path(runner: Runner, graphs: PrefillGraphs) -> FastPath:
    """Compare each size's replay, token by token, with an eager run at the same padded size, whose sums are alike."""
    decoder = runner.decoder

    def step(metadata: BatchMetadata, forward: Callable[[], None]) -> Tensor:
        # What the other run computed must not pass for this run's work.
        pages = [buffer.rows[:, : len(metadata.table.pages)] for buffer in runner.cache.buffers.values()]
        for leftover in (graphs.states, *graphs.buffers.values(), *pages):
            leftover.zero_()
        ids = torch.arange(metadata.tokens, device=runner.kernels.device) % decoder.model.vocabulary.size
        graphs.load(ids, runner.prepare_batch(metadata))
        forward()
        return graphs.states[: metadata.tokens].clone()

    def cases() -> Iterator[Case]:
        graphs.capture()
        for size in graphs.sizes:
            length = min(size - 1, decoder.context, PAGE_SIZE * (runner.cache.pages - 1))
            spans = [Span([0], 0, 1), Span(range(1, 1 + pages_for(length)), 0, length)]
            run = functools.partial(step, BatchMetadata.of(spans if length > 0 else spans[:1]))
            eager = functools.partial(graphs.forward, size)
            yield Case(functools.partial(run, graphs.replays[size]), functools.partial(run, eager))

    def adopt() -> None:
        runner.prefill_graphs = graphs

    heads = [mixer.heads for mixer in decoder.model.mixers]
    shapes = decoder.model.hidden, heads, runner.cache.spec, decoder.ranks.size, graphs.sizes
    return FastPath("graphs", str(shapes), cases, adopt, recorded=False, collective=True)
