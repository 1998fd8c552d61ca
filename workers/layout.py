"""A step as every rank needs it, less the token IDs: one array of int32 on the host."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.types import PageTable
from latentserve.workers.pages import PAGE_SIZE, pages_for

PARTS = 8


class Operation(IntEnum):
    """Done to pages, in order, before a step's tokens are computed."""

    COPY = 0


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens `start` to `start + length` of a sequence, and how many of the last of them need logits."""

    pages: Sequence[int]
    start: int
    length: int
    logits: int = 1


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
        starts, counts, logits = np.array([(s.start, s.length, s.logits) for s in spans], np.int32).reshape(-1, 3).T
        used = [np.asarray(span.pages[: pages_for(span.start + span.length)], np.int32) for span in spans]
        pages = np.concatenate([*used, np.empty(0, np.int32)])
        query_starts, page_starts = np.cumsum([0, *counts]), np.cumsum([0, *map(len, used)])
        rows = np.arange(query_starts[-1])
        positions = rows + np.repeat(starts - query_starts[:-1], counts)
        slots = pages[np.repeat(page_starts[:-1], counts) + positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        logit_rows = rows[rows >= np.repeat(query_starts[1:] - logits, counts)]
        steps = np.array(list(operations), np.int32).ravel()
        parts = [query_starts, starts + counts, page_starts, pages, positions, slots, logit_rows, steps]
        aligned = [piece for part in parts for piece in (part, np.zeros(-len(part) % 4, np.int32))]
        return cls(torch.from_numpy(np.concatenate([[len(part) for part in parts], *aligned], dtype=np.int32)))
