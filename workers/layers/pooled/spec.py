"""The weights and state that pooled keys add to sparse attention's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from latentserve.workers.kv_cache.spec import STATE_DRAFTS, FixedState, PagedState
from latentserve.workers.layers.shard import Shard
from latentserve.workers.layers.sparse.spec import SparseSpec
from latentserve.workers.layers.weight_spec import BLOCK_INPUT, Role, WeightSpec

GATE = "index_kpool_compress_gate"
GATE_BIAS = "index_kpool_compress_ape"  # It has a row for each place in a pool.


def ring_rows(pool: int) -> int:
    """A pooler keeps all but the last token of a pool, and as many more as may be rejected drafts."""
    return pool - 1 + STATE_DRAFTS


@dataclass(frozen=True, kw_only=True)
class PooledSpec(SparseSpec):
    """The indexer has one key for each pool of tokens, with no rotary part. `top_k` still counts tokens."""

    module = "latentserve.workers.layers.pooled.module:PooledLatentAttention"

    pool: int  # The tokens in a pool, a divisor of the page size.

    def index_state(self, held: range) -> PagedState:
        return replace(super().index_state(held), tokens_per_row=self.pool)

    def fixed_state(self, shard: Shard) -> list[FixedState]:
        """The latest tokens' keys and gates, for the pool that is not finished."""
        held = self.state(shard)[0].held
        return [FixedState("unpooled", 1, held, 2 * self.index_width, ring_rows(self.pool))] if self.has_indexer else []

    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        return super().activations(shard, sharded_cache) + 4 * self.index_width

    def indexer_weights(self) -> Iterator[WeightSpec]:
        yield from super().indexer_weights()
        gate = f"indexer.{GATE}", "indexer_compressor_gate.weight", (self.index_width, self.hidden)
        yield WeightSpec(*gate, role=Role.UNQUANTIZED, reads=BLOCK_INPUT)
        bias = f"indexer.{GATE_BIAS}", "indexer_compressor_ape.weight", (self.pool, self.index_width)
        yield WeightSpec(*bias, role=Role.FLOAT32)
