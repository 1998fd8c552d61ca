"""Runs one step on one rank. Every rank runs the same code."""

import itertools
from dataclasses import replace
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.transfer import upload
from latentserve.workers.executor.data_parallel import DataParallelGraphs, own_metadata, split_step, token_owners
from latentserve.workers.executor.graphs import Graphs
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.kv_cache.cache import KvCache, Operation
from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.layers.batch import Batch, ImageRows
from latentserve.workers.models.decoder import Decoder


class Runner:
    def __init__(self, decoder: Decoder, pages: int, sharded: bool = False, states: int = 1) -> None:
        """`pages` and `states` count this rank's own pages and fixed states. `sharded` is --shard-cache."""
        self.decoder = decoder
        self.kernels = decoder.kernels
        self.cache = open_cache(decoder, Store.PAGES, pages, sharded)
        self.stores = {Store.PAGES: self.cache, Store.STATES: open_cache(decoder, Store.STATES, states)}
        for layer, fixed in self.stores[Store.STATES].layers.items():
            self.cache.layers[layer] |= fixed
        whole = decoder.model.whole  # It covers all stages.
        self.whole_specs = {
            store: whole.cache_spec(self.cache.spec.dtype, decoder.fp8_cache, store=store) for store in Store
        }
        self.plans = decoder.open_plans(self.cache.is_sharded)
        self.graphs: Graphs | None = None
        self.prefill_graphs: PrefillGraphs | None = None

    @property
    def runners(self) -> list["Runner"]:
        """This runner, and the drafter's if there is one."""
        return [self]

    @torch.inference_mode()
    def capture(self, max_sequences: int, queries: int = 1) -> None:
        """`queries` is the count of a sequence's tokens that attention's tiles are sized for."""
        if self.kernels.graph_sizes:
            kind = DataParallelGraphs if self.decoder.model.data_parallel else Graphs
            self.graphs = kind(self.decoder, self.cache, max_sequences, queries)

    def free_graphs(self) -> None:
        for graphs in filter(None, [self.graphs, self.prefill_graphs]):
            graphs.close()
        self.graphs = None
        self.prefill_graphs = None

    @torch.inference_mode()
    def run(self, metadata: BatchMetadata, ids: Tensor | None = None) -> Tensor | None:
        """Rank 0 gives the IDs [tokens], and gets the logits that the step asks for, if any."""
        self.apply(metadata.operations)
        if not metadata.tokens:
            return None
        if ids is None:  # The decoder takes rank 0's IDs in place of these.
            ids = torch.zeros(metadata.tokens, dtype=torch.int64, device=self.kernels.device)
        if self.decoder.cpu_experts:
            self.decoder.cpu_experts.begin_step()
        if self.decoder.engrams:
            self._look_up(metadata, ids)
        if self.decoder.adapters:
            table, is_own = metadata.table, self._own_tokens(metadata)
            self.decoder.adapters.select(metadata.adapters, table.query_starts, metadata.logit_rows, is_own)
        if len(metadata.image_tokens) and self.decoder.model.is_first_stage:  # No graph has an input for their rows.
            return self.decoder(ids, self._with_images(metadata), self.cache.layers)
        if self.graphs and self.graphs.can_run(metadata):
            return self.graphs.run(metadata, ids)
        if self.prefill_graphs and metadata.tokens <= self.prefill_graphs.sizes[-1]:
            return self.prefill_graphs.run(ids, self.prepare_batch(metadata))
        return self.decoder(ids, self.prepare_batch(metadata), self.cache.layers)

    def apply(self, operations: list[Operation], given: Tensor | None = None) -> Tensor | None:
        """Do each store's operations. An export or an import is about one store alone."""
        exported = None
        for store, own in itertools.groupby(operations, attrgetter("store")):
            exported = self.stores[store].apply(list(own), given)
        return exported

    def prepare_batch(self, metadata: BatchMetadata) -> Batch:
        device = self.kernels.device
        own, data_parallel = metadata, None
        if self.decoder.model.data_parallel:
            own, data_parallel = split_step(metadata, self.decoder.ranks, device)
        for plan in filter(None, self.plans):
            plan.plan(own.table)
        positions = upload(own.positions, device)
        slots = upload(self.cache.local_slots(own.slots), device)
        logit_rows = upload(metadata.logit_rows, device) if len(metadata.logit_rows) < metadata.tokens else None
        return Batch(positions, slots, logit_rows, self.plans, data_parallel=data_parallel)

    def _with_images(self, metadata: BatchMetadata) -> Batch:
        device, rows = self.kernels.device, metadata.image_rows
        images = ImageRows(upload(metadata.image_tokens, device), None if rows is None else upload(rows, device))
        return replace(self.prepare_batch(metadata), images=images)

    def _look_up(self, metadata: BatchMetadata, ids: Tensor) -> None:
        """Bring Engram's rows from the host. This comes before the step, so that no graph is interrupted."""
        is_own = self._own_tokens(metadata)
        own = metadata if is_own is None else own_metadata(metadata, self.decoder.ranks)
        self.decoder.look_up(ids, is_own, own.table, self.cache.layers)

    def _own_tokens(self, metadata: BatchMetadata) -> np.ndarray | None:
        """With data-parallel attention, mark this rank's tokens."""
        ranks = self.decoder.ranks
        return token_owners(metadata, ranks) == ranks.rank if self.decoder.model.data_parallel else None


def open_cache(decoder: Decoder, store: Store, count: int, sharded: bool = False) -> KvCache:
    by_rank = [decoder.cache_spec(shard, store) for shard in decoder.shard.of_every_rank()]
    spec = decoder.cache_spec(store=store)
    return KvCache(spec, by_rank, decoder.ranks, decoder.kernels.device, count, sharded, decoder.model.data_parallel)
