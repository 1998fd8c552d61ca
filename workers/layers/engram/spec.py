"""The sizes, weights and state of Engram."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from latentserve.workers.kv_cache.spec import STATE_DRAFTS, FixedState
from latentserve.workers.layers.shard import Shard, rows_of
from latentserve.workers.layers.weight_spec import Role, WeightSpec, matrix, parameter, under

TABLE = "embed"
GGUF_TABLE = "per_layer_token_embd.weight"


@dataclass(frozen=True, slots=True)
class TokenClasses:
    """N-grams are hashed by class, where tokens that normalize to the same text are of one class."""

    vocabulary: int
    count: int
    padding: int  # The token that stands in for those before a sequence's start.
    stated: tuple[int, ...] = field(default=(), compare=False)  # Each token's, if the tokenizer need not be asked.


@dataclass(frozen=True, kw_only=True)
class EngramSpec:
    """Before a layer, each stream gains a value, as far as it matches a key. Both are projected from looked-up rows.

    Each of a token's n-grams, from 2 tokens up, is hashed by several heads. Each head has its own range of the table.
    """

    hidden: int
    streams: int
    epsilon: float
    classes: TokenClasses
    multipliers: tuple[int, ...]  # For a token, and for each before it in the longest n-gram.
    buckets: tuple[range, ...]  # The rows of the table for each head, with those of the shortest n-gram first.
    table_rows: int
    width: int  # Of a row of the table.
    row_bytes: int
    in_gguf: bool = False  # There, all layers have one table, and the gate's two factors are one tensor.

    @property
    def ring(self) -> int:
        """A sequence keeps all but the last token of an n-gram, and as many more as may be rejected drafts."""
        return len(self.multipliers) - 1 + STATE_DRAFTS

    @property
    def gate_factors(self) -> list[str]:
        return ["gate"] if self.in_gguf else ["q_weight", "k_weight"]

    @property
    def mapped_bytes(self) -> int:
        return sum(map(len, self.buckets)) * self.row_bytes

    def own_heads(self, shard: Shard) -> range:
        """Ranks divide the lookups, and the projection's columns with them."""
        return range(len(self.buckets)) if shard.data_parallel else shard.split(len(self.buckets))

    def fixed_state(self) -> FixedState:
        """The classes of the latest tokens, which every rank keeps."""
        return FixedState("ngram", 1, range(1), 1, self.ring)

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        own = [parameter(name, "gate.weight", self.streams, self.hidden) for name in self.gate_factors]
        if heads := self.own_heads(shard):
            shape = (self.streams + 1) * self.hidden, len(self.buckets) * self.width
            own.append(matrix("wkv", "kv", *shape, columns=rows_of(heads, self.width)))
        yield from under("engram.", own, "engram_")

    def table(self, prefix: str, shard: Shard) -> Iterator[WeightSpec]:
        """Declare the table of the layer with this prefix, and the rows in which this rank's lookups fall."""
        if buckets := [self.buckets[head] for head in self.own_heads(shard)]:
            rows = range(min(each.start for each in buckets), max(each.stop for each in buckets))
            name = f"{prefix}engram.{TABLE}.weight"
            yield WeightSpec(name, GGUF_TABLE, (self.table_rows, self.width), rows, role=Role.MAPPED)
