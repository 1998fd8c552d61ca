"""Steps that every rank runs before it serves: they compile each kernel's variants and reach the peak of memory."""

import torch

from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.runner import Runner
from latentserve.workers.kv_cache.pages import pages_for
from latentserve.workers.protocol.messages import Sampling
from latentserve.workers.sampling.sampler import Draw, sample

COSTLIEST = Sampling(seed=0, max_tokens=1, top_k=50, top_p=0.5, typical_p=0.5)
SHORT_CONTEXT = 512
LONG_CONTEXT = 32768
CHUNK = 128  # Enough tokens for every mixer to take its path for prefill.


@torch.inference_mode()
def warm_up(runner: Runner, max_sequences: int, max_tokens: int) -> None:
    """Run the warm-up steps. Every sequence uses a rank's first page, so a cache of one page is enough."""
    decoder = runner.decoder
    own = [chunk for mixer in decoder.model.mixers for chunk in mixer.warm_up_chunks(max_tokens)]
    alone = [(SHORT_CONTEXT, 1), (SHORT_CONTEXT, CHUNK)]
    crowded = dict.fromkeys([(SHORT_CONTEXT, 1), (LONG_CONTEXT, max_tokens), *own])
    for most, chunks in [(1, alone), (max_sequences, crowded)]:
        for context, length in chunks:
            end = min(context, decoder.context)
            length = min(length, end, max_tokens)
            run_step(runner, end, length, sequences=min(most, max_tokens // length))


@torch.inference_mode()
def meet_every_operation(runner: Runner, max_tokens: int) -> None:
    """Run a decode and a prefill, so that the kernels know the shapes to try their fast paths on."""
    for length in (1, min(runner.decoder.context, CHUNK, max_tokens)):
        run_step(runner, length, length)


def run_step(runner: Runner, end: int, length: int, sequences: int = 1) -> None:
    """Compute the `length` tokens before `end`, in each of these sequences."""
    decoder = runner.decoder
    # Each data-parallel rank treats every sequence as its own, so that all reach their peak together.
    page = decoder.ranks.rank if decoder.model.data_parallel else 0
    metadata = BatchMetadata.of([Span([page] * pages_for(end), end - length, length)] * sequences)
    ids = torch.arange(metadata.tokens, device=runner.kernels.device) % decoder.model.vocabulary.size
    with decoder.real_tokens(0, in_graph=False):  # CPU experts are skipped: they would take minutes.
        logits = runner.run(metadata, ids)
    if logits is not None:
        sample(runner.kernels, logits, [Draw(COSTLIEST, 0, 0)] * len(logits))
