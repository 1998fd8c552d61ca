"""One rank's part of the group's pages, and the way of whole pages in and out through rank 0."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.cpu.panels import huge_empty
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import Attention, Capacity
from latentserve.workers.cache.pages import PAGE_SIZE
from latentserve.workers.cache.sharding import ShardedAttention, own_slots
from latentserve.workers.execution.layout import Operation
from latentserve.workers.model.decoder import Decoder


class Share(NamedTuple):
    """What one rank holds of a list of pages."""

    places: list[int]  # In that list.
    local_pages: list[int]  # The rank's own numbers for them.
    columns: slice

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start


class Cache:
    def __init__(self, decoder: Decoder, pages: int, sharded: bool = False) -> None:
        """`pages` counts this rank's."""
        self.decoder = decoder
        self.ranks = decoder.ranks
        self.device = decoder.kernels.device
        self.shard_count = self.ranks.size if sharded else 1  # The ranks that the pages are dealt out to.
        self.pages = pages * self.shard_count
        self.spec = decoder.cache_spec
        self.page_shape = self.spec.kv.page_shape
        own = decoder.own_cache_spec.kv
        shape = (own.layers, pages, PAGE_SIZE, own.width)
        dtype = getattr(torch, own.dtype)
        if self.device.type == "cpu":  # The host backs only the pages that get used.
            self.rows = huge_empty(shape, dtype)
        else:  # A GPU's padding reads page 0.
            self.rows = torch.zeros(shape, dtype=dtype, device=self.device)

    @property
    def is_sharded(self) -> bool:
        return self.shard_count > 1

    def attention(self, fixed: Capacity | None = None) -> Attention:
        if self.is_sharded:
            return ShardedAttention(self.decoder, fixed)
        return self.decoder.kernels.attention(self.decoder.attention_shape, fixed)

    def local_slots(self, slots: Tensor) -> Tensor:
        """From the group's slots to this rank's, on the host."""
        return own_slots(slots, self.ranks.rank, self.shard_count) if self.shard_count > 1 else slots

    def reader(self, slots: Tensor) -> Callable[[Tensor], Tensor]:
        """From one layer's pages to the rows in these slots, wherever they are."""
        return functools.partial(self._rows_at, upload(self.local_slots(slots), self.device))

    def apply(self, operations: Tensor, given: Tensor | None = None) -> Tensor | None:
        """Every rank calls this. Rank 0 gives what is imported and gets what is exported: [pages, *page_shape]."""
        exported = None
        for kind, run in itertools.groupby(operations.view(-1, 3).tolist(), lambda operation: operation[0]):
            _, sources, targets = zip(*run, strict=True)
            if kind == Operation.EXPORT:
                exported = self._export(sources)
            elif kind == Operation.IMPORT:
                self._import(targets, given)
            else:
                self._copy(sources, targets)
        return exported

    def involves_other_ranks(self, operation: Operation) -> bool:
        """For an export or an import: whether the ranks meet in a collective."""
        return self.ranks.size > 1 and not (operation == Operation.EXPORT and self._leader_has_all)

    @property
    def _leader_has_all(self) -> bool:
        return not self.is_sharded and not self.decoder.model.grouped

    def _rows_at(self, slots: Tensor, pages: Tensor) -> Tensor:
        rows = pages.flatten(0, 1)[slots].to(self.decoder.kernels.activations)
        if not self.is_sharded:
            return rows
        return self.ranks.all_reduce(rows.masked_fill_(slots[:, None] < 0, 0))

    def _copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if self.is_sharded:
            self._import(targets, self._export(sources))
        else:
            self.rows[:, self._index(targets)] = self.rows[:, self._index(sources)]

    def _export(self, pages: Sequence[int]) -> Tensor | None:
        by_page = self.rows.transpose(0, 1)
        if self._leader_has_all:
            return None if self.ranks.rank else by_page[self._index(pages)].contiguous()
        shares = [self._share(pages, rank) for rank in range(self.ranks.size)]
        most = max(len(share.places) for share in shares)
        widest = max(share.width for share in shares)
        own = shares[self.ranks.rank]
        padded = self.rows.new_empty(most, *self.page_shape[:2], widest)
        padded[: len(own.places), ..., : own.width] = by_page[self._index(own.local_pages)]
        gathered = self.ranks.gather(padded)
        if gathered is None:
            return None
        whole = self.rows.new_empty(len(pages), *self.page_shape)
        for part, share in zip(gathered, shares, strict=True):
            whole[self._index(share.places), ..., share.columns] = part[: len(share.places), ..., : share.width]
        return whole

    def _import(self, pages: Sequence[int], given: Tensor | None) -> None:
        if given is None:
            whole = self.rows.new_empty(len(pages), *self.page_shape)
        else:
            whole = upload(given.to(self.rows.dtype).contiguous(), self.device)
        whole = self.ranks.broadcast(whole)
        own = self._share(pages, self.ranks.rank)
        self.rows.transpose(0, 1)[self._index(own.local_pages)] = whole[self._index(own.places), ..., own.columns]

    def _share(self, pages: Sequence[int], rank: int) -> Share:
        places = [place for place, page in enumerate(pages) if page % self.shard_count == rank % self.shard_count]
        local_pages = [pages[place] // self.shard_count for place in places]
        return Share(places, local_pages, self.spec.kv.columns(self.decoder.shards[rank].groups))

    def _index(self, numbers: Sequence[int]) -> Tensor:
        return upload(torch.tensor(numbers, dtype=torch.int64), self.device)
