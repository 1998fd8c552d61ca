"""Verifies drafts. The model samples each position as usual, and drafts are accepted while they equal its samples.

All of a chunk's positions are sampled at once, so that nothing waits for the device. Only a request with a logit
processor is verified ahead of that, a draft at a time, since its penalties or its grammar must see each token.
"""

import itertools

import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import Download, upload
from latentserve.workers.engine.sequence import Chunk
from latentserve.workers.sampling.placeholders import placeholder
from latentserve.workers.sampling.processors import LogitProcessor, process_logits
from latentserve.workers.sampling.sampler import Sampler


def accept(chunk: Chunk, drawn: list[int]) -> list[int]:
    """Cut a chunk back to the drafts that its draws confirm, and return the sequence's new tokens."""
    verified = len(chunk.drafts) + 1 - len(drawn)
    count = 0
    while count + 1 < len(drawn) and confirms(chunk, verified + count, drawn[count]):
        count += 1
    chunk.set_drafts(chunk.drafts[: verified + count], verified=True)
    return [*chunk.drafts, drawn[count]]


def pending_tokens(chunk: Chunk, first_draw: int) -> list[int]:
    """Return the tokens that follow the committed ones, with a placeholder for each of the chunk's draws."""
    verified = chunk.drafts[: len(chunk.drafts) + 1 - chunk.draws]
    return [*verified, *map(placeholder, range(first_draw, first_draw + chunk.draws))]


def confirms(chunk: Chunk, draft: int, token: int) -> bool:
    """A stop token never counts as a draft, so that a sequence's cache ends before its last token."""
    return token == chunk.drafts[draft] and token not in chunk.sequence.sampling.stop_tokens


def verify_in_turn(
    kernels: Kernels, chunks: list[Chunk], logits: Tensor, processors: dict[int, LogitProcessor]
) -> Tensor:
    """Verify the drafts of the chunks that have a processor, and return the logits without the rejected rows.

    `processors` are keyed by their chunk's index. They are advanced past the accepted drafts.
    """
    first_rows = [0, *itertools.accumulate(chunk.logit_rows for chunk in chunks)]
    undecided = list(processors)
    depth = 0
    while undecided:
        own = [chunks[number] for number in undecided]
        rows = logits[upload(torch.tensor([first_rows[number] + depth for number in undecided]), logits.device)]
        process_logits(rows, {row: processors[number] for row, number in enumerate(undecided)})
        sampler = Sampler(kernels, [each.sequence.sampling for each in own], [each.sequence.key.choice for each in own])
        drawn = Download(sampler(rows, [chunk.start + depth + 1 for chunk in own])).wait().tolist()
        if any(chunk.sequence.sampling.processed_logprobs for chunk in own):
            rows = sampler.apply_filters(rows)
        for row, (number, chunk, token) in enumerate(zip(undecided, own, drawn, strict=True)):
            if not confirms(chunk, depth, token):
                chunk.set_drafts(chunk.drafts[:depth], verified=True)
                continue
            processors[number].advance([token])
            chunk.draws -= 1
            if chunk.sequence.sampling.processed_logprobs:  # This row is not drawn again, and is read as it is left.
                logits[first_rows[number] + depth] = rows[row]
        undecided = [number for number in undecided if chunks[number].draws > 1]
        depth += 1
    kept = [first + row for first, chunk in zip(first_rows, chunks, strict=False) for row in range(chunk.logit_rows)]
    return logits[upload(torch.tensor(kept), logits.device)]
