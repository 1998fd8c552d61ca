"""Which of a step's sequences attend in the expanded form, and how their keys are taken in parts."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.cache_rows import from_stored
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import Attention, PageTable, PrefillAttention, PrefillShape
from latentserve.workers.kv_cache.cache import own_slots
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.layers.block import LayerContext, Plan
from latentserve.workers.layers.mla.spec import MAX_EXPANDED_KEYS, MlaSpec

MAX_STEP_KEYS = 1 << 19  # This bounds the count of parts, for each of which FlashInfer holds a plan of 8 MiB.


class Keys(NamedTuple):
    """One part of the keys, which is expanded at once."""

    rows: Callable[[Tensor], Tensor]  # Gathers these keys' rows from a layer's cache.
    attention: PrefillAttention  # Already planned.
    tokens: Callable[[], Tensor]  # Gives, for each key, one of the step's tokens that is in its sequence.


class Expanded(NamedTuple):
    """Prefill that attends to expanded keys and values: whole sequences together, or a long one's keys in parts."""

    tokens: slice
    parts: list[Keys]


class MlaPlan(Plan):
    """A step's first `absorbed` tokens go through `attention`, and `expanded` covers the rest."""

    def __init__(self, attention: Attention, expansion: "Expansion | None") -> None:
        super().__init__(attention)
        self.expansion = expansion
        self.absorbed = 0
        self.expanded: list[Expanded] = []

    def plan(self, table: PageTable) -> None:
        if self.expansion:
            count, self.expanded = self.expansion.plan(table)
            pages = table.pages[: table.page_starts[count]]
            starts = table.query_starts[: count + 1]
            table = PageTable(starts, table.lengths[:count], table.page_starts[: count + 1], pages)
        self.absorbed = int(table.query_starts[-1])
        if self.absorbed:
            super().plan(table)


class Expansion:
    def __init__(self, spec: MlaSpec, context: LayerContext, sharded_cache: bool, rounded: bool) -> None:
        self.spec = spec
        self.kernels = context.kernels
        self.ranks = context.ranks
        self.sharded_cache = sharded_cache
        heads = len(spec.own_heads(context.shard))
        self.shape = PrefillShape(heads, spec.nope + spec.rope, spec.value, spec.scale, rounded)
        self.max_keys = min(MAX_EXPANDED_KEYS, self.kernels.max_expanded_keys)
        self.attentions: list[PrefillAttention] = []  # Each holds one plan.
        self.used = 0

    def plan(self, table: PageTable) -> tuple[int, list[Expanded]]:
        """Expand the last sequences, as far as that is cheaper. Also return how many sequences come before them."""
        starts = table.query_starts.tolist()
        lengths = table.lengths.tolist()
        first = len(lengths)
        keys = 0
        cost = self.kernels.expansion_cost(self.shape)
        while first and self.max_keys:
            if not self.spec.is_cheaper_expanded(starts[first] - starts[first - 1], lengths[first - 1], cost):
                break
            keys += lengths[first - 1]
            if keys > MAX_STEP_KEYS:
                break
            first -= 1
        self.used = 0
        return first, [self._expand(table, starts, lengths, each) for each in together(lengths, first, self.max_keys)]

    def _expand(self, table: PageTable, starts: list[int], lengths: list[int], sequences: range) -> Expanded:
        tokens = slice(starts[sequences.start], starts[sequences.stop])
        queries = [starts[sequence + 1] - starts[sequence] for sequence in sequences]
        slots = torch.cat([table.slots(sequence, PAGE_SIZE) for sequence in sequences])
        firsts = starts[sequences.start : sequences.stop]
        latest = max(self.max_keys, sum(queries))  # Only the latest keys need a causal mask.
        if len(slots) <= latest:
            return Expanded(tokens, [self._keys(slots, firsts, queries, lengths[sequences.start : sequences.stop])])
        parts = [self._keys(slots[-latest:], firsts, queries, [latest], with_lse=True)]
        for earlier in slots[:-latest].split(self.max_keys):
            parts.append(self._keys(earlier, firsts, queries, [len(earlier)], causal=False, with_lse=True))
        return Expanded(tokens, parts)

    def _keys(
        self, slots: Tensor, firsts: list[int], queries: list[int], keys: list[int], causal: bool = True,
        with_lse: bool = False,
    ) -> Keys:  # fmt: skip
        """`firsts` has each sequence's first token in the step."""
        if self.used == len(self.attentions):
            self.attentions.append(self.kernels.prefill_attention(self.shape))
        attention = self.attentions[self.used]
        self.used += 1
        attention.plan(queries, keys, causal, with_lse)
        if self.sharded_cache:
            slots = own_slots(slots, self.ranks.rank, self.ranks.size)
        tokens = functools.cache(lambda: upload(torch.from_numpy(np.repeat(firsts, keys)), self.kernels.device))
        return Keys(functools.partial(self._rows_at, upload(slots, self.kernels.device)), attention, tokens)

    def _rows_at(self, slots: Tensor, pages: Tensor) -> Tensor:
        rows = from_stored(pages.flatten(0, 1)[slots], self.spec.latent, self.spec.rope, self.kernels.activations)
        return self.ranks.all_reduce(rows.masked_fill_(slots[:, None] < 0, 0)) if self.sharded_cache else rows


def together(lengths: list[int], first: int, max_keys: int) -> list[range]:
    """Group the sequences from `first` on into runs whose keys can be expanded at once. A longer one goes alone."""
    runs: list[range] = []
    for sequence in range(first, len(lengths)):
        if runs and sum(lengths[runs[-1].start : sequence + 1]) <= max_keys:
            runs[-1] = range(runs[-1].start, sequence + 1)
        else:
            runs.append(range(sequence, sequence + 1))
    return runs
