"""The sizes, weights and state of latent attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from latentserve.workers.kv_cache.spec import PagedState
from latentserve.workers.layers.rotary import QueryScaling
from latentserve.workers.layers.shard import Shard, rows_of
from latentserve.workers.layers.spec import MixerSpec
from latentserve.workers.layers.weight_spec import BLOCK_INPUT, Role, WeightSpec, matrix, vector

LATENT_EPSILON = 1e-6  # In most families, the two inner norms do not follow rms_norm_eps.
MIN_EXPANDED_TOKENS = 64  # Expanding costs a few calls per sequence, which a short chunk does not repay.
MAX_EXPANDED_KEYS = 16384  # The most keys expanded at once, which bounds the memory for keys and values.


@dataclass(frozen=True, kw_only=True)
class MlaSpec(MixerSpec):
    module = "latentserve.workers.layers.mla.module:LatentAttention"

    query_latent: int | None
    latent: int
    nope: int  # The part of a key that carries no position.
    rope: int  # The part of a key that all heads share. It may be 0 wide, or have an `unrotated` rotary.
    value: int
    bias: bool = False  # Whether the projections to the two latents, and the output, have biases.
    latent_epsilon: float = LATENT_EPSILON
    output_gates: int = 0  # The sigmoid gates on each head's output: none, one, or `value` of them.
    query_scaling: QueryScaling | None = None
    key_up_transposed: bool = False  # If so, the file has `k_b_proj`, transposed, and `v_b_proj` for `kv_b_proj`.
    owner: int | None = None  # The earlier layer whose rows this one attends to, if it has none of its own.

    @property
    def standalone(self) -> "MlaSpec":
        return replace(self, owner=None)

    @property
    def scale(self) -> float:
        return (self.nope + self.rope) ** -0.5 * self.rotary.softmax_factor

    def own_heads(self, shard: Shard) -> range:
        return shard.heads(self.heads, 1, self.value)[0]

    def state(self, shard: Shard) -> list[PagedState]:
        """A row is [latent | rotary key], and every rank with a head holds all of it."""
        _, held = shard.heads(self.heads, 1, self.value)
        return [PagedState("kv", 1, held, self.latent, self.rope, self.rotary.interleaved, owner=self.owner)]

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        if heads := self.own_heads(shard):
            yield from self._output_weights(heads)
            yield from self._query_weights(heads)
            if self.owner is None:
                yield from self._latent_weights()
            yield from self._transposed_up_weights(heads) if self.key_up_transposed else [self._up_weight(heads)]

    def unused_weights(self) -> Iterator[WeightSpec]:
        if self.key_up_transposed:
            yield self._up_weight(range(self.heads))

    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        heads = len(self.own_heads(shard))
        row = self.latent + self.rope
        projections = 2 * (self.query_latent or 0) + 2 * row * bool(heads)
        gathered = 4 * (self.heads + shard.size) * row if sharded_cache else 0  # Every query comes to every rank.
        return projections + heads * (self.nope + self.value + self.output_gates + 3 * row) + gathered

    def is_cheaper_expanded(self, tokens: int, keys: int, expansion_cost: float) -> bool:
        """Expanding projects every key instead of every query, and in return narrows each pair's dot product."""
        pairs = tokens * (keys - tokens // 2)
        projection = self.latent * (self.nope + self.value)
        saved = pairs * (2 * self.latent - self.nope - self.value)
        return tokens >= MIN_EXPANDED_TOKENS and saved > (keys - tokens) * projection * expansion_cost

    def warm_up_chunks(self, max_tokens: int) -> list[tuple[int, int]]:
        """Cover the most tokens in the absorbed form, the most expanded keys, and keys that are expanded in parts."""
        return [(512, MIN_EXPANDED_TOKENS - 1), (MAX_EXPANDED_KEYS, max_tokens), (2 * MAX_EXPANDED_KEYS, max_tokens)]

    def _output_weights(self, heads: range) -> Iterator[WeightSpec]:
        producer, skipped = ("v_b_proj", 0) if self.key_up_transposed else ("kv_b_proj", self.nope)
        yield matrix(
            "o_proj", "attn_output", self.hidden, self.heads * self.value, columns=rows_of(heads, self.value),
            reads=producer, row_of_column=lambda column: column + (column // self.value + 1) * skipped,
        )  # fmt: skip
        if gates := self.output_gates:
            yield matrix(
                "g_proj", "attn_gate", self.heads * gates, self.hidden, rows=rows_of(heads, gates),
                role=Role.SENSITIVE if gates == 1 else Role.MATRIX, reads=BLOCK_INPUT,
            )  # fmt: skip
        if self.bias and heads.start == 0:  # The ranks' results are summed, so one of them adds it.
            yield vector("o_proj", "attn_output", self.hidden, "bias")

    def _query_weights(self, heads: range) -> Iterator[WeightSpec]:
        outputs = self.heads * (self.nope + self.rope)
        rows = rows_of(heads, self.nope + self.rope)
        if not self.query_latent:
            yield matrix("q_proj", "attn_q", outputs, self.hidden, rows=rows, reads=BLOCK_INPUT)
            return
        yield matrix("q_a_proj", "attn_q_a", self.query_latent, self.hidden, reads=BLOCK_INPUT)
        yield vector("q_a_layernorm", "attn_q_a_norm", self.query_latent)
        if self.bias:
            yield vector("q_a_proj", "attn_q_a", self.query_latent, "bias")
        yield matrix("q_b_proj", "attn_q_b", outputs, self.query_latent, rows=rows, reads="q_a_layernorm")

    def _latent_weights(self) -> Iterator[WeightSpec]:
        row = self.latent + self.rope
        yield matrix("kv_a_proj_with_mqa", "attn_kv_a_mqa", row, self.hidden, role=Role.SENSITIVE, reads=BLOCK_INPUT)
        if self.bias:
            yield vector("kv_a_proj_with_mqa", "attn_kv_a_mqa", row, "bias")
        yield vector("kv_a_layernorm", "attn_kv_a_norm", self.latent)

    def _up_weight(self, heads: range) -> WeightSpec:
        """Declare `kv_b_proj`. Decode needs its key rows transposed, which crosses blocks and so dequantizes them."""
        width = self.nope + self.value
        return matrix(
            "kv_b_proj", "attn_kv_b", self.heads * width, self.latent, rows=rows_of(heads, width),
            role=Role.SENSITIVE, reads="kv_a_layernorm", copied=self.nope / width, decode_reads_copy=True,
        )  # fmt: skip

    def _transposed_up_weights(self, heads: range) -> list[WeightSpec]:
        """Declare `k_b_proj` and `v_b_proj`. With these, it is prefill that needs a dequantized transpose."""
        keys = matrix("k_b_proj", "attn_k_b", self.heads * self.latent, self.nope, role=Role.SENSITIVE, copied=1.0)
        values = matrix("v_b_proj", "attn_v_b", self.heads * self.value, self.latent, role=Role.SENSITIVE)
        return [keys._replace(rows=rows_of(heads, self.latent)), values._replace(rows=rows_of(heads, self.value))]
