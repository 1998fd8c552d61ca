"""Decode steps at a few padded sizes, in buffers that never move, so that they can be captured and replayed."""

import bisect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.transfer import beside
from latentserve.kernels.types import NO_SLOT, Capacity, PageTable
from latentserve.workers.distributed.gather_scatter import GatherScatter
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.executor.pieces import record_in_pieces
from latentserve.workers.kv_cache.cache import KvCache
from latentserve.workers.kv_cache.pages import pages_for
from latentserve.workers.layers.batch import Batch
from latentserve.workers.models.decoder import Decoder


class Graphs:
    def __init__(self, decoder: Decoder, cache: KvCache, max_sequences: int, queries: int = 1) -> None:
        """`queries` is the usual count of a sequence's tokens, drafts included. Attention sizes its tiles for it."""
        self.decoder = decoder
        self.queries = queries
        self.cache = cache
        self.device = cache.device
        self.max_sequences = max_sequences
        largest = min(max_sequences, decoder.kernels.graph_sizes[-1])
        self.sizes = [*(size for size in decoder.kernels.graph_sizes if size < largest), largest]
        self.ids = torch.zeros(self._tokens(largest), dtype=torch.int64, device=self.device)
        self.places = torch.zeros(2, largest, dtype=torch.int32, device=self.device)  # Positions, and slots.
        samples = decoder.ranks.rank == 0 and decoder.model.is_last_stage
        rows = len(self.ids) if samples else 0
        self.logits = torch.empty(rows, decoder.model.vocabulary.size, device=self.device)
        self.batches = {size: self._batch(size) for size in self.sizes}
        self.pool = torch.cuda.graph_pool_handle() if decoder.cpu_experts and self.device.type == "cuda" else None
        # The largest is captured first, so that the smaller graphs fit in the memory that it leaves in the pool.
        self.replays = {size: self._capture(size) for size in reversed(self.sizes)}

    def can_run(self, metadata: BatchMetadata) -> bool:
        """Whether a graph fits the step. Graphs give logits for every token, as decodes and their drafts need."""
        fits = len(metadata.logit_rows) == metadata.tokens <= len(self.ids)
        return fits and self._size_needed(metadata) <= self.sizes[-1]

    def run(self, metadata: BatchMetadata, ids: Tensor) -> Tensor | None:
        """Replay a graph. The returned logits are valid until the next call."""
        size = self.sizes[bisect.bisect_left(self.sizes, self._size_needed(metadata))]
        self.ids[: metadata.tokens] = ids
        self._load(metadata, size)
        with self.decoder.real_tokens(metadata.tokens):
            self.replays[size]()
        return self.logits[: metadata.tokens] if len(self.logits) else None

    def close(self) -> None:
        """Free the graphs now, even if something still refers to this object."""
        self.replays.clear()

    def _size_needed(self, metadata: BatchMetadata) -> int:
        return metadata.tokens

    def _tokens(self, size: int) -> int:
        """Return the whole step's token count in a graph of this size."""
        return size

    def _gather_scatter(self, size: int) -> GatherScatter | None:
        return None

    def _batch(self, size: int) -> Batch:
        capacity = Capacity(size, size * pages_for(self.decoder.context), min(size, self.queries))
        plans = self.decoder.open_plans(self.cache.is_sharded, capacity)
        return Batch(
            self.places[0, :size], self.places[1, :size], None, plans, data_parallel=self._gather_scatter(size)
        )

    def _load(self, metadata: BatchMetadata, size: int) -> None:
        """Fill the graph's inputs. Padding tokens write nothing and read row 0 of page 0; their results are unused."""
        places = np.array([[0], [NO_SLOT]], np.int32).repeat(self.places.shape[1], axis=1)
        places[0, : metadata.tokens] = metadata.positions.numpy()
        places[1, : metadata.tokens] = self.cache.local_slots(metadata.slots).numpy()
        self.places.copy_(beside(self.places, places))
        table = padded(metadata.table, size)
        for plan in filter(None, self.batches[size].plans):
            plan.plan(table)

    def _forward(self, size: int) -> None:
        logits = self.decoder(self.ids[: self._tokens(size)], self.batches[size], self.cache.layers)
        if logits is not None:
            self.logits[: len(logits)] = logits

    def _capture(self, size: int) -> Callable[[], None]:
        self._load(BatchMetadata.of([]), size)
        with self.decoder.real_tokens(0):
            if self.pool and self.decoder.cpu_experts:
                return record_in_pieces(lambda: self._forward(size), self.decoder.cpu_experts, self.pool)
            return self.decoder.kernels.record(lambda: self._forward(size))


def padded(table: PageTable, size: int) -> PageTable:
    """Pad to `size` sequences and `size` queries, with sequences that have one key and at most one query."""
    if size == len(table.lengths):
        return table
    assert table.states is not None
    ones = torch.ones(size - len(table.lengths), dtype=torch.int32)
    return PageTable(
        torch.cat([table.query_starts, (table.query_starts[-1] + ones.cumsum(0)).clamp_(max=size).int()]),
        torch.cat([table.lengths, ones]),
        torch.cat([table.page_starts, table.page_starts[-1] + ones.cumsum(0).int()]),
        torch.cat([table.pages, ones - 1]),
        torch.cat([table.states, ones * NO_SLOT]),
        None if table.skipped is None else torch.cat([table.skipped, ones - 1]),
    )
