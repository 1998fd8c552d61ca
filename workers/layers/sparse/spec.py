"""The sizes, weights and state that sparse attention adds to latent attention's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from latentserve.workers.kv_cache.spec import PagedState
from latentserve.workers.layers.mla.spec import MlaSpec
from latentserve.workers.layers.shard import Shard
from latentserve.workers.layers.weight_spec import BLOCK_INPUT, Role, WeightSpec, matrix, under, vector
from latentserve.workers.protocol.features import SPARSE


@dataclass(frozen=True, kw_only=True)
class SparseSpec(MlaSpec):
    module = "latentserve.workers.layers.sparse.module:SparseLatentAttention"
    features = frozenset([SPARSE])

    index_heads: int
    index_width: int  # Of the indexer's key. It begins with a rotary part, as wide as attention's.
    index_interleaved: bool  # As in `Rotary`.
    top_k: int  # The rows that a token attends to.
    index_epsilon: float = 1e-6  # Of the norm of the indexer's key.
    has_indexer: bool = True  # Otherwise the layer reuses the choice of the latest layer that has an indexer.

    @property
    def standalone(self) -> "SparseSpec":
        return replace(self, has_indexer=True, owner=None)

    def index_state(self, held: range) -> PagedState:
        latent = self.index_width - self.rope
        return PagedState("index", 1, held, latent, self.rope, self.index_interleaved, rope_first=True)

    def state(self, shard: Shard) -> list[PagedState]:
        [rows] = super().state(shard)
        return [rows, self.index_state(rows.held)] if self.has_indexer else [rows]

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        yield from super().weights(shard)
        if self.has_indexer and self.own_heads(shard):
            yield from self.indexer_weights()

    def unused_weights(self) -> Iterator[WeightSpec]:
        yield from super().unused_weights()
        if not self.has_indexer:
            yield from self.indexer_weights()

    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        """Count two sets of top-k indices, since one lasts until the next is computed."""
        return super().activations(shard, sharded_cache) + (self.index_heads + 4) * self.index_width + 2 * self.top_k

    def is_cheaper_expanded(self, tokens: int, keys: int, expansion_cost: float) -> bool:
        """The expanded form is dense, so it serves only while every key is chosen."""
        return keys <= self.top_k and super().is_cheaper_expanded(tokens, keys, expansion_cost)

    def warm_up_chunks(self, max_tokens: int) -> list[tuple[int, int]]:
        return [*super().warm_up_chunks(max_tokens), (self.top_k, max_tokens)]

    def indexer_weights(self) -> Iterator[WeightSpec]:
        """Every rank holds the whole indexer. Ranks that split its heads would have to all-reduce a score per key."""
        shape = self.index_heads * self.index_width, self.query_latent or self.hidden
        queries = matrix("wq_b", "attn_q_b", *shape, role=Role.SENSITIVE, reads=BLOCK_INPUT)
        producer = "q_a_layernorm.weight" if self.query_latent else BLOCK_INPUT
        yield from under("indexer.", [queries], "indexer.", norm=producer)
        keys = [
            matrix("wk", "attn_k", self.index_width, self.hidden, role=Role.SENSITIVE, reads=BLOCK_INPUT),
            vector("k_norm", "k_norm", self.index_width),
            vector("k_norm", "k_norm", self.index_width, "bias"),
            matrix("weights_proj", "proj", self.index_heads, self.hidden, role=Role.UNQUANTIZED, reads=BLOCK_INPUT),
        ]
        yield from under("indexer.", keys, "indexer.")
