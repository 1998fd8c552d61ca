"""The batch metadata that every rank needs for a step, without the token IDs: one int32 array on the host."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.types import NO_SLOT, PageTable
from latentserve.workers.kv_cache.cache import Operation, PageOp
from latentserve.workers.kv_cache.pages import PAGE_SIZE, pages_for
from latentserve.workers.kv_cache.spec import Store

PARTS = 13
ALIGNMENT = 4  # In words.
PADDING = array("i", [0] * ALIGNMENT)


class Span(NamedTuple):
    """Tokens `start` to `start + length` of a sequence, and how many of the last of them need logits."""

    pages: Sequence[int]
    start: int
    length: int
    logit_rows: int = 1
    skipped_pages: int = 0  # The count of leading pages that lie behind a sliding window.
    edited: int = 0  # The count of leading tokens whose rows were edited, and must not be written.
    state: int = NO_SLOT  # The number of the sequence's fixed state. With none, it starts from zeros and keeps nothing.


SpanFields = tuple[Sequence[int], int, int, int, int, int, int]  # A plain tuple takes a tenth of the time to make.


class BatchMetadata:
    def __init__(self, words: Tensor) -> None:
        """words: the sizes of the parts, then the parts, each starting on a multiple of 16 bytes."""
        self.words = words
        sizes = [PARTS, *words[:PARTS].tolist()]
        parts = words.split_with_sizes([each for size in sizes for each in (size, -size % ALIGNMENT)])[2::2]
        self.table = PageTable(*parts[:5], *parts[-1:])
        self.positions, self.slots, self.logit_rows, operations = parts[5:9]
        self.operations = [
            Operation(PageOp(kind), source, target, Store(store))
            for kind, source, target, store in (operations.view(-1, 4).tolist() if len(operations) else [])
        ]
        self.draft_states = parts[9]  # Only in a drafter's pass: the index of each token's hidden state, if any.
        self.adapters = parts[10]  # The number of each sequence's adapter, or 0. It is empty if none has one.
        self.image_tokens = parts[11]  # The indices of the tokens whose embeddings are the vision tower's rows.
        self.image_rows: Tensor | None = None  # [image tokens, hidden]. Only the first stage's first rank needs these.
        self.tokens = len(self.positions)

    @classmethod
    def of(
        cls, spans: Sequence[SpanFields], operations: Iterable[Operation] = (),
        draft_states: Iterable[int] = (), adapters: Iterable[int] = (), image_tokens: Iterable[int] = (),
    ) -> "BatchMetadata":  # fmt: skip
        """A step may have operations and no spans."""
        query_starts, lengths, page_starts, pages = [0], [], [0], array("i")
        positions: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        states: list[int] = []
        # This is plain Python because a step of few tokens would spend far longer entering NumPy's functions.
        for own, start, length, logit_rows, skipped, edited, state in spans:
            end = start + length
            pages.extend(own[skipped : pages_for(end)])
            positions += range(start, end)
            for position in range(start, end):
                slots.append(
                    NO_SLOT if position < edited else own[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
                )
            wanted += range(len(positions) - min(logit_rows, length), len(positions))
            query_starts.append(len(positions))
            lengths.append(end - skipped * PAGE_SIZE)
            page_starts.append(len(pages))
            states.append(state)
        table: list[Sequence[int]] = [query_starts, lengths, page_starts, pages, states]
        left_out = [span[4] * PAGE_SIZE for span in spans]
        rest = draft_states, adapters, image_tokens, left_out
        return cls(pack([*table, positions, slots, wanted, chain(*operations), *rest]))

    def advanced(self, page_lists: Sequence[Sequence[int]]) -> "BatchMetadata":
        """Given a step of decodes without drafts, return the next one. `page_lists` has each sequence's pages."""
        table = self.table
        assert table.states is not None and table.skipped is not None
        positions = self.positions.numpy() + 1
        offsets = positions % PAGE_SIZE
        is_new_page = offsets == 0
        [rows] = is_new_page.nonzero()
        old_starts, old_pages = table.page_starts.numpy(), table.pages.numpy().data
        joined, copied = array("i"), 0
        ends, places = old_starts[rows + 1].tolist(), (positions[rows] // PAGE_SIZE).tolist()
        for row, end, place in zip(rows.tolist(), ends, places, strict=True):
            joined.frombytes(old_pages[copied:end].tobytes())
            joined.append(page_lists[row][place])
            copied = end
        joined.frombytes(old_pages[copied:].tobytes())
        pages = np.frombuffer(joined, np.int32)
        page_starts = old_starts.copy()
        page_starts[1:] += is_new_page.cumsum(dtype=np.int32)
        slots = pages[page_starts[1:] - 1] * PAGE_SIZE + offsets
        parts = [table.query_starts.numpy(), table.lengths.numpy() + 1, page_starts, pages, table.states.numpy()]
        parts += [positions, slots, self.logit_rows.numpy()]
        rest = (), (), self.adapters.tolist(), (), table.skipped.tolist()
        return BatchMetadata(pack([*(part.tobytes() for part in parts), *rest]))


def pack(parts: Iterable[Iterable[int]]) -> Tensor:
    """Each part is integers, or their bytes as int32."""
    arrays = [array("i", part) for part in parts]
    words = array("i")
    for part in [array("i", map(len, arrays)), *arrays]:
        words += part
        words += PADDING[: -len(part) % ALIGNMENT]
    return torch.frombuffer(words, dtype=torch.int32).clone()  # The copy is aligned.
