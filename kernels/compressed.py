"""Attention to compressed rows on any backend. Each token is a sequence of its own, which sees the finished pools."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.pools import Pools
from latentserve.kernels.reference import Kernels
from latentserve.kernels.sparse import chosen_table
from latentserve.kernels.tokens import Indices, Tokens
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import HELD_ROWS, NO_SLOT, AttentionShape, Candidates, Capacity, IndexShape, PageTable
from latentserve.kernels.window import Window


class CompressedRows:
    """The rows of pools that divide a page. With an index, a token attends only to those of the latest `choose`."""

    def __init__(
        self, kernels: Kernels, shape: AttentionShape, pools: Pools, index: IndexShape | None, fixed: Capacity | None
    ) -> None:
        """`shape.page_size` counts compressed rows."""
        self.kernels = kernels
        self.page_rows = shape.page_size
        self.pools = pools
        self.index = index
        self.fixed = fixed
        shape = dataclasses.replace(shape, page_size=1) if index else shape
        self.attention = kernels.plain_attention(shape, fixed and Capacity(fixed.sequences, 0))
        self.indices = Indices(kernels.device, fixed is not None)
        self.pages = PageLists(kernels.device, 1, fixed)

    def plan(self, tokens: Tokens, window: Window) -> None:
        window.plan(tokens)
        pages = tokens.table.pages.numpy()
        finished = (tokens.position + 1) // self.pools.size
        last = self.pools.last_tokens(tokens)
        page, row = np.divmod(finished[last] - 1, self.page_rows)
        slots = pages[tokens.page_start[last] + page] * self.page_rows + row
        is_padding = (tokens.state[last] == NO_SLOT) & (tokens.length[last] == 1)
        slots = self.pools.padded(np.where(is_padding, NO_SLOT, slots), tokens)
        self.slots, counts, page_starts = self.indices.upload(slots, finished, tokens.page_start)
        [listed] = self.pages.upload(pages[None])
        if not self.index:
            self.attention.plan(table_by_token(finished, tokens.page_start), causal=False)
            self.attention.use_pages(listed)
            return
        longest = self.fixed.pages // self.fixed.sequences * self.page_rows if self.fixed else int(finished.max())
        self.candidates = Candidates(counts, page_starts, listed, max(1, longest))
        self.attention.plan(chosen_table(finished.clip(max=self.index.chosen), self.index.chosen), causal=False)

    def store(self, rows: Tensor, cache: Tensor) -> None:
        """Write a row for each of the step's pools."""
        self.kernels.store(rows, self.slots, cache)

    def choose(self, query: Tensor, weights: Tensor, keys: Tensor) -> None:
        """See `Kernels.choose_rows`."""
        assert self.index
        self.attention.use_pages(self.kernels.choose_rows(query, weights, keys, self.candidates, self.index).flatten())


class RowsInTurns:
    """The rows of pools that span several pages. As many layers share a buffer that has one row to a page.

    A layer whose turn is t writes a row when the t-th page after its pool fills, since no full page may be written. So
    a token finds the latest row in its window, which gets it from a ring of `HELD_ROWS`, and the others in the pages.
    """

    def __init__(
        self, kernels: Kernels, shape: AttentionShape, pools: Pools, turns: int, fixed: Capacity | None
    ) -> None:
        self.kernels = kernels
        self.pools = pools
        self.turns = turns
        self.attention = kernels.plain_attention(shape, fixed and Capacity(fixed.sequences, 0))
        self.indices = Indices(kernels.device, fixed is not None)
        self.pages = PageLists(kernels.device, turns, fixed)

    def plan(self, tokens: Tokens, window: Window) -> None:
        pools, table = self.pools, tokens.table
        assert table.states is not None
        finished = (tokens.position + 1) // pools.size
        last = pools.last_tokens(tokens)
        slots = pools.padded(window.own_rows(tokens) + np.arange(len(last)), tokens)
        is_kept = (tokens.state != NO_SLOT) & (tokens.length // pools.size - finished < HELD_ROWS)
        held = pools.padded(np.where(is_kept, held_slots(tokens.state, finished), NO_SLOT)[last], tokens)

        spare = window.spare_rows(tokens)
        before = (table.lengths.numpy() - np.diff(table.query_starts.numpy())) // pools.size
        newest = window.own_rows(tokens) + last.searchsorted(np.arange(tokens.count), "right") - 1
        latest = np.where(finished > before[tokens.sequence], newest, spare[tokens.sequence])
        window.plan(tokens, np.where(finished > 0, latest, NO_SLOT), len(slots))

        arrays = slots, held, held_slots(table.states.numpy(), before), spare, latest, self._writes(tokens, finished)
        self.slots, self.held, self.earlier, self.spare, self.latest, self.writes = self.indices.upload(*arrays)
        self._plan_attention(tokens, finished)

    def _writes(self, tokens: Tokens, finished: np.ndarray) -> np.ndarray:
        """For each turn and token, the page that gets the token's latest row."""
        filled, rest = np.divmod(tokens.position + 1, self.pools.size // self.turns)
        writers = np.flatnonzero((rest == 0) & (finished > 0))
        writes = np.full((self.turns, tokens.count), NO_SLOT)
        pages = tokens.table.pages.numpy()[tokens.page_start[writers] + filled[writers] - 1]
        writes[filled[writers] % self.turns, writers] = pages
        return writes

    def _plan_attention(self, tokens: Tokens, finished: np.ndarray) -> None:
        table, turns = tokens.table, self.turns
        counts = (table.lengths.numpy() // self.pools.size - 1).clip(min=0)
        starts = counts.cumsum() - counts
        places = (table.page_starts.numpy()[:-1] - starts * turns).repeat(counts) + np.arange(counts.sum()) * turns
        self.listed = self.pages.upload(table.pages.numpy()[places + np.arange(turns - 1, 2 * turns - 1)[:, None]])
        self.attention.plan(table_by_token((finished - 1).clip(min=0), starts[tokens.sequence]), causal=False)

    def take_turn(self, turn: int, rows: Tensor, recent: Tensor, held: Tensor, cache: Tensor) -> None:
        """Take a row for each of the step's pools, and point the attention at this layer's pages."""
        self.kernels.copy_rows(held, self.earlier, recent, self.spare)
        self.kernels.store(rows, self.slots, recent)
        self.kernels.copy_rows(recent, self.slots, held, self.held)
        self.kernels.copy_rows(recent, self.latest, cache, self.writes[turn])
        self.attention.use_pages(self.listed[turn])


class PageLists:
    """Uploads a step's pages, dealt into lists of one length. For a graph, the lists never move."""

    def __init__(self, device: torch.device, lists: int, fixed: Capacity | None) -> None:
        self.device = device
        self.buffer = torch.zeros(lists, fixed.pages // lists + 1, dtype=torch.int32, device=device) if fixed else None

    def upload(self, pages: np.ndarray) -> Tensor:
        uploaded = upload(torch.from_numpy(pages), self.device)
        if self.buffer is None:
            return uploaded
        self.buffer[:, : pages.shape[1]] = uploaded
        return self.buffer


def held_slots(state: np.ndarray, finished: np.ndarray) -> np.ndarray:
    """Where these states hold the latest of so many rows."""
    return np.where((state != NO_SLOT) & (finished > 0), state * HELD_ROWS + finished % HELD_ROWS, NO_SLOT)


def table_by_token(lengths: np.ndarray, page_starts: np.ndarray) -> PageTable:
    """Build a table in which the tokens of a sequence share its pages, which `use_pages` will give."""
    starts = torch.from_numpy(np.append(page_starts, 0).astype(np.int32))
    return dataclasses.replace(chosen_table(lengths, 0), page_starts=starts)
