"""Which part of each weight a rank holds. The loader reads by this table, and the capacity plan adds it up."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from latentserve.workers.models.spec import ModelSpec, Indexing

BLOCK = 16  # Columns are dealt out in blocks, which keeps every shard's rows aligned for vector loads.
# Data-parallel ranks serve large batches, which multiply narrower slices badly. Wider ones give all the same work.
MIN_DATA_PARALLEL_COLUMNS = 512


@dataclass(frozen=True, slots=True)
class Shard:
    """Any of these ranges may be empty, but rank 0 has a head."""

    vocabulary: range
    heads: range
    groups: range  # Of the cache's rows.
    mlp: range
    shared: range
    experts: range
    expert_columns: range

    @classmethod
    def of(cls, model: ModelSpec, rank: int, size: int) -> "Shard":
        block = model.quantisation.block if model.quantisation else BLOCK
        by_columns = model.expert_width >= size * (MIN_DATA_PARALLEL_COLUMNS if model.data_parallel else block)
        heads, groups = split_heads(model, 0, 1) if model.data_parallel else split_heads(model, rank, size)
        return cls(
            vocabulary=split(model.vocabulary, rank, size, BLOCK),
            heads=heads,
            groups=groups if heads else range(0),
            mlp=split(model.mlp_width, rank, size, block),
            shared=split(model.shared_width, rank, size, block),
            experts=range(model.experts) if by_columns else split(model.experts, rank, size),
            expert_columns=split(model.expert_width, rank, size, block) if by_columns else range(model.expert_width),
        )


class Part(NamedTuple):
    """A tensor's shape, and the rows and columns of it that one rank reads. None stands for all."""

    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None

    @property
    def size(self) -> int:
        cuts = zip(self.shape, (self.rows, self.columns), strict=False)
        return math.prod(whole if cut is None else len(cut) for whole, cut in cuts)


def split(count: int, rank: int, size: int, block: int = 1) -> range:
    """A rank's share of `count`, in whole blocks but for the last. Rank 0 also samples, so it gets the least."""
    blocks = -(-count // block)
    return range(min(count, blocks * rank // size * block), min(count, blocks * (rank + 1) // size * block))


def split_heads(model: ModelSpec, rank: int, size: int) -> tuple[range, range]:
    """Whole groups where there are enough of them. Else a group repeats on several ranks, which share its heads."""
    per_group = model.heads // model.groups
    if size <= model.groups:
        groups = split(model.groups, rank, size)
        return rows_of(groups, per_group), groups
    group = next(group for group in range(model.groups) if rank in split(size, group, model.groups))
    ranks = split(size, group, model.groups)
    columns = model.quantisation.block if model.quantisation else 1
    block = columns // math.gcd(columns, model.value)  # The fewest heads whose values fill whole blocks.
    own = split(per_group, rank - ranks.start, min(len(ranks), -(-per_group // block)), block)
    return range(group * per_group + own.start, group * per_group + own.stop), range(group, group + 1)


def rows_of(heads: range, width: int) -> range:
    """The rows of a projection that belong to these heads."""
    return range(heads.start * width, heads.stop * width)


def parts(model: ModelSpec, shard: Shard | None = None) -> dict[str, Part]:
    """Every tensor that a rank reads, under its published name. With no shard, the whole model's."""
    shard = shard or Shard.of(model, 0, 1)
    found = dict(outer_parts(model, shard))
    for layer in model.own_layers:
        found |= {f"model.layers.{layer}.{name}": part for name, part in layer_parts(model, shard, layer)}
    return found


def prediction_parts(model: ModelSpec, shard: Shard | None = None) -> dict[str, Part]:
    """The same for the prediction layer, which follows the last."""
    layer = model.layers
    indexing = model.indexing and replace(model.indexing, layers=(layer,))
    found = dict(layer_parts(replace(model, indexing=indexing), shard or Shard.of(model, 0, 1), layer))
    found["eh_proj.weight"] = Part((model.hidden, 2 * model.hidden))
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        found[f"{norm}.weight"] = Part((model.hidden,))
    return {f"model.layers.{layer}.{name}": part for name, part in found.items()}


def outer_parts(model: ModelSpec, shard: Shard) -> Iterator[tuple[str, Part]]:
    if model.is_last_stage:
        yield "model.norm.weight", Part((model.hidden,))
    if model.is_first_stage or (model.is_last_stage and model.tied):
        yield "model.embed_tokens.weight", vocabulary_part(model, shard)
    if model.is_last_stage and not model.tied:
        yield "lm_head.weight", vocabulary_part(model, shard)


def vocabulary_part(model: ModelSpec, shard: Shard) -> Part:
    return Part((model.vocabulary, model.hidden), shard.vocabulary)


def layer_parts(model: ModelSpec, shard: Shard, layer: int) -> Iterator[tuple[str, Part]]:
    hidden = model.hidden
    yield "input_layernorm.weight", Part((hidden,))
    yield "post_attention_layernorm.weight", Part((hidden,))
    if shard.heads:
        yield from ((f"self_attn.{name}", part) for name, part in attention_parts(model, shard))
    if shard.heads and model.indexing and layer in model.indexing.layers:
        yield from ((f"self_attn.indexer.{name}", part) for name, part in indexer_parts(model, model.indexing))
    blocks = {"mlp": (model.mlp_width, shard.mlp)}
    if model.routing and layer >= model.dense_layers:
        yield "mlp.gate.weight", Part((model.experts, hidden))
        if model.routing.sigmoid:
            yield "mlp.gate.e_score_correction_bias", Part((model.experts,))
        blocks = {f"mlp.experts.{expert}": (model.expert_width, shard.expert_columns) for expert in shard.experts}
        blocks["mlp.shared_experts"] = (model.shared_width, shard.shared)
    for name, (width, columns) in blocks.items():
        if columns:
            yield f"{name}.gate_proj.weight", Part((width, hidden), columns)
            yield f"{name}.up_proj.weight", Part((width, hidden), columns)
            yield f"{name}.down_proj.weight", Part((hidden, width), None, columns)


def attention_parts(model: ModelSpec, shard: Shard) -> Iterator[tuple[str, Part]]:
    hidden = model.hidden
    key = model.nope + model.rope
    up = model.nope + model.value
    yield "o_proj.weight", Part((hidden, model.heads * model.value), None, rows_of(shard.heads, model.value))
    if model.output_bias and shard.heads.start == 0:  # The ranks' results are summed, so one of them adds it.
        yield "o_proj.bias", Part((hidden,))
    if model.grouped:
        for name, count, own in [
            ("q", model.heads, shard.heads),
            ("k", model.groups, shard.groups),
            ("v", model.groups, shard.groups),
        ]:
            yield f"{name}_proj.weight", Part((count * key, hidden), rows_of(own, key))
            if model.attention_bias:
                yield f"{name}_proj.bias", Part((count * key,), rows_of(own, key))
        if model.head_norms:
            yield "q_norm.weight", Part((key,))
            yield "k_norm.weight", Part((key,))
        return
    if model.query_latent:
        yield "q_a_proj.weight", Part((model.query_latent, hidden))
        yield "q_a_layernorm.weight", Part((model.query_latent,))
        if model.attention_bias:
            yield "q_a_proj.bias", Part((model.query_latent,))
    query = Part((model.heads * key, model.query_latent or hidden), rows_of(shard.heads, key))
    yield "q_b_proj.weight" if model.query_latent else "q_proj.weight", query
    yield "kv_a_proj_with_mqa.weight", Part((model.latent + model.rope, hidden))
    if model.attention_bias:
        yield "kv_a_proj_with_mqa.bias", Part((model.latent + model.rope,))
    yield "kv_a_layernorm.weight", Part((model.latent,))
    if model.key_up_transposed:
        yield "k_b_proj.weight", Part((model.heads * model.latent, model.nope), rows_of(shard.heads, model.latent))
        yield "v_b_proj.weight", Part((model.heads * model.value, model.latent), rows_of(shard.heads, model.value))
    else:
        yield "kv_b_proj.weight", Part((model.heads * up, model.latent), rows_of(shard.heads, up))


def indexer_parts(model: ModelSpec, indexing: Indexing) -> Iterator[tuple[str, Part]]:
    """Every rank holds all of it, since ranks that shared its heads would have to add up a score for each key."""
    assert model.query_latent
    yield "wq_b.weight", Part((indexing.heads * indexing.width, model.query_latent))
    yield "wk.weight", Part((indexing.width, model.hidden))
    yield "k_norm.weight", Part((indexing.width,))
    yield "k_norm.bias", Part((indexing.width,))
    yield "weights_proj.weight", Part((indexing.heads, model.hidden))
