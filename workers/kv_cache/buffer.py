"""One rank's part of one buffer of the cache, and the import and export of its pages through rank 0."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.cpu.panels import huge_empty
from latentserve.kernels.transfer import upload
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.kv_cache.spec import BufferSpec


class Held(NamedTuple):
    """What one rank holds of a list of pages."""

    places: list[int]  # The indices in that list.
    local_pages: list[int]  # The rank's local numbers for those pages.
    columns: slice

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start


class Buffer:
    def __init__(
        self, spec: BufferSpec, by_rank: list[BufferSpec], ranks: Collectives, device: torch.device, pages: int,
        shard_count: int,
    ) -> None:  # fmt: skip
        """The arguments are as in `KvCache`. Page p is on rank p % `shard_count`."""
        self.spec = spec
        self.by_rank = by_rank
        self.ranks = ranks
        self.device = device
        self.shard_count = shard_count
        self.leader_has_all = shard_count == 1 and by_rank[0].width == spec.width
        shape = (len(spec.layers), pages, spec.state.rows, by_rank[ranks.rank].width)
        dtype = getattr(torch, spec.dtype)
        if self.device.type == "cpu":  # The host backs only the pages that get used.
            self.rows = huge_empty(shape, dtype)
        else:  # On a GPU, padding tokens read page 0, so it must be initialized.
            self.rows = torch.zeros(shape, dtype=dtype, device=self.device)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy pages in order, so that one may be a target and then a source."""
        for source, target in zip(sources, targets, strict=True):
            if (source - target) % self.shard_count:
                self.write([target], self.read([source]))
            elif (source - self.ranks.rank) % self.shard_count == 0 and source != target:
                self.rows[:, target // self.shard_count] = self.rows[:, source // self.shard_count]

    def read(self, pages: Sequence[int]) -> Tensor | None:
        """Every rank calls this, and rank 0 gets [pages, *page_shape]."""
        by_page = self.rows.transpose(0, 1)
        if self.leader_has_all:
            return None if self.ranks.rank else by_page.index_select(0, self._index(pages)).contiguous()
        shares = [self._held(pages, rank) for rank in range(self.ranks.size)]
        most = max(len(share.places) for share in shares)
        widest = max(share.width for share in shares)
        own = shares[self.ranks.rank]
        padded = self.rows.new_empty(most, len(self.spec.layers), self.spec.state.rows, widest)
        padded[: len(own.places), ..., : own.width] = by_page[self._index(own.local_pages)]
        gathered = self.ranks.gather(padded)
        if gathered is None:
            return None
        whole = self.rows.new_empty(len(pages), *self.spec.page_shape)
        for part, share in zip(gathered, shares, strict=True):
            whole[self._index(share.places), ..., share.columns] = part[: len(share.places), ..., : share.width]
        return whole

    def write(self, pages: Sequence[int], given: Tensor | None) -> None:
        """Every rank calls this, and rank 0 gives [pages, *page_shape]."""
        if given is None:
            given = self.rows.new_empty(len(pages), *self.spec.page_shape)
        whole = self.ranks.broadcast(given.contiguous())
        own = self._held(pages, self.ranks.rank)
        places = slice(None) if len(own.places) == len(pages) else self._index(own.places)  # A slice copies nothing.
        with small_pages(self.rows):
            self.rows.transpose(0, 1)[self._index(own.local_pages)] = whole[places, ..., own.columns]

    def clear(self, pages: Sequence[int]) -> None:
        self.rows.index_fill_(1, self._index(self._held(pages, self.ranks.rank).local_pages), 0)

    def _held(self, pages: Sequence[int], rank: int) -> Held:
        places = [place for place, page in enumerate(pages) if page % self.shard_count == rank % self.shard_count]
        local_pages = [pages[place] // self.shard_count for place in places]
        return Held(places, local_pages, self.by_rank[rank].columns)

    def _index(self, numbers: Sequence[int]) -> Tensor:
        return upload(torch.tensor(numbers, dtype=torch.int64), self.device)


@contextlib.contextmanager
def small_pages(rows: Tensor) -> Iterator[None]:
    """Back the rows that are first touched meanwhile with small pages, which Linux later merges into huge ones.

    A virtual machine gives its free huge pages back to its host, so it takes twice as long to touch those.
    """

    def advise(advice: str) -> None:
        if rows.is_cpu and hasattr(mmap, advice):
            span = ctypes.c_void_p(rows.data_ptr()), ctypes.c_size_t(rows.nbytes)
            ctypes.CDLL(None).madvise(*span, getattr(mmap, advice))

    advise("MADV_NOHUGEPAGE")
    try:
        yield
    finally:
        advise("MADV_HUGEPAGE")
