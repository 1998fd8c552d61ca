"""The sizes, weights and state of attention to compressed rows that several layers read."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from latentserve.workers.kv_cache.spec import FixedState, PagedState
from latentserve.workers.layers.compressed.spec import CompressedSpec, IndexerSpec, WindowSpec
from latentserve.workers.layers.shard import Shard
from latentserve.workers.layers.weight_spec import BLOCK_INPUT, Role, WeightSpec, matrix, under, vector


class Blocks(NamedTuple):
    """The first level of a choice: the `chosen` best blocks of `size` rows."""

    size: int
    chosen: int


@dataclass(frozen=True, kw_only=True)
class SharedRowsSpec(CompressedSpec):
    """Pools do not overlap, and a row's index key is projected from the row. Only some layers make rows, or choose."""

    module = "latentserve.workers.layers.shared_rows.module:SharedRowsAttention"

    indexer: IndexerSpec
    owner: int | None = None  # The earlier layer whose rows and keys this one reads, if it makes none.
    chooses: bool = True  # Otherwise the layer reuses the latest choice.
    blocks: Blocks | None = None  # Set in all the layers of a ratio, if any of them picks blocks.
    picks_blocks: bool = field(default=False, compare=False)
    within_blocks: bool = False  # Whether it chooses only within the blocks that an earlier layer picked.

    @property
    def standalone(self) -> "SharedRowsSpec":
        return replace(self, owner=None, chooses=True, within_blocks=False)

    @property
    def pools(self) -> bool:
        return self.owner is None and self.ratio > 1

    @property
    def pooled_width(self) -> int:
        return self.width

    def state(self, shard: Shard) -> list[PagedState]:
        return [replace(state, owner=self.owner) for state in super().state(shard)]

    def fixed_state(self, shard: Shard) -> list[FixedState]:
        return super().fixed_state(shard) if self.pools else WindowSpec.fixed_state(self, shard)

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        yield from WindowSpec.weights(self, shard)
        if self.own_heads(shard) and self.owner is None:
            yield from self._row_weights()
        if self.own_heads(shard) and self.chooses:
            yield from self.scoring_weights(self.indexer)

    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        return super().activations(shard, sharded_cache) + (self.blocks.chosen if self.blocks else 0)

    def warm_up_chunks(self, max_tokens: int) -> list[tuple[int, int]]:
        past_blocks = (
            [(self.ratio * self.blocks.size * self.blocks.chosen + max_tokens, max_tokens)] if self.blocks else []
        )
        return [*super().warm_up_chunks(max_tokens), *past_blocks]

    def _row_weights(self) -> Iterator[WeightSpec]:
        names = [("wkv", "kv"), ("wgate", "gate")] if self.pools else [("wkv", "kv")]
        rows = [matrix(*each, self.width, self.hidden, role=Role.SENSITIVE, reads=BLOCK_INPUT) for each in names]
        yield from under("compressor.", [*rows, vector("norm", "norm", self.width)], "attn_compressor_")
        yield matrix("indexer.wk", "indexer.attn_k", self.indexer.width, self.width, role=Role.UNQUANTIZED)
        yield vector("indexer.k_norm", "indexer.k_norm", self.indexer.width)
