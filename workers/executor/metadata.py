"""The batch metadata that every rank needs for a step, without the token IDs: one int32 array on the host."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.types import NO_SLOT, PageTable
from latentserve.workers.kv_cache.cache import PageOp
from latentserve.workers.kv_cache.pages import PAGE_SIZE

PARTS = 9
ALIGNMENT = 4  # In words.
PADDING = np.zeros(ALIGNMENT, np.int32)


class Span(NamedTuple):
    """Tokens `start` to `start + length` of a sequence, and how many of the last of them need logits."""

    pages: Sequence[int]
    start: int
    length: int
    logit_rows: int = 1
    skipped_pages: int = 0  # The count of leading pages that lie behind a sliding window.
    edited: int = 0  # The count of leading tokens whose rows were edited, and must not be written.


SpanFields = tuple[Sequence[int], int, int, int, int, int]  # A plain tuple takes a tenth of the time to make.


class BatchMetadata:
    def __init__(self, words: Tensor) -> None:
        """words: the sizes of the parts, then the parts, each starting on a multiple of 16 bytes."""
        self.words = words
        parts = []
        start = PARTS + -PARTS % ALIGNMENT
        for size in words[:PARTS].tolist():
            parts.append(words[start : start + size])
            start += size + -size % ALIGNMENT
        self.table = PageTable(*parts[:4])
        self.positions, self.slots, self.logit_rows, self.operations = parts[4:8]
        self.draft_states = parts[8]  # Only in a drafter's pass: the index of each token's hidden state, if any.
        self.tokens = len(self.positions)

    @property
    def first_operation(self) -> PageOp:
        return PageOp(int(self.operations[0]))

    @classmethod
    def of(
        cls, spans: Sequence[SpanFields], operations: Iterable[tuple[PageOp, int, int]] = (),
        draft_states: Iterable[int] = (),
    ) -> "BatchMetadata":  # fmt: skip
        """A step may have operations and no spans. An operation is (kind, source page, target page)."""
        own_pages, *numbers = zip(*spans, strict=True) if spans else [()] * len(Span._fields)
        starts, lengths, logit_rows, skipped, edited = np.array(numbers, np.int32)
        ends = starts + lengths
        page_ends = -(-ends // PAGE_SIZE)
        pages = array("i")
        for own, first, end in zip(own_pages, skipped.tolist(), page_ends.tolist(), strict=True):
            pages.extend(own[first:end])
        query_starts = starts_of(lengths)
        page_starts = starts_of(page_ends - skipped)

        # The arrays below have an entry for each token.
        places = np.arange(query_starts[-1])
        span = np.arange(len(spans)).repeat(lengths)
        positions = places + (starts - query_starts[:-1])[span]
        page = np.asarray(pages)[(page_starts[:-1] - skipped)[span] + positions // PAGE_SIZE]
        slots = np.where(positions < edited[span], NO_SLOT, page * PAGE_SIZE + positions % PAGE_SIZE)
        wanted = places[positions >= (ends - logit_rows)[span]]

        table = [query_starts, ends - skipped * PAGE_SIZE, page_starts, pages]
        return cls(pack([*table, positions, slots, wanted, array("i", chain(*operations)), array("i", draft_states)]))


def starts_of(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], counts.cumsum()])


def pack(parts: list[Any]) -> Tensor:
    pieces = []
    for part in [array("i", map(len, parts)), *parts]:
        pieces += [part, PADDING[: -len(part) % ALIGNMENT]]
    return torch.from_numpy(np.concatenate(pieces, dtype=np.int32))
