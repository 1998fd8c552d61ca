"""One step on one rank: the same on all of them."""

import torch
from torch import Tensor

from latentserve.kernels.transfer import upload
from latentserve.kernels.types import PageTable
from latentserve.workers.graphs import Graphs
from latentserve.workers.layout import Layout, Operation
from latentserve.workers.model.attention import cheaper_expanded
from latentserve.workers.model.batch import Batch, Expanded
from latentserve.workers.model.decoder import Decoder
from latentserve.workers.pages import PAGE_SIZE


class Runner:
    def __init__(self, decoder: Decoder, pages: int) -> None:
        self.decoder, self.kernels, self.pages = decoder, decoder.kernels, pages
        model, device = decoder.model, decoder.kernels.device
        # The host backs only the pages that get used. A GPU has no such saving, and its padding reads page 0.
        allocate = torch.empty if device.type == "cpu" else torch.zeros
        shape = (model.layers, pages, PAGE_SIZE, model.latent + model.rope)
        self.cache = allocate(shape, dtype=self.kernels.dtype, device=device)
        self.attention = self.kernels.attention(decoder.attention_shape)
        self.graphs: Graphs | None = None

    @torch.inference_mode()
    def capture(self, max_sequences: int) -> None:
        if self.kernels.graphs and self.decoder.ranks.graphs:
            self.graphs = Graphs(self.decoder, self.cache, max_sequences)

    @torch.inference_mode()
    def run(self, layout: Layout, ids: Tensor | None = None) -> Tensor | None:
        """Rank 0 gives the IDs [tokens] and gets the logits that the layout asks for, if any."""
        for kind, source, target in layout.operations.view(-1, 3).tolist():
            if kind == Operation.COPY:
                self.cache[:, target] = self.cache[:, source]
        if not layout.tokens:
            return None
        if self.graphs and self.graphs.hold(layout):
            return self.graphs.run(layout, ids)
        if ids is None:
            ids = torch.zeros(layout.tokens, dtype=torch.int64, device=self.kernels.device)
        return self.decoder(ids, self.batch(layout), self.cache)

    def batch(self, layout: Layout) -> Batch:
        """The last sequences attend in the expanded form for as long as that is cheaper; the rest, absorbed."""
        table, device = layout.table, self.kernels.device
        starts, lengths = table.query_starts.tolist(), table.lengths.tolist()
        expanded: list[Expanded] = []
        count = len(lengths)
        while count and cheaper_expanded(self.decoder.model, starts[count] - starts[count - 1], lengths[count - 1]):
            count -= 1
            slots = upload(table.slots(count, PAGE_SIZE), device)
            expanded.insert(0, Expanded(slice(starts[count], starts[count + 1]), slots))
        if count and self.decoder.attention_shape.heads:
            heads = table.query_starts[: count + 1], table.lengths[:count], table.page_starts[: count + 1]
            self.attention.plan(PageTable(*heads, table.pages[: table.page_starts[count]]), causal=True)
        positions, slots = upload(layout.positions, device), upload(layout.slots, device)
        logit_rows = upload(layout.logit_rows, device) if len(layout.logit_rows) < layout.tokens else None
        return Batch(positions, slots, logit_rows, self.attention, starts[count], expanded)
