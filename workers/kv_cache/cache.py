"""One rank's part of the group's pages, and the operations that copy, export and import whole pages."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.transfer import upload
from latentserve.kernels.types import NO_SLOT
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.kv_cache.buffer import Buffer
from latentserve.workers.kv_cache.page_bytes import join_buffers, split_buffers
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.kv_cache.spec import CacheSpec, Store

LayerState = dict[str, Tensor]  # One layer's states, by name. Each is [pages or sequences' states, rows, width].


class PageOp(IntEnum):
    """Operations on whole pages, which are done in order before a step's tokens are computed."""

    COPY = 0
    EXPORT = 1  # The page goes to rank 0, so there is no target.
    IMPORT = 2  # The page comes from rank 0, so there is no source.


class Operation(NamedTuple):
    kind: PageOp
    source: int
    target: int
    store: Store = Store.PAGES


class KvCache:
    def __init__(
        self, spec: CacheSpec, by_rank: list[CacheSpec], ranks: Collectives, device: torch.device, pages: int,
        sharded: bool = False, data_parallel: bool = False,
    ) -> None:  # fmt: skip
        """`spec` has the stage's whole rows, and `by_rank` each rank's part of them. `pages` is per rank."""
        self.is_sharded = sharded and ranks.size > 1  # Whether one sequence has pages on all ranks.
        shard_count = ranks.size if sharded or data_parallel else 1  # Page p is on rank p % shard_count.
        self.spec = spec
        self.ranks = ranks
        self.device = device
        self.pages = pages * shard_count
        self.buffers = {
            name: Buffer(whole, [own.buffers[name] for own in by_rank], ranks, device, pages, shard_count)
            for name, whole in spec.buffers.items()
        }
        self.layers: dict[int, LayerState] = defaultdict(dict)  # A layer may keep no pages.
        for buffer in self.buffers.values():
            name = buffer.spec.state.name
            for layer, rows in zip(buffer.spec.layers, buffer.rows, strict=True):
                self.layers[layer][name] = rows
            for reader, owner in buffer.spec.readers:
                self.layers[reader][name] = self.layers[owner][name]

    def local_slots(self, slots: Tensor) -> Tensor:
        """Map the group's slots to this rank's, on the host."""
        return own_slots(slots, self.ranks.rank, self.ranks.size) if self.is_sharded else slots

    def apply(self, operations: list[Operation], given: Tensor | None = None) -> Tensor | None:
        """Every rank calls this. Rank 0 gives what is imported and gets what is exported: [pages, page_bytes]."""
        exported = None
        for kind, run in itertools.groupby(operations, lambda operation: operation.kind):
            _, sources, targets, _ = zip(*run, strict=True)
            if kind == PageOp.EXPORT:
                exported = self._export(sources)
            elif kind == PageOp.IMPORT:
                self._import(targets, given)
            else:
                for buffer in self.buffers.values():
                    buffer.copy(sources, targets)
        return exported

    def involves_other_ranks(self, operation: PageOp) -> bool:
        """Whether the ranks meet in a collective for this export or import."""
        leader_has_all = all(buffer.leader_has_all for buffer in self.buffers.values())
        return self.ranks.size > 1 and not (operation == PageOp.EXPORT and leader_has_all)

    def _export(self, pages: Sequence[int]) -> Tensor | None:
        parts = [part for buffer in self.buffers.values() if (part := buffer.read(pages)) is not None]
        return join_buffers(parts) if parts else None

    def _import(self, pages: Sequence[int], given: Tensor | None) -> None:
        parts = {} if given is None else split_buffers(self.spec, upload(given, self.device))
        for name, buffer in self.buffers.items():
            buffer.write(pages, parts.get(name))


def own_slots(slots: Tensor, rank: int, size: int) -> Tensor:
    """Map the group's slots to one rank's, when page p is on rank p % `size`."""
    pages = slots // PAGE_SIZE
    local = pages // size * PAGE_SIZE + slots % PAGE_SIZE
    is_own = (pages % size == rank) & (slots >= 0)
    return local.where(is_own, NO_SLOT)
