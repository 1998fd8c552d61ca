"""Which of a step's sequences attend in the expanded form, and how their keys are taken in parts."""

import torch

from latentserve.kernels.types import PageTable, PrefillAttention, PrefillShape
from latentserve.workers.kv_cache.cache import Cache
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.layers.mla.module import cheaper_expanded
from latentserve.workers.layers.batch import Expanded, Keys

MAX_EXPANDED_KEYS = 16384  # At once, which bounds the memory that they and their values take.
MAX_STEP_KEYS = 1 << 19  # That bounds the parts, for each of which FlashInfer holds a plan of 8 MiB.


class Expansion:
    def __init__(self, cache: Cache) -> None:
        decoder = cache.decoder
        self.cache = cache
        self.kernels = decoder.kernels
        self.model = model = decoder.model
        self.shape = PrefillShape(decoder.attention_shape.heads, model.nope + model.rope, model.value, model.scale)
        self.attentions: list[PrefillAttention] = []  # Each holds one plan.
        self.used = 0

    def plan(self, table: PageTable) -> tuple[int, list[Expanded]]:
        """The last sequences are expanded for as long as that is cheaper. Also returns how many come before them."""
        starts = table.query_starts.tolist()
        lengths = table.lengths.tolist()
        first = len(lengths)
        keys = 0
        while first and cheaper_expanded(self.model, starts[first] - starts[first - 1], lengths[first - 1]):
            keys += lengths[first - 1]
            if keys > MAX_STEP_KEYS:
                break
            first -= 1
        self.used = 0
        if not self.shape.heads:
            return first, []
        return first, [self._expand(table, starts, lengths, each) for each in together(lengths, first)]

    def _expand(self, table: PageTable, starts: list[int], lengths: list[int], sequences: range) -> Expanded:
        tokens = slice(starts[sequences.start], starts[sequences.stop])
        queries = [starts[sequence + 1] - starts[sequence] for sequence in sequences]
        slots = torch.cat([table.slots(sequence, PAGE_SIZE) for sequence in sequences])
        latest = max(MAX_EXPANDED_KEYS, sum(queries))  # Only these need a mask.
        if len(slots) <= latest:
            return Expanded(tokens, [self._keys(slots, queries, lengths[sequences.start : sequences.stop])])
        parts = [self._keys(slots[-latest:], queries, [latest], with_lse=True)]
        for earlier in slots[:-latest].split(MAX_EXPANDED_KEYS):
            parts.append(self._keys(earlier, queries, [len(earlier)], causal=False, with_lse=True))
        return Expanded(tokens, parts)

    def _keys(
        self, slots: torch.Tensor, queries: list[int], keys: list[int], causal: bool = True, with_lse: bool = False
    ) -> Keys:
        if self.used == len(self.attentions):
            self.attentions.append(self.kernels.prefill_attention(self.shape))
        attention = self.attentions[self.used]
        self.used += 1
        attention.plan(queries, keys, causal, with_lse)
        return Keys(self.cache.reader(slots), attention)


def together(lengths: list[int], first: int) -> list[range]:
    """Runs of sequences, from that one on, whose keys can all be expanded at once. A longer one is alone."""
    runs: list[range] = []
    for sequence in range(first, len(lengths)):
        if runs and sum(lengths[runs[-1].start : sequence + 1]) <= MAX_EXPANDED_KEYS:
            runs[-1] = range(runs[-1].start, sequence + 1)
        else:
            runs.append(range(sequence, sequence + 1))
    return runs
