"""Builds the runner's and the sampler's inputs from a step's chunks. This runs for every sequence in every step."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import Download, upload
from latentserve.workers.engine.logprobs import Logprobs
from latentserve.workers.engine.routed_experts import StepExperts
from latentserve.workers.engine.scheduler import Plan
from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.engine.speculation.verify import accept
from latentserve.workers.executor.metadata import BatchMetadata, SpanFields
from latentserve.workers.kv_cache.cache import Operation, PageOp
from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.sampling.placeholders import placeholder, resolve
from latentserve.workers.sampling.sampler import Sampler

MIN_ADVANCED = 16  # The metadata of fewer decodes is quicker to build anew.


@dataclass(frozen=True, slots=True)
class Step:
    """A step's chunks, and what several parts of the engine ask about them."""

    chunks: list[Chunk]
    sequences: list[Sequence]
    only_decodes: bool
    has_drafts: bool

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "Step":
        decodes = [chunk.length for chunk in chunks if chunk.is_decode]
        sequences = [chunk.sequence for chunk in chunks]
        return cls(chunks, sequences, len(decodes) == len(chunks), sum(decodes) > len(decodes))

    @property
    def is_uniform(self) -> bool:
        """Whether each chunk has one token and one draw."""
        return self.only_decodes and not self.has_drafts


@dataclass(frozen=True, slots=True)
class SampledStep:
    """A step whose tokens are on their way to the host."""

    step: Step
    sampling: list[Chunk]  # The chunks that sample.
    sampled: Tensor  # Their draws, on the device.
    download: Download
    logprobs: Logprobs | None
    is_plain: bool = False  # Whether it has only decodes, of sequences that are all plain.
    experts: StepExperts | None = None

    def new_tokens(self) -> list[list[int]]:
        """Wait for the draws, cut each chunk back to its accepted drafts, and return its new tokens."""
        drawn = self.download.wait()
        if not self.step.has_drafts:
            return drawn[:, None].tolist()
        remaining = iter(drawn.tolist())
        by_chunk = [(chunk, list(itertools.islice(remaining, chunk.draws))) for chunk in self.sampling]
        return [accept(chunk, own) if chunk.drafts else own for chunk, own in by_chunk]


class PersistentBatch:
    """Keeps the last step's metadata and sampling settings, since most steps decode the same sequences again."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.decodes: tuple[list, ...] = ()  # What the next step must be like for `last` to be advanced.
        self.last = BatchMetadata.of([])
        self.rows: list[Sequence] = []  # The sequence of each of the sampler's rows.
        self.sampler = Sampler(kernels, [], [])

    def metadata(
        self,
        step: Step,
        operations: list[Operation],
        image_tokens: Iterable[int] = (),
        image_rows: Tensor | None = None,
    ) -> BatchMetadata:
        expected, self.decodes = self.decodes, ()
        if step.is_uniform and len(step.chunks) >= MIN_ADVANCED and not operations:
            pages = [sequence.pages for sequence in step.sequences]  # A preempted sequence comes back with others.
            skipped = [sequence.skipped_pages for sequence in step.sequences]
            starts = [chunk.start for chunk in step.chunks]
            self.decodes = step.sequences, pages, skipped
            if self.decodes == expected and starts == (self.last.positions + 1).tolist():
                self.last = self.last.advanced(pages)
                return self.last
        adapters = [sequence.adapter for sequence in step.sequences]
        self.last = BatchMetadata.of(
            spans_of(step.chunks), operations, (), adapters if any(adapters) else (), image_tokens
        )
        self.last.image_rows = image_rows
        return self.last

    def sample(self, step: Step, sampling: list[Chunk], logits: Tensor) -> Tensor:
        """logits: [draws, vocabulary]."""
        if step.is_uniform:
            rows, positions = step.sequences, [chunk.start + 1 for chunk in sampling]
        else:
            rows = [chunk.sequence for chunk in sampling for _ in range(chunk.draws)]
            positions = [chunk.end - back for chunk in sampling for back in reversed(range(chunk.draws))]
        if rows != self.rows:
            self.rows = rows
            self.sampler = Sampler(self.kernels, [row.sampling for row in rows], [row.key.choice for row in rows])
        return self.sampler(logits, positions)


def spans_of(chunks: list[Chunk]) -> list[SpanFields]:
    return [
        (own.pages, chunk.start, chunk.length, chunk.logit_rows, own.skipped_pages, own.edited, own.state)
        for chunk in chunks
        for own in [chunk.sequence]
    ]


def copies_of(plan: Plan) -> list[Operation]:
    by_store = {Store.PAGES: plan.copies, Store.STATES: plan.state_copies}
    return [Operation(PageOp.COPY, *copy, store) for store, copies in by_store.items() for copy in copies]


def input_ids(step: Step, in_flight: SampledStep | None, drafts: Tensor) -> Tensor:
    """Return the step's input tokens. Either the step in flight or `drafts` may still have some on the device."""
    if in_flight and step.is_uniform and in_flight.step.is_uniform and step.sequences == in_flight.step.sequences:
        return in_flight.sampled  # This is the usual case.
    sequences = [chunk.sequence for chunk in in_flight.sampling] if in_flight else []
    placeholders = dict(zip(sequences, itertools.count(placeholder(0), -1), strict=False))
    ids = []
    for chunk in step.chunks:
        if chunk.is_decode and chunk.sequence in placeholders:
            ids.append(placeholders[chunk.sequence])
        else:
            ids += chunk.sequence.tokens[chunk.start : chunk.end]
            ids += chunk.drafts
    return resolve(ids, in_flight.sampled if in_flight else drafts)


def drawn_rows(chunks: list[Chunk], logits: Tensor) -> Tensor:
    """Return the rows of the logits that are sampled."""
    ends = itertools.accumulate(chunk.logit_rows for chunk in chunks)
    spans = [range(end - chunk.draws, end) for end, chunk in zip(ends, chunks, strict=True) if chunk.samples]
    rows = list(itertools.chain(*spans))
    return logits if len(rows) == len(logits) else logits[upload(torch.tensor(rows), logits.device)]
