"""A step as every rank needs it, less the token IDs: one array of int32 on the host."""

from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.types import NO_SLOT, PageTable
from latentserve.workers.pages import PAGE_SIZE, pages_for

PARTS = 8


class Operation(IntEnum):
    """Done to pages, in order, before a step's tokens are computed."""

    COPY = 0
    EXPORT = 1  # To rank 0; it has no target.
    IMPORT = 2  # From rank 0; it has no source.


class Span(NamedTuple):
    """Tokens `start` to `start + length` of a sequence, and how many of the last of them need logits."""

    pages: Sequence[int]
    start: int
    length: int
    logits: int = 1
    passed: int = 0  # Its first pages, which lie behind a sliding window.
    edited: int = 0  # Its first tokens, whose rows must not be written.


class Layout:
    def __init__(self, words: Tensor) -> None:
        """words: the sizes of the parts, then the parts, each starting on a multiple of 16 bytes."""
        self.words = words
        parts, start = [], PARTS
        for size in words[:PARTS].tolist():
            parts.append(words[start : start + size])
            start += size + -size % 4
        self.table = PageTable(*parts[:4])
        self.positions, self.slots, self.logit_rows, self.operations = parts[4:]
        self.tokens = len(self.positions)

    @classmethod
    def of(cls, spans: list[Span], operations: Iterable[tuple[Operation, int, int]] = ()) -> "Layout":
        """A step may have operations and no spans. An operation is (kind, source page, target page)."""
        pages, page_starts = array("i"), [0]
        for span in spans:
            pages.extend(span.pages[span.passed : pages_for(span.start + span.length)])
            page_starts.append(len(pages))
        starts, counts, logits, passed, edited = np.array([span[1:] for span in spans], np.int32).reshape(-1, 5).T
        query_starts = np.cumsum([0, *counts.tolist()])
        rows = np.arange(query_starts[-1])
        positions = rows + np.repeat(starts - query_starts[:-1], counts)
        places = np.repeat(page_starts[:-1] - passed, counts).astype(int) + positions // PAGE_SIZE
        slots = np.asarray(pages, np.int32)[places] * PAGE_SIZE + positions % PAGE_SIZE
        slots[positions < np.repeat(edited, counts)] = NO_SLOT
        logit_rows = rows[rows >= np.repeat(query_starts[1:] - logits, counts)]
        steps = np.array(list(operations), np.int32).ravel()
        lengths = starts + counts - passed * PAGE_SIZE
        parts: list[Any] = [query_starts, lengths, page_starts, pages, positions, slots, logit_rows, steps]
        aligned = [piece for part in parts for piece in (part, np.zeros(-len(part) % 4, np.int32))]
        return cls(torch.from_numpy(np.concatenate([[len(part) for part in parts], *aligned], dtype=np.int32)))
