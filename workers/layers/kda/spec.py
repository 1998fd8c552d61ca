"""The sizes, weights and state of Kimi Delta Attention."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.workers.kv_cache.spec import STATE_DRAFTS, FixedState, PagedState
from latentserve.workers.layers.rotary import Rotary, unrotated
from latentserve.workers.layers.shard import Shard, rows_of
from latentserve.workers.layers.spec import MixerSpec
from latentserve.workers.layers.weight_spec import BLOCK_INPUT, Role, WeightSpec, matrix, vector

NO_ROTARY = unrotated(0)  # Its table is empty.


@dataclass(frozen=True, kw_only=True)
class KdaSpec(MixerSpec):
    module = "latentserve.workers.layers.kda.module:DeltaAttention"

    rotary: Rotary = NO_ROTARY
    width: int  # Of a head's query, key and value, and of the low-rank projections.
    taps: int  # The length of the convolution.
    epsilon: float
    lower_bound: float | None = None  # If set, the log-decay is a sigmoid scaled to this. Otherwise it is a softplus.
    full_decay: bool = False  # Whether the checkpoint has `f_proj` in place of `f_a_proj` and `f_b_proj`.
    full_gate: bool = False  # Whether it has `g_proj` in place of `g_a_proj` and `g_b_proj`.
    gguf_gate: str = "ssm_g_a"  # The GGUF name of `g_proj` or `g_a_proj`.

    def own_heads(self, shard: Shard) -> range:
        return shard.heads(self.heads, 1, self.width)[0]

    def state(self, shard: Shard) -> list[PagedState]:
        return []

    def fixed_state(self, shard: Shard) -> list[FixedState]:
        """The parts of `kernels.kda.KdaState`."""
        heads = self.own_heads(shard)
        return [
            FixedState("matrix", self.heads, heads, self.width**2),
            FixedState("recent", self.heads, heads, 4 * self.width + 1, rows=self.taps - 1 + STATE_DRAFTS),
            FixedState("folded", self.heads, heads, 1),
        ]

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        if not (heads := self.own_heads(shard)):
            return
        inner, rows = self.heads * self.width, rows_of(heads, self.width)
        for part in "qkv":
            yield matrix(f"{part}_proj", f"attn_{part}", inner, self.hidden, rows=rows, reads=BLOCK_INPUT)
            names = f"{part}_conv1d.weight", f"ssm_conv1d_{part}.weight"
            yield WeightSpec(*names, (inner, self.taps), rows, role=Role.FLOAT32)
        yield from self._gate_weights("f", "ssm_f_a", self.full_decay, rows)
        yield from self._gate_weights("g", self.gguf_gate, self.full_gate, rows)
        yield matrix("b_proj", "ssm_beta", self.heads, self.hidden, rows=heads, role=Role.SENSITIVE, reads=BLOCK_INPUT)
        yield WeightSpec(
            "A_log", "ssm_a", (self.heads,), heads, role=Role.FLOAT32, padded=True, gguf_exponentiated=True
        )
        yield WeightSpec("dt_bias", "ssm_dt.bias", (inner,), rows, role=Role.FLOAT32)
        yield vector("o_norm", "ssm_norm", self.width)
        yield matrix("o_proj", "attn_output", self.hidden, inner, columns=rows)

    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        return (12 * len(self.own_heads(shard)) + 2) * self.width

    def _gate_weights(self, letter: str, gguf: str, is_full: bool, rows: range) -> Iterator[WeightSpec]:
        """Declare the decay's or the output gate's projection, as one matrix or as two of low rank."""
        inner = self.heads * self.width
        if is_full:
            yield matrix(f"{letter}_proj", gguf, inner, self.hidden, rows=rows, reads=BLOCK_INPUT)
            return
        yield matrix(f"{letter}_a_proj", gguf, self.width, self.hidden, role=Role.SENSITIVE, reads=BLOCK_INPUT)
        yield matrix(f"{letter}_b_proj", f"ssm_{letter}_b", inner, self.width, rows=rows, role=Role.SENSITIVE)
