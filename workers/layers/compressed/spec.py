"""The sizes, weights and state of attention to a window and to compressed rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from latentserve.kernels.types import HELD_ROWS
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.kv_cache.spec import STATE_DRAFTS, FixedState, PagedState
from latentserve.workers.layers.pooled.spec import ring_rows
from latentserve.workers.layers.shard import Shard, rows_of
from latentserve.workers.layers.spec import MixerSpec
from latentserve.workers.layers.weight_spec import BLOCK_INPUT, Role, WeightSpec, matrix, parameter, under, vector
from latentserve.workers.protocol.features import COMPRESSED


@dataclass(frozen=True, kw_only=True)
class WindowSpec(MixerSpec):
    """All heads read the same rows, each of which is both a key and a value. A row ends with its rotary part."""

    module = "latentserve.workers.layers.compressed.module:WindowAttention"
    features = frozenset([COMPRESSED])

    query_latent: int
    width: int  # Of a row, and of a head's query.
    window: int
    output_groups: int  # Each group of heads is projected to a latent of its own.
    output_latent: int
    epsilon: float
    normed_heads: bool = True  # Whether each head's query is normed, without a weight.

    @property
    def ring(self) -> int:
        """A sequence keeps all but the last row of a window, and as many more as may be rejected drafts."""
        return self.window - 1 + STATE_DRAFTS

    def own_heads(self, shard: Shard) -> range:
        return shard.heads(self.heads, self.output_groups, self.width)[0]

    def own_groups(self, shard: Shard) -> range:
        return shard.heads(self.heads, self.output_groups, self.width)[1]

    def held(self, shard: Shard) -> range:
        """Every rank with a head holds all of each row."""
        return range(1 if self.own_heads(shard) else 0)

    def state(self, shard: Shard) -> list[PagedState]:
        return []

    def fixed_state(self, shard: Shard) -> list[FixedState]:
        return [FixedState("window", 1, self.held(shard), self.width, self.ring, float32=False)]

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        heads = self.own_heads(shard)
        if not heads:
            return
        yield matrix("wq_a", "attn_q_a", self.query_latent, self.hidden, reads=BLOCK_INPUT)
        yield vector("q_norm", "attn_q_a_norm", self.query_latent)
        rows = rows_of(heads, self.width)
        yield matrix("wq_b", "attn_q_b", self.heads * self.width, self.query_latent, rows=rows, reads="q_norm")
        yield matrix("wkv", "attn_kv", self.width, self.hidden, role=Role.SENSITIVE, reads=BLOCK_INPUT)
        yield vector("kv_norm", "attn_kv_a_norm", self.width)
        yield parameter("attn_sink", "attn_sinks.weight", self.heads, rows=heads)
        yield from self._output_weights(heads, self.own_groups(shard))

    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        heads = len(self.own_heads(shard))
        shared = 2 * self.query_latent + (self.window + 3) * self.width + 4 * self.window
        return bool(heads) * shared + 3 * heads * self.width + len(self.own_groups(shard)) * self.output_latent

    def _output_weights(self, heads: range, groups: range) -> Iterator[WeightSpec]:
        """Both projections are linear, so ranks that split a group's heads each project their own part of it."""
        per_group = self.heads // self.output_groups
        first = heads.start % per_group
        columns = rows_of(range(first, first + len(heads) // len(groups)), self.width)
        latent, own = self.output_groups * self.output_latent, rows_of(groups, self.output_latent)
        yield matrix("wo_a", "attn_output_a", latent, per_group * self.width, rows=own, columns=columns)
        yield matrix("wo_b", "attn_output_b", self.hidden, latent, columns=own)


@dataclass(frozen=True, kw_only=True)
class DraftBlockSpec(WindowSpec):
    """DSpark's attention, whose window is filled from the served model's hidden states."""

    module = "latentserve.workers.layers.compressed.draft_block:DraftBlockAttention"

    block: int  # The tokens of a sequence in one pass.

    @property
    def ring(self) -> int:
        """A block sees a whole window besides itself."""
        return self.window + STATE_DRAFTS

    def fixed_state(self, shard: Shard) -> list[FixedState]:
        return [FixedState("window", 1, self.held(shard), self.width, self.ring)]

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        """The window's rows do not pass through the norm before the block, so quantization must not rescale it."""
        return (each._replace(reads=None) if each.reads == BLOCK_INPUT else each for each in super().weights(shard))


@dataclass(frozen=True, slots=True)
class IndexerSpec:
    heads: int
    width: int  # Of a key, which ends with a rotary part as wide as attention's.
    top_k: int  # The compressed rows that a token attends to.


@dataclass(frozen=True, kw_only=True)
class CompressedSpec(WindowSpec):
    """A token also attends to a row for each finished pool of `ratio` tokens, or to those that an indexer chooses."""

    module = "latentserve.workers.layers.compressed.module:CompressedAttention"

    ratio: int
    overlaps: bool = False  # Whether a row pools the previous pool's tokens too.
    indexer: IndexerSpec | None = None
    turn: int = field(default=0, compare=False)  # See `in_turns`.

    def __post_init__(self) -> None:
        if self.ratio < 1 or (PAGE_SIZE % self.ratio and (self.ratio % PAGE_SIZE or self.indexer)):
            rule = f"divide {PAGE_SIZE}" + ("" if self.indexer else ", or be a multiple of it")
            raise ValueError(f"a compression ratio of {self.ratio} is not supported; it must {rule}.")

    @property
    def turns(self) -> int:
        """The pages that a pool spans."""
        return max(1, self.ratio // PAGE_SIZE)

    @property
    def series(self) -> int:
        """The pools that each token goes into."""
        return 2 if self.overlaps else 1

    @property
    def pooled_width(self) -> int:
        """A row and its index key are pooled side by side."""
        return self.width + (self.indexer.width if self.indexer else 0)

    @property
    def pool_ring(self) -> int:
        return ring_rows(self.series * self.ratio)

    def state(self, shard: Shard) -> list[PagedState]:
        per_row = min(self.ratio, PAGE_SIZE)
        rows = PagedState("kv", 1, self.held(shard), self.width, 0, True, tokens_per_row=per_row, turns=self.turns)
        return [rows, replace(rows, name="index", latent=self.indexer.width)] if self.indexer else [rows]

    def fixed_state(self, shard: Shard) -> list[FixedState]:
        held = self.held(shard)
        unpooled = FixedState("unpooled", 1, held, 2 * self.pooled_width, self.series * self.pool_ring)
        latest = [FixedState("held", 1, held, self.width, HELD_ROWS, float32=False)] if self.turns > 1 else []
        return [*super().fixed_state(shard), unpooled, *latest]

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        yield from super().weights(shard)
        if not self.own_heads(shard):
            return
        yield from under("compressor.", self._compressor_weights(self.width), "attn_compressor_")
        if self.indexer:
            yield from under("indexer.compressor.", self._compressor_weights(self.indexer.width), "indexer_compressor_")
            yield from self.scoring_weights(self.indexer)

    def scoring_weights(self, indexer: IndexerSpec) -> Iterator[WeightSpec]:
        """Every rank holds the whole indexer. Ranks that split its heads would have to all-reduce a score per key."""
        queries = indexer.heads * indexer.width, self.query_latent
        yield matrix("indexer.wq_b", "indexer.attn_q_b", *queries, role=Role.SENSITIVE, reads="q_norm")
        heads = indexer.heads, self.hidden
        yield matrix("indexer.weights_proj", "indexer.proj", *heads, role=Role.UNQUANTIZED, reads=BLOCK_INPUT)

    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        scoring = (self.indexer.width + 1) * self.indexer.heads + 4 * self.indexer.top_k if self.indexer else 0
        return super().activations(shard, sharded_cache) + (4 * self.series + 1) * self.pooled_width + scoring

    def warm_up_chunks(self, max_tokens: int) -> list[tuple[int, int]]:
        return [(self.ratio * (self.indexer.top_k if self.indexer else 2), max_tokens)]

    def _compressor_weights(self, width: int) -> Iterator[WeightSpec]:
        outputs = self.series * width
        yield matrix("wkv", "kv", outputs, self.hidden, role=Role.SENSITIVE, reads=BLOCK_INPUT)
        yield matrix("wgate", "gate", outputs, self.hidden, role=Role.SENSITIVE, reads=BLOCK_INPUT)
        yield parameter("ape", "ape.weight", self.ratio, outputs)  # The gates' bias for each place in a pool.
        yield vector("norm", "norm", width)


def in_turns(mixers: Iterable[WindowSpec]) -> list[WindowSpec]:
    """Number the layers whose pools span several pages, so that any run of `turns` of them can share a buffer."""
    number = count()
    return [
        replace(each, turn=next(number) % each.turns) if isinstance(each, CompressedSpec) and each.turns > 1 else each
        for each in mixers
    ]
