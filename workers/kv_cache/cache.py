"""One rank's part of the group's pages: its buffers, and what a step does with them."""

import functools
import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from latentserve.kernels.cache_rows import from_stored
from latentserve.kernels.sparse import SparseAttention
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import Attention, Capacity
from latentserve.workers.kv_cache.buffer import Buffer
from latentserve.workers.kv_cache.page_bytes import join_buffers, split_buffers
from latentserve.workers.layers.mla.sharded import ShardedAttention, own_slots
from latentserve.workers.kv_cache.spec import CacheSpec
from latentserve.workers.executor.metadata import Operation
from latentserve.workers.layers.batch import LayerCache
from latentserve.workers.models.decoder import Decoder


class Cache:
    def __init__(self, decoder: Decoder, pages: int, sharded: bool = False) -> None:
        """`pages` counts this rank's."""
        self.decoder = decoder
        self.ranks = decoder.ranks
        self.device = decoder.kernels.device
        model = decoder.model
        self.is_sharded = sharded and self.ranks.size > 1  # Whether one sequence has pages on all ranks.
        self.shard_count = self.ranks.size if sharded or model.data_parallel else 1  # Page p is on rank p % this.
        self.pages = pages * self.shard_count
        self.spec = decoder.cache_spec
        self.whole_spec = CacheSpec.of(model.whole, self.spec.dtype, decoder.attention_shape.fp8)  # Of all stages.
        self.buffers = {
            name: Buffer(spec, decoder, pages, self.shard_count) for name, spec in self.spec.buffers.items()
        }
        self.rows = self.buffers["kv"].rows
        keys = dict(zip(model.indexed_layers, self.buffers["index"].rows, strict=True)) if model.indexing else {}
        self.layers = [LayerCache(self.rows[place], keys.get(layer)) for place, layer in enumerate(model.own_layers)]

    def attention(self, fixed: Capacity | None = None) -> Attention:
        decoder = self.decoder
        if self.is_sharded:
            return ShardedAttention(decoder, fixed)
        if decoder.index_shape:
            return SparseAttention(decoder.kernels, decoder.attention_shape, decoder.index_shape, fixed)
        return decoder.kernels.attention(decoder.attention_shape, fixed)

    def local_slots(self, slots: Tensor) -> Tensor:
        """From the group's slots to this rank's, on the host."""
        return own_slots(slots, self.ranks.rank, self.shard_count) if self.is_sharded else slots

    def reader(self, slots: Tensor) -> Callable[[Tensor], Tensor]:
        """From one layer's pages to the rows in these slots, wherever they are."""
        return functools.partial(self._rows_at, upload(self.local_slots(slots), self.device))

    def apply(self, operations: Tensor, given: Tensor | None = None) -> Tensor | None:
        """Every rank calls this. Rank 0 gives what is imported and gets what is exported: [pages, page_bytes]."""
        exported = None
        for kind, run in itertools.groupby(operations.view(-1, 3).tolist(), lambda operation: operation[0]):
            _, sources, targets = zip(*run, strict=True)
            if kind == Operation.EXPORT:
                exported = self._export(sources)
            elif kind == Operation.IMPORT:
                self._import(targets, given)
            else:
                for buffer in self.buffers.values():
                    buffer.copy(sources, targets)
        return exported

    def involves_other_ranks(self, operation: Operation) -> bool:
        """For an export or an import: whether the ranks meet in a collective."""
        leader_has_all = all(buffer.leader_has_all for buffer in self.buffers.values())
        return self.ranks.size > 1 and not (operation == Operation.EXPORT and leader_has_all)

    def _rows_at(self, slots: Tensor, pages: Tensor) -> Tensor:
        model = self.decoder.model
        rows = from_stored(pages.flatten(0, 1)[slots], model.latent, model.rope, self.decoder.kernels.activations)
        if not self.is_sharded:
            return rows
        return self.ranks.all_reduce(rows.masked_fill_(slots[:, None] < 0, 0))

    def _export(self, pages: Sequence[int]) -> Tensor | None:
        parts = [part for buffer in self.buffers.values() if (part := buffer.read(pages)) is not None]
        return join_buffers(parts) if parts else None

    def _import(self, pages: Sequence[int], given: Tensor | None) -> None:
        parts = {} if given is None else split_buffers(self.spec, upload(given, self.device))
        for name, buffer in self.buffers.items():
            buffer.write(pages, parts.get(name))
