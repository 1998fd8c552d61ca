"""One step on one rank: the same on all of them."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from latentserve.kernels.transfer import upload
from latentserve.kernels.types import PageTable
from latentserve.workers.kv_cache.cache import Cache
from latentserve.workers.executor.data_parallel import DataParallelGraphs, split_step
from latentserve.workers.layers.mla.expansion import Expansion
from latentserve.workers.executor.graphs import Graphs
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.layers.batch import Batch
from latentserve.workers.models.decoder import Decoder

if TYPE_CHECKING:
    from latentserve.workers.executor.drafting import DraftRunner


class Runner:
    def __init__(self, decoder: Decoder, pages: int, sharded: bool = False) -> None:
        self.decoder = decoder
        self.kernels = decoder.kernels
        self.cache = Cache(decoder, pages, sharded)
        self.attention = self.cache.attention()
        self.expansion = Expansion(self.cache)
        self.graphs: Graphs | None = None
        self.prefill_graphs: PrefillGraphs | None = None
        self.drafter: DraftRunner | None = None

    @torch.inference_mode()
    def capture(self, max_sequences: int) -> None:
        if self.kernels.graph_sizes and self.decoder.ranks.capturable:
            kind = DataParallelGraphs if self.decoder.model.data_parallel else Graphs
            self.graphs = kind(self.decoder, self.cache, max_sequences)
        if self.drafter:
            self.drafter.capture(max_sequences)

    def free_graphs(self) -> None:
        for graphs in filter(None, [self.graphs, self.prefill_graphs]):
            graphs.close()
        self.graphs = None
        self.prefill_graphs = None
        if self.drafter:
            self.drafter.free_graphs()

    @torch.inference_mode()
    def run(self, layout: BatchMetadata, ids: Tensor | None = None) -> Tensor | None:
        """Rank 0 gives the IDs [tokens] and gets the logits that the layout asks for, if any."""
        if self.drafter and len(layout.draft_states):
            return self.drafter.run(layout, ids)
        if len(layout.operations):
            self.cache.apply(layout.operations)
        if not layout.tokens:
            return None
        logits = self.compute(layout, ids)
        if self.drafter and self.decoder.states is not None:
            self.drafter.keep(self.decoder.states[: layout.tokens])
        return logits

    def compute(self, layout: BatchMetadata, ids: Tensor | None) -> Tensor | None:
        if self.graphs and self.graphs.can_run(layout):
            return self.graphs.run(layout, ids)
        if ids is None:
            ids = torch.zeros(layout.tokens, dtype=torch.int64, device=self.kernels.device)
        if self.prefill_graphs and layout.tokens <= self.prefill_graphs.sizes[-1]:
            return self.prefill_graphs.run(ids, self.prepare_batch(layout))
        return self.decoder(ids, self.prepare_batch(layout), self.cache.layers)

    def prepare_batch(self, layout: BatchMetadata) -> Batch:
        device = self.kernels.device
        own, spread = layout, None
        if self.decoder.model.data_parallel:
            own, spread = split_step(layout, self.decoder.ranks, device)
        table = own.table
        absorbed, expanded = self.expansion.plan(table)
        if absorbed and self.decoder.attention_shape.heads:
            self.attention.plan(first_sequences(table, absorbed), causal=True)
        positions = upload(own.positions, device)
        slots = upload(self.cache.local_slots(own.slots), device)
        logit_rows = upload(layout.logit_rows, device) if len(layout.logit_rows) < layout.tokens else None
        absorbed_tokens = int(table.query_starts[absorbed])
        return Batch(positions, slots, logit_rows, self.attention, absorbed_tokens, expanded, spread=spread)


def first_sequences(table: PageTable, count: int) -> PageTable:
    pages = table.pages[: table.page_starts[count]]
    return PageTable(table.query_starts[: count + 1], table.lengths[:count], table.page_starts[: count + 1], pages)
