"""Builds the runner's and the sampler's inputs from a step's chunks. This runs for every sequence in every step."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.kernels.transfer import Download, upload
from latentserve.workers.engine.logprobs import Logprobs
from latentserve.workers.engine.scheduler import Plan
from latentserve.workers.engine.sequence import Chunk
from latentserve.workers.executor.metadata import SpanFields
from latentserve.workers.kv_cache.cache import Operation, PageOp
from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.sampling.placeholders import placeholder, resolve
from latentserve.workers.sampling.sampler import DrawFields


@dataclass(frozen=True, slots=True)
class SampledStep:
    """A step whose tokens are on their way to the host."""

    chunks: list[Chunk]
    sampling: list[Chunk]  # The chunks that sample a token.
    sampled: Tensor  # One token for each sampling chunk, on the device.
    download: Download
    logprobs: Logprobs | None


def spans_of(chunks: list[Chunk]) -> list[SpanFields]:
    return [
        (own.pages, chunk.start, chunk.length, chunk.logit_rows, own.skipped_pages, own.edited, own.state)
        for chunk in chunks
        for own in [chunk.sequence]
    ]


def copies_of(plan: Plan) -> list[Operation]:
    by_store = {Store.PAGES: plan.copies, Store.STATES: plan.state_copies}
    return [Operation(PageOp.COPY, *copy, store) for store, copies in by_store.items() for copy in copies]


def input_ids(chunks: list[Chunk], in_flight: SampledStep | None, device: torch.device) -> Tensor:
    """Return the step's input tokens. A decode's first token may still be on the device, in the step in flight."""
    sequences = [chunk.sequence for chunk in in_flight.sampling] if in_flight else []
    decoding = [chunk.sequence for chunk in chunks if chunk.is_decode]
    if in_flight and len(decoding) == len(chunks) and decoding == sequences:  # This is the usual case.
        return in_flight.sampled
    placeholders = dict(zip(sequences, itertools.count(placeholder(0), -1), strict=False))
    ids = []
    for chunk in chunks:
        if chunk.is_decode and chunk.sequence in placeholders:
            ids.append(placeholders[chunk.sequence])
        else:
            ids += chunk.sequence.tokens[chunk.start : chunk.end] + chunk.drafts
    return resolve(ids, in_flight.sampled if in_flight else torch.empty(0, dtype=torch.int64, device=device))


def last_rows(chunks: list[Chunk], logits: Tensor) -> Tensor:
    """The last row of each chunk that samples."""
    ends = itertools.accumulate(chunk.logit_rows for chunk in chunks)
    rows = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.samples]
    return logits[upload(torch.tensor(rows), logits.device)]


def draws_for(chunks: list[Chunk]) -> list[DrawFields]:
    return [(chunk.sequence.sampling, chunk.sequence.key.choice, chunk.start + chunk.length) for chunk in chunks]
