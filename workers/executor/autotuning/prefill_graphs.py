"""Treats prefill graphs as a fast path, which is checked and timed against eager execution."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from latentserve.kernels.fast_paths import Case, FastPath, Operation
from latentserve.workers.executor.autotuning.autotuner import Autotuner
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.executor.runner import Runner
from latentserve.workers.kv_cache.pages import PAGE_SIZE, pages_for

# Padding changes the order of sums, and one flipped choice of experts grows with depth. A real fault gives about 1.
TOLERANCE = 0.3


def try_prefill_graphs(tuner: Autotuner, runner: Runner, max_tokens: int) -> None:
    graphs = PrefillGraphs(runner.decoder, runner.cache, max_tokens)
    tuner.choose([Operation("steps with prefill", "eager", [as_fast_path(runner, graphs)])])
    if not runner.prefill_graphs:
        graphs.close()


def as_fast_path(runner: Runner, graphs: PrefillGraphs) -> FastPath:
    decoder = runner.decoder

    def step(metadata: BatchMetadata, chosen: PrefillGraphs | None) -> Tensor:
        ids = torch.arange(metadata.tokens, device=runner.kernels.device) % decoder.model.vocabulary.size
        batch = runner.prepare_batch(metadata)
        logits = chosen.run(ids, batch) if chosen else decoder(ids, batch, runner.cache.layers)
        if decoder.states is not None and not decoder.model.is_last_stage:
            return decoder.states[: metadata.tokens].flatten()[None].clone()
        return ids.new_ones(1, 1) if logits is None else logits.flatten()[None]

    def cases() -> Iterator[Case]:
        graphs.capture()
        length = min(graphs.sizes[-1] - 1, decoder.context, PAGE_SIZE * (runner.cache.pages - 1), 100)
        spans = [Span([0], 0, 1), Span(range(1, 1 + pages_for(length)), 0, length, logit_rows=length)]
        metadata = BatchMetadata.of(spans if length > 0 else spans[:1])
        yield Case(functools.partial(step, metadata, graphs), functools.partial(step, metadata, None))

    def adopt() -> None:
        runner.prefill_graphs = graphs

    heads = [mixer.heads for mixer in decoder.model.mixers]
    shapes = decoder.model.hidden, heads, runner.cache.spec, decoder.ranks.size, graphs.sizes
    return FastPath("graphs", str(shapes), cases, adopt, TOLERANCE, recorded=False)
