"""The sizes, weights and state of grouped-query attention."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.workers.kv_cache.spec import PagedState
from latentserve.workers.layers.shard import Shard, rows_of
from latentserve.workers.layers.spec import MixerSpec
from latentserve.workers.layers.weight_spec import BLOCK_INPUT, Role, WeightSpec, matrix, vector
from latentserve.workers.protocol.features import GROUPED_QUERY


@dataclass(frozen=True, kw_only=True)
class GqaSpec(MixerSpec):
    module = "latentserve.workers.layers.gqa.module:GroupedAttention"
    features = frozenset([GROUPED_QUERY])

    groups: int  # The count of key-value heads.
    width: int  # The width of a head.
    window: int | None = None
    bias: bool = False  # Whether queries, keys and values have biases.
    output_bias: bool = False
    head_norm_epsilon: float | None = None  # Set if each query and key is normed.

    def own_heads(self, shard: Shard) -> range:
        return shard.heads(self.heads, self.groups, self.width)[0]

    def state(self, shard: Shard) -> list[PagedState]:
        """A row is [value | key] for each group."""
        _, held = shard.heads(self.heads, self.groups, self.width)
        width = self.width
        return [PagedState("kv", self.groups, held, width, width, self.rotary.interleaved, self.window, parts=2)]

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        heads, groups = shard.heads(self.heads, self.groups, self.width)
        if not heads:
            return
        width = self.width
        group_columns = self.heads // self.groups * width
        yield matrix(
            "o_proj", "attn_output", self.hidden, self.heads * width, columns=rows_of(heads, width),
            reads="v_proj", row_of_column=lambda column: column // group_columns * width + column % width,
        )  # fmt: skip
        if self.output_bias and heads.start == 0:  # The ranks' results are summed, so one of them adds it.
            yield vector("o_proj", "attn_output", self.hidden, "bias")
        for name, count, own in [("q", self.heads, heads), ("k", self.groups, groups), ("v", self.groups, groups)]:
            module = f"{name}_proj", f"attn_{name}", count * width
            role = Role.SENSITIVE if name == "v" else Role.MATRIX
            yield matrix(*module, self.hidden, rows=rows_of(own, width), role=role, reads=BLOCK_INPUT)
            if self.bias:
                yield vector(*module, "bias", rows_of(own, width))
        if self.head_norm_epsilon is not None:
            yield from (vector(f"{name}_norm", f"attn_{name}_norm", width) for name in "qk")

    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        heads, groups = shard.heads(self.heads, self.groups, self.width)
        return (4 * len(groups) + 7 * len(heads)) * self.width
