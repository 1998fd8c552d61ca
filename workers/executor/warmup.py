"""Steps that every rank runs before it serves: they compile each kernel's variants and reach the peak of memory."""

import torch

from latentserve.workers.kv_cache.pages import pages_for
from latentserve.workers.layers.mla.expansion import MAX_EXPANDED_KEYS
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.runner import Runner
from latentserve.workers.layers.mla.module import MIN_EXPANDED_TOKENS
from latentserve.workers.protocol.messages import Sampling
from latentserve.workers.sampling.sampler import Draw, sample

COSTLIEST = Sampling(seed=0, max_tokens=1, top_k=50, top_p=0.5, typical_p=0.5)


@torch.inference_mode()
def warm_up(runner: Runner, max_sequences: int, max_tokens: int) -> None:
    """Every sequence lives on a rank's first page, so a cache of one page is enough."""
    context = runner.decoder.context
    indexing = runner.decoder.model.indexing
    most_expanded = min(MAX_EXPANDED_KEYS, indexing.chosen) if indexing else MAX_EXPANDED_KEYS
    for ends_and_lengths in steps(context, min(max_sequences, max_tokens), max_tokens, most_expanded):
        run_step(runner, ends_and_lengths)


@torch.inference_mode()
def meet_every_operation(runner: Runner, max_tokens: int) -> None:
    """A decode and a prefill, so that the kernels know the shapes to try their fast paths on."""
    run_step(runner, [(1, 1)])
    length = min(runner.decoder.context, MIN_EXPANDED_TOKENS, max_tokens)
    run_step(runner, [(length, length)])


def run_step(runner: Runner, ends_and_lengths: list[tuple[int, int]]) -> None:
    # Each data-parallel rank takes every sequence for its own, so that all reach their peak together.
    page = runner.decoder.ranks.rank if runner.decoder.model.data_parallel else 0
    pages = [page] * pages_for(runner.decoder.context)
    layout = BatchMetadata.of([Span(pages, end - length, length) for end, length in ends_and_lengths])
    ids = torch.arange(layout.tokens, device=runner.kernels.device) % runner.decoder.model.vocabulary
    with runner.decoder.real_tokens(0):  # The host's kernels are compiled already, and would take minutes.
        logits = runner.run(layout, ids)
    if logits is not None:
        sample(runner.kernels, logits, [Draw(COSTLIEST, 0, 0)] * len(logits))


def steps(context: int, sequences: int, tokens: int, most_expanded: int) -> list[list[tuple[int, int]]]:
    def filled(end: int, length: int) -> list[tuple[int, int]]:
        length = min(length, end, tokens)
        return [(end, length)] * min(sequences, tokens // length)

    short = min(context, 512)
    expanded = min(context, most_expanded)
    return [
        filled(short, 1)[:1],
        filled(short, 1),
        filled(short, MIN_EXPANDED_TOKENS - 1),  # The most tokens in the absorbed form, from short chunks...
        filled(min(context, 2 * MAX_EXPANDED_KEYS), tokens),  # ...and from long ones, or else keys in parts.
        filled(short, 128)[:1],
        filled(expanded, tokens),
    ]
