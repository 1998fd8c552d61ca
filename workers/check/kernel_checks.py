"""Each kernel against the float32 reference, on any backend and device. The tests and `check` share these."""

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVarTuple, cast
from unittest import mock

import torch

from latentserve.kernels.cache_rows import from_stored, to_stored
from latentserve.kernels.fast_paths import relative_error
from latentserve.kernels.formats import FP8, WeightFormat
from latentserve.kernels.hyper import HyperConnection
from latentserve.kernels.kda import KdaInputs, KdaShape, KdaState, KdaWeights
from latentserve.kernels.pools import Pools
from latentserve.kernels.prefill import merge
from latentserve.kernels.quantized import Quantized
from latentserve.kernels.reference import Kernels
from latentserve.kernels.sparse import SparseAttention
from latentserve.kernels.tokens import Tokens
from latentserve.kernels.types import (
    NO_SLOT,
    Activation,
    AttentionShape,
    Capacity,
    Factors,
    Gating,
    IndexShape,
    Matrices,
    PageTable,
    PrefillShape,
    Routing,
    Scoring,
)
from latentserve.workers.check.random_weights import fp8_blocks, random_quantized

Counts = Sequence[tuple[int, int]]  # For each sequence, its queries and its keys.
Tensors = TypeVarTuple("Tensors")
REFERENCE = Kernels(torch.device("cpu"), torch.float32)
# By the activations' type: a few quantizations of values near 1.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ODD_SHAPE = AttentionShape(5, 44, 10, 16, 0.2)
ODD_PREFILL = PrefillShape(3, 24, 14, 0.2)
BATCHES = [[(1, 700)], [(1, 1), (40, 40), (3, 100), (1, 0), (70, 333)]]


def values(kernels: Kernels, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The same random values, for the backend and for the reference."""
    own = torch.randn(shape).to(kernels.device, kernels.activations)
    return own, own.to("cpu", torch.float32, copy=True)


def rounded_values(kernels: Kernels, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Values that lose nothing when an FP8 matmul rounds them to the backend's dtype."""
    own = torch.randn(shape).to(kernels.dtype)
    return own.to(kernels.device, kernels.activations), own.to(torch.float32, copy=True)


def weights(kernels: Kernels, *shape: *tuple[int, int, int]) -> tuple[Matrices, Matrices]:
    stack = (torch.randn(shape) * shape[-1] ** -0.5).to(kernels.dtype)
    return kernels.pack(stack, *shape), REFERENCE.pack(stack, *shape)


def fp8_weights(kernels: Kernels, *shape: *tuple[int, int, int]) -> tuple[Matrices, Matrices]:
    """The reference gets the dequantized ones. Some values are subnormal."""
    rows, meant = fp8_and_meant(*shape)
    return kernels.pack(rows, *shape, FP8), REFERENCE.pack(meant, *shape)


def fp8_rows(*shape: int) -> list[Quantized]:
    return fp8_and_meant(*shape)[0]


def fp8_and_meant(*shape: int) -> tuple[list[Quantized], list[torch.Tensor]]:
    rows, meant = [], []
    for matrix in torch.randn(shape) * shape[-1] ** -0.5 * torch.rand(shape) ** 6 * 3:
        stored, wide = fp8_blocks(matrix)
        values, scales = stored["weight"], stored["weight_scale_inv"]
        rows.append(Quantized(FP8, values.view(torch.uint8), scales.repeat_interleave(128, 0)[: len(values)]))
        meant.append(wide)
    return rows, meant


def quantized_weights(
    kernels: Kernels, format: WeightFormat, count: int, outputs: int, inputs: int
) -> tuple[Matrices, Matrices]:
    """The reference gets the values that they stand for."""
    stack = [near_one(random_quantized(format, outputs, inputs)) for _ in range(count)]
    wide = [matrix.dequantize() for matrix in stack]
    return kernels.pack(stack, count, outputs, inputs, format), REFERENCE.pack(wide, count, outputs, inputs)


def near_one(matrix: Quantized) -> Quantized:
    """Rows of length 1 on average, like `weights`: the tolerances are for that, and SwiGLU blocks cube any excess."""
    length = matrix.dequantize().square().sum(1).mean().sqrt().item()
    offsets = None if matrix.offsets is None else matrix.offsets / length
    return replace(matrix, scales=matrix.scales / length, offsets=offsets)


def on(kernels: Kernels, *tensors: *Tensors) -> tuple[*Tensors]:
    moved = tuple(cast(torch.Tensor, tensor).to(kernels.device) for tensor in tensors)
    return cast(tuple[*Tensors], moved)


def close(kernels: Kernels, found: torch.Tensor, expected: torch.Tensor, rounded: bool = False) -> None:
    """`rounded` is for two FP8 matmuls in a row, between which a CPU too may round to its dtype."""
    tolerance = TOLERANCES[kernels.dtype if rounded else kernels.activations]
    torch.testing.assert_close(found.cpu().float(), expected, atol=tolerance, rtol=tolerance / 2)


def close_by_rows(kernels: Kernels, found: torch.Tensor, expected: torch.Tensor) -> None:
    """For gated blocks, whose rows differ fiftyfold in size. Rounding errors grow and shrink with their row."""
    assert (error := relative_error(found.cpu(), expected)) < TOLERANCES[kernels.activations], error
    size = expected.square().mean(1, keepdim=True).sqrt().clamp(min=1)
    close(kernels, found.cpu() / size, expected / size)


def page_table(counts: Counts) -> PageTable:
    queries, lengths = zip(*counts, strict=True)
    used = [math.ceil(length / 16) for length in lengths]
    parts = [0, *queries], lengths, [0, *used], random.Random(0).sample(range(sum(used) + 3), sum(used))
    starts, keys, page_starts, pages = (torch.tensor(part, dtype=torch.int32) for part in parts)
    return PageTable(starts.cumsum(0).int(), keys, page_starts.cumsum(0).int(), pages, torch.arange(len(counts)).int())


def linear_layers(kernels: Kernels) -> None:
    for tokens in (1, 2, 7, 13, 130):
        for outputs, inputs in [(1, 1), (37, 51), (300, 1100)]:
            (x, same), (own, plain) = values(kernels, tokens, inputs + 3), weights(kernels, 1, outputs, inputs)
            close(kernels, kernels.linear(x[:, 3:], own), REFERENCE.linear(same[:, 3:], plain))
        (x, same), (own, plain) = values(kernels, tokens, 5, 40), weights(kernels, 5, 21, 33)
        close(kernels, kernels.head_linear(x[..., :33], own), REFERENCE.head_linear(same[..., :33], plain))


def gated_blocks(kernels: Kernels) -> None:
    parts = values(kernels, 3, 50), weights(kernels, 1, 2 * 1100, 50), weights(kernels, 1, 50, 1100)
    own, plain = zip(*parts, strict=True)
    close(kernels, kernels.mlp(own[0], kernels.arrange_gated(own[1]), own[2]), REFERENCE.mlp(*plain))


def activations(kernels: Kernels) -> None:
    """Against the publishers' formulas, from values too small to meet a limit to values that overflow a naive exp."""
    formulas = {
        Gating.CLAMPED_INPUTS: lambda gate, up: torch.nn.functional.silu(gate.clamp(max=0.75)) * up.clamp(-1.5, 1.5),
        Gating.CLAMPED_SILU: lambda gate, up: torch.nn.functional.silu(gate).clamp(max=0.75) * up.clamp(-1.5, 1.5),
        Gating.SITU: lambda gate, up: 0.75 * (gate / 0.75).tanh() * gate.sigmoid() * 1.5 * (up / 1.5).tanh(),
    }
    sizes = 2.0 ** torch.tensor([-10, -3, 0, 1, 8])[:, None]
    x = rounded_values(kernels, 5, 2 * 37)[1] * sizes
    own, picks, shares = x.to(kernels.activations), torch.zeros(5, 1, dtype=torch.int32), torch.ones(5, 1)
    for gating, formula in formulas.items():
        gate_up = replace(kernels.pack([torch.eye(74)], 1, 74, 74), activation=Activation(gating, 0.75, 1.5))
        matrices = kernels.arrange_gated(gate_up), kernels.pack([torch.eye(74, 37)], 1, 74, 37)
        expected = formula(x[:, 0::2], x[:, 1::2])
        scale = sizes.clamp(max=1) ** 2 if kernels.dtype == torch.float32 else 1  # Small results are precise too.
        close(kernels, kernels.mlp(*on(kernels, own), *matrices)[:, :37].cpu() / scale, expected / scale, True)
        close(kernels, kernels.moe(*on(kernels, own, picks, shares), *matrices)[:, :37], expected, True)


def routing(kernels: Kernels) -> None:
    kinds = [Routing(3, 1, 1, 1, Scoring.SOFTMAX, False, 1.0), Routing(3, 4, 2, 1, Scoring.SOFTMAX, False, 16.0)]
    kinds += [Routing(5, 3, 2, 2, Scoring.SIGMOID, True, 2.5), Routing(2, 1, 1, 2, Scoring.SIGMOID, False, 1.0)]
    kinds += [Routing(5, 3, 2, 2, Scoring.SIGMOID, True, 2.5, shared=kernels.joins_shared_expert)]
    roots = Routing(6, 1, 1, 1, Scoring.SQRT_SOFTPLUS, True, 1.5)
    table = torch.randint(24, (9, 6), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    for kind, given in [*((kind, []) for kind in [*kinds, roots]), (roots, [table])]:
        (x, same), gate = values(kernels, 9, 40), torch.randn(24, 40) / (1 if kind is roots else 6)
        bias = (torch.randn(24) - 2) * (kind.scoring != Scoring.SOFTMAX)
        if kind.groups > 1:  # As most checkpoints have it.
            gate = gate.to(kernels.dtype).float()
        found = kernels.route(x, kernels.pack_gate(*on(kernels, gate)), *on(kernels, bias), kind, *on(kernels, *given))
        expected = REFERENCE.route(same, gate, bias, kind, *given)
        spread = [
            torch.zeros(9, 25).scatter_add(1, picks.cpu().long(), shares.cpu()) for picks, shares in (found, expected)
        ]
        torch.testing.assert_close(*spread)


def experts(kernels: Kernels, weights: Callable[..., tuple[Matrices, Matrices]] = weights) -> None:
    """Some picks are other ranks' experts, which add nothing."""
    gate_up, down = weights(kernels, 6, 2 * 77, 150), weights(kernels, 6, 150, 77)
    gate_up = kernels.arrange_gated(gate_up[0]), gate_up[1]
    for tokens in (1, 9, 370):
        (x, same), shares = values(kernels, tokens, 150), torch.rand(tokens, 3)
        picks = torch.rand(tokens, 10).topk(3).indices.int() - 2
        found = kernels.moe(x, *on(kernels, picks, shares), gate_up[0], down[0])
        close(kernels, found, REFERENCE.moe(same, picks, shares, gate_up[1], down[1]), rounded=weights is fp8_weights)


def unsorted_experts(kernels: Kernels) -> None:
    """No more picks than experts, as at decode. One expert has more than a tile, and a token may pick it twice."""
    gate_up, down = weights(kernels, 40, 2 * 16, 600), weights(kernels, 40, 600, 16)
    gate_up = kernels.arrange_gated(gate_up[0]), gate_up[1]
    crowded = torch.tensor([[7, 39], [-1, 39], [39, 39], [40, 7], [39, 39]] * 3)
    for picks in (torch.tensor([[3, 39]]), crowded):
        (x, same), shares = values(kernels, len(picks), 600), torch.rand(picks.shape)
        found = kernels.moe(x, *on(kernels, picks.int(), shares), gate_up[0], down[0])
        close(kernels, found, REFERENCE.moe(same, picks, shares, gate_up[1], down[1]))


def experts_in_parts(kernels: Kernels) -> None:
    """The parts between which adapters are applied give what the whole does."""
    gate_up, down = weights(kernels, 6, 2 * 77, 150), weights(kernels, 6, 150, 77)
    arranged = kernels.arrange_gated(gate_up[0])
    for tokens in (1, 9):
        (x, same), shares = values(kernels, tokens, 150), torch.rand(tokens, 3)
        picks = torch.rand(tokens, 10).topk(3).indices.int() - 2
        own_picks, own_shares = on(kernels, picks, shares)
        both = kernels.expert_linear(x[:, None], own_picks, arranged).flatten(0, 1)
        hidden = kernels.activate(both, arranged.activation).unflatten(0, picks.shape)
        found = kernels.mix_experts(kernels.expert_linear(hidden, own_picks, down[0]), own_picks, own_shares, 6)
        close(kernels, found, REFERENCE.moe(same, picks, shares, gate_up[1], down[1]))


def low_rank_updates(kernels: Kernels) -> None:
    """Slots of several ranks, by head with a shared factor, and by expert. Rows past a slot's rank are not numbers."""
    ranks, slots = torch.tensor([20, 0, 4], dtype=torch.int32), torch.tensor([2, 0, 0, NO_SLOT, 1, 2] * 3).int()
    for picks in (None, torch.randint(-1, 4, (18, 2), dtype=torch.int32)):
        a, b = torch.randn(3, 1 if picks is None else 3, 24, 300) / 17, torch.randn(3, 3, 24, 270) / 5
        is_unused = torch.arange(24)[:, None] >= ranks.view(3, 1, 1, 1)
        a, b = (each.to(kernels.dtype).masked_fill(is_unused, math.nan) for each in (a, b))
        (x, same), (y, expected) = values(kernels, 18, 2, 303), values(kernels, 18, 2, 275)
        own = Factors(on(kernels, a)[0].expand(-1, 3, -1, -1), *on(kernels, b, ranks))
        plain = Factors(a.float().expand(-1, 3, -1, -1), b.float(), ranks)
        kernels.add_low_rank(y[..., 5:], x[..., 3:], own, *on(kernels, slots, *([] if picks is None else [picks])))
        REFERENCE.add_low_rank(expected[..., 5:], same[..., 3:], plain, slots, picks)
        close(kernels, y, expected)


def fp8_layers_and_experts(kernels: Kernels) -> None:
    for tokens, outputs, inputs in [(1, 37, 51), (7, 300, 384), (130, 130, 1101)]:
        (x, same), (own, plain) = rounded_values(kernels, tokens, inputs), fp8_weights(kernels, 1, outputs, inputs)
        close(kernels, kernels.linear(x, own), REFERENCE.linear(same, plain))
    heads_of_views(kernels, *fp8_weights(kernels, 3, 21, 150))
    experts(kernels, fp8_weights)


def heads_of_views(kernels: Kernels, own: Matrices, plain: Matrices) -> None:
    """A few tokens cut from wider rows, and many that every head shares."""
    heads, inputs = own.count, own.inputs
    x, same = rounded_values(kernels, 2, heads, inputs + 7)
    close(kernels, kernels.head_linear(x[..., 7:], own), REFERENCE.head_linear(same[..., 7:], plain))
    x, same = (part.expand(-1, heads, -1) for part in rounded_values(kernels, 19, 1, inputs))
    close(kernels, kernels.head_linear(x, own), REFERENCE.head_linear(same, plain))


def quantized_layers(kernels: Kernels, format: WeightFormat) -> None:
    """The first ends inside a chunk, and is long enough for a GPU's programs to share its inputs."""
    for tokens, outputs, inputs in [(3, 70, 531), (66, 16, 64)]:
        (x, same), (own, plain) = (
            values(kernels, tokens, inputs),
            quantized_weights(kernels, format, 1, outputs, inputs),
        )
        close(kernels, kernels.linear(x, own), REFERENCE.linear(same, plain))


def quantized_heads(kernels: Kernels, format: WeightFormat) -> None:
    heads_of_views(kernels, *quantized_weights(kernels, format, 2, 21, 45))


def quantized_gated_blocks(kernels: Kernels, format: WeightFormat) -> None:
    gate_up, down = quantized_weights(kernels, format, 1, 2 * 30, 50), quantized_weights(kernels, format, 1, 50, 30)
    own, plain = zip(values(kernels, 3, 50), gate_up, down, strict=True)
    close_by_rows(kernels, kernels.mlp(*own), REFERENCE.mlp(*plain))


def quantized_experts(kernels: Kernels, format: WeightFormat) -> None:
    """Some picks are other ranks' experts."""
    gate_up, down = quantized_weights(kernels, format, 2, 2 * 23, 64), quantized_weights(kernels, format, 2, 64, 23)
    for tokens in (2, 9):
        (x, same), shares = values(kernels, tokens, 64), torch.rand(tokens, 4)
        picks = torch.rand(tokens, 4).argsort().int() - 1
        found = kernels.moe(x, *on(kernels, picks, shares), gate_up[0], down[0])
        close_by_rows(kernels, found, REFERENCE.moe(same, picks, shares, gate_up[1], down[1]))


def quantized_lookups(kernels: Kernels, format: WeightFormat) -> None:
    """A row outside the table is another rank's."""
    own, plain = quantized_weights(kernels, format, 1, 37, 300)
    found = kernels.lookup(*on(kernels, torch.tensor([36, 0, 5, 5, -1, 37])), own)
    close(kernels, found[:4], plain.data[0, [36, 0, 5, 5]])
    assert not found[4:].any()


def norms(kernels: Kernels) -> None:
    (x, same), (add, same_add), weight = values(kernels, 3, 90), values(kernels, 3, 83), torch.randn(83)
    close(kernels, kernels.norm(x[:, 7:], *on(kernels, weight), 1e-6), REFERENCE.norm(same[:, 7:], weight, 1e-6))
    found = kernels.norm(x[:, 7:], *on(kernels, weight), 1e-6, add)
    close(kernels, found, REFERENCE.norm(same[:, 7:], weight, 1e-6, same_add))
    close(kernels, x, same)


def attention_over_depth(kernels: Kernels) -> None:
    for count, adds in [(1, False), (2, True), (5, True)]:
        (sums, same), (query, weight) = values(kernels, 3, 6, 83), torch.randn(2, 83)
        add, same_add = values(kernels, 3, 83) if adds else (None, None)
        found = kernels.attend_over_depth(sums[:, :count], *on(kernels, query / 9, weight), 0.1, add)
        close(kernels, found, REFERENCE.attend_over_depth(same[:, :count], query / 9, weight, 0.1, same_add))
        close(kernels, sums, same)


def stored(kernels: Kernels, rows: torch.Tensor, shape: AttentionShape | IndexShape, fp8: bool) -> torch.Tensor:
    return to_stored(rows, shape.latent, shape.rope, torch.uint8 if fp8 else kernels.dtype)


def paged_attention(kernels: Kernels, shape: AttentionShape = ODD_SHAPE, batches: Sequence[Counts] = BATCHES) -> None:
    for counts, causal in ((counts, causal) for counts in batches for causal in (True, False)):
        if causal and shape != ODD_SHAPE:
            counts = [(queries, max(queries, keys)) for queries, keys in counts]  # As in any real causal step.
        table, latent = page_table(counts), shape.latent * shape.latent_in_key
        queries = values(kernels, int(table.query_starts[-1]), shape.heads, latent + shape.rope)
        cache, results = stored(kernels, torch.randn(len(table.pages) + 3, 16, shape.width), shape, shape.fp8), []
        for backend, query in zip((kernels, REFERENCE), queries, strict=True):
            attention = backend.attention(shape)
            attention.plan(table, causal)
            results.append(attention.run(query[..., :latent], query[..., latent:], *on(backend, cache)))
        for found, expected in zip(*results, strict=True):
            close(kernels, found, expected)


def prefill_attention(
    kernels: Kernels,
    shape: PrefillShape = ODD_PREFILL,
    queries: Sequence[int] = (3, 70),
    keys: Sequence[int] = (3, 150),
    shared: int = 8,
) -> None:
    """Against plain softmax; and the last sequence again, as two runs of keys whose results are merged."""
    sizes = [(sum(queries), shape.key), (sum(keys), shape.key), (sum(keys), shape.value)]
    own, same = zip(*(values(kernels, rows, shape.heads, width) for rows, width in sizes), strict=True)
    expected = []
    for query, key, value in zip(same[0].split(queries), same[1].split(keys), same[2].split(keys), strict=True):
        unseen = torch.ones(len(query), len(key), dtype=torch.bool).triu(len(key) - len(query) + 1)
        scores = (torch.einsum("qhw,khw->hqk", query, key) * shape.scale).masked_fill(unseen, -math.inf)
        expected.append(torch.einsum("hqk,khw->qhw", scores.softmax(-1), value))

    def attend(queries: Sequence[int], keys: Sequence[int], causal: bool, with_lse: bool, *qkv: torch.Tensor) -> Any:
        query, key, value = qkv
        attention = kernels.prefill_attention(shape)
        attention.plan(list(queries), list(keys), causal, with_lse)
        return attention.run(query, key[..., : shape.key - shared], key[..., shape.key - shared :], value)

    close(kernels, attend(queries, keys, True, False, *own)[0], torch.cat(expected))
    query, key, value = own[0][-queries[-1] :], own[1][-keys[-1] :], own[2][-keys[-1] :]
    cut = (len(key) - len(query)) // 2
    latest = attend([len(query)], [len(key) - cut], True, True, query, key[cut:], value[cut:])
    earlier = attend([len(query)], [cut], False, True, query, key[:cut], value[:cut])
    close(kernels, merge(latest, earlier)[0], expected[-1])


def grouped_attention_in_a_window(kernels: Kernels) -> None:
    paged_attention(kernels, AttentionShape(6, 20, 20, 16, 0.2, 3, False, 57), [[(1, 300)], [(1, 1), (70, 133)]])


def attention_with_no_rotary_part(kernels: Kernels) -> None:
    """Rows are stored and then attended to, in floats and in FP8; and the expanded form has no shared key."""
    for fp8 in (False, True):
        shape = AttentionShape(5, 44, 0, 16, 0.2, fp8=fp8)
        (rows, same), (query, _) = rounded_values(kernels, 3, 44), values(kernels, 3, 5, 24)
        cache = stored(kernels, torch.zeros(1, 16, 44), shape, fp8).to(kernels.device)
        places = on(kernels, torch.zeros(3, 0, 2), torch.arange(3, dtype=torch.int32))
        kernels.rotate_and_store(query[..., 24:], rows, None, 0.0, *places, cache)
        pair = cache[0, :3].cpu(), stored(kernels, same, shape, fp8)
        assert torch.equal(*(from_stored(each, 44, 0, torch.float32) for each in pair))
        paged_attention(kernels, shape, [[(1, 150)], [(1, 1), (20, 50)]])
    prefill_attention(kernels, queries=(3, 20), keys=(3, 50), shared=0)


def attention_to_an_fp8_cache(kernels: Kernels) -> None:
    batches = [[(1, 150)], [(1, 1), (20, 50)]]
    paged_attention(kernels, replace(ODD_SHAPE, fp8=True), batches)
    paged_attention(kernels, AttentionShape(4, 32, 32, 16, 0.2, 2, False, fp8=True), batches)


def sparse_attention(
    kernels: Kernels,
    shape: AttentionShape = ODD_SHAPE,
    chosen: int = 37,
    counts: Counts = ((1, 2500), (1, 37), (5, 40), (2, 9)),
    pool: int = 1,
) -> None:
    """The indexer's numbers are small integers. So its scores are exact in any dtype, and many of them tie."""
    table, index = page_table(counts), IndexShape(35, 12, shape.rope, 16 // pool, chosen, rounded=pool > 1)
    tokens, pages = int(table.query_starts[-1]), len(table.pages) + 3
    asked = torch.randint(-1, 2, (tokens, index.heads, index.latent + index.rope))
    head_weights = torch.randint(-2, 3, (tokens, index.heads + 1))
    head_weights[-3] = 0
    keys = torch.randint(-1, 2, (pages, index.page_size, index.latent + index.rope))
    queries = values(kernels, tokens, shape.heads, shape.latent + shape.rope)
    cache = stored(kernels, torch.randn(pages, 16, shape.width), shape, shape.fp8)
    choices, blocks, results = [], [], []
    for backend, query in zip((kernels, REFERENCE), queries, strict=True):
        attention = SparseAttention(backend, shape, index, None)
        attention.plan(table, causal=True)
        own_asked, own_weights = (part.to(backend.device, backend.activations) for part in (asked, head_weights))
        inputs = own_asked, own_weights[:, 1:], *on(backend, stored(kernels, keys, index, shape.fp8))
        choices.append(backend.choose_rows(*inputs, attention.candidates, index).tolist())
        blocks.append(backend.choose_rows(*inputs, attention.candidates, replace(index, chosen=9, block=4)).tolist())
        attention.choose(*inputs)
        latent, rope = query.tensor_split([shape.latent], dim=2)
        results.append(attention.run(latent, rope, *on(backend, cache))[0])
    assert choices[0] == choices[1]
    assert blocks[0] == blocks[1]
    close(kernels, results[0], results[1])


def sparse_attention_to_an_fp8_cache(kernels: Kernels) -> None:
    sparse_attention(kernels, replace(ODD_SHAPE, fp8=True), counts=[(1, 200), (3, 39)])


def pooled_sparse_attention(kernels: Kernels) -> None:
    """Among the lengths are those with no finished pool, with none unfinished, and with one more than is chosen."""
    sparse_attention(kernels, replace(ODD_SHAPE, rope=0), 9, ((1, 1203), (3, 3), (7, 42)), pool=4)


def gated_pools(kernels: Kernels, size: int = 4, width: int = 70, ring: int = 8) -> None:
    """Two sequences come in uneven steps, and take back up to five tokens. The rings begin as garbage."""
    (own, same), bias = values(kernels, 2, 32, 2 * width), torch.randn(size, width)
    plain, gates = same.unflatten(1, (-1, size)).chunk(2, dim=3)
    expected = ((gates + bias).softmax(2) * plain).sum(2).flatten(0, 1)
    pools, rings = Pools(kernels, size, ring, None), torch.full((2, ring, 2 * width), math.nan, device=kernels.device)
    found = torch.zeros_like(expected)
    for spans in [((0, 1), (0, 19)), ((1, 7), (19, 22)), ((2, 3), (22, 28)), ((3, 32), (23, 32))]:
        table = page_table([(end - start, end) for start, end in spans])
        pools.plan(Tokens(replace(table, states=torch.tensor([1, 0], dtype=torch.int32))))
        slots = torch.cat([torch.arange(*span) + 32 * number for number, span in enumerate(spans)])
        slots, own_bias = on(kernels, slots.int(), bias)
        pooled, pooled_slots = pools.run(own.flatten(0, 1)[slots], slots, rings, own_bias)
        found[pooled_slots.cpu()] = pooled.cpu().float()
    close(kernels, found, expected)


def compressed_heads(kernels: Kernels, tokens: int = 5, heads: int = 3, width: int = 70) -> None:
    """The second attention has a query that sees no key."""
    angles, weight, sinks = torch.randn(tokens, 6), torch.randn(width), torch.randn(heads)
    cos_sin, lse = torch.stack([angles.cos(), angles.sin()], dim=-1), torch.randn(2, tokens, heads)
    lse[1, 0] = -math.inf
    results = []
    for backend, x in zip((kernels, REFERENCE), values(kernels, 5, tokens, heads, width), strict=True):
        own_cos_sin, own_weight, own_sinks, own_lse = on(backend, cos_sin, weight, sinks, lse)
        backend.norm_and_rotate(x[0], own_weight, 1e-2, own_cos_sin)
        backend.norm_and_rotate(x[1, :, 1:, 20:], None, 0.0, own_cos_sin)
        alone = backend.merge_heads((x[2], own_lse[0]), None, own_sinks, own_cos_sin)
        both = backend.merge_heads((x[3], own_lse[0]), (x[4], own_lse[1]), own_sinks, own_cos_sin)
        results.append([x[0], x[1], alone, both])
    for found, expected in zip(*results, strict=True):
        close(kernels, found, expected)


def copied_rows(kernels: Kernels) -> None:
    slots = torch.tensor([[7, -1, 2, 0], [1, 3, -1, 4]], dtype=torch.int32)
    for dtype in kernels.dtype, torch.uint8:
        source, target = torch.randint(1, 99, (2, 4, 48)).to(dtype), torch.ones(5, 1, 48, dtype=dtype)
        expected = target.clone()
        expected[1], expected[3], expected[4] = source[1, 3], 0, source[0, 0]
        source, target, (source_slots, target_slots) = on(kernels, source, target, slots)
        kernels.copy_rows(source, source_slots, target, target_slots)
        assert torch.equal(target.cpu(), expected)


def hyper_connections(kernels: Kernels) -> None:
    for tokens, streams, hidden in [(1, 4, 300), (18, 3, 37)]:
        outputs, width = streams * (streams + 2), streams * hidden
        weights = torch.randn(outputs, width) * 2 * width**-0.5, torch.randn(outputs), torch.randn(hidden)
        both = values(kernels, tokens, width), values(kernels, tokens, hidden)
        results = []
        for backend, rows, update in zip((kernels, REFERENCE), *both, strict=True):
            connection = HyperConnection(*on(backend, *weights), norm_epsilon=1e-2, rounds=3, epsilon=1e-2)
            x, pending = backend.read_streams(rows, connection, None, None)
            results.append([x, pending, *backend.read_streams(rows, connection, update, pending), rows])
            [lagging] = on(backend, torch.linspace(0, 1, tokens * streams).view(tokens, streams))
            results[-1] += [backend.read_streams(rows, connection, None, None, lagging)[0], lagging]
        for found, expected in zip(*results, strict=True):
            close(kernels, found, expected)


def storing_in_fp8(kernels: Kernels) -> None:
    """Unturned, so that the bytes must be the same: of zeros, ties, subnormal codes and parts of unlike size."""
    rows = torch.randn(6, 2, 50) * torch.rand(6, 2, 50) ** 5 * torch.tensor([1e-2, 1, 1, 1e3, 1, 1])[:, None, None]
    rows[1, 0, :42], rows[2, 1, 42:] = 0, torch.tensor([448, 17, 19, -21, 2**-10, 3 * 2**-10, 2**-6, 239])
    rows = rows.flatten(1).to(kernels.activations)
    cos_sin, slots = torch.tensor([1.0, 0.0]).repeat(6, 4, 1), torch.arange(6, dtype=torch.int32)
    cache = torch.zeros(1, 16, 2 * 64, dtype=torch.uint8, device=kernels.device)
    query = values(kernels, 6, 1, 8)[0]
    kernels.rotate_and_store(query, *on(kernels, rows), None, 0.0, *on(kernels, cos_sin, slots), cache, 2)
    found, expected = cache[0, :6].cpu(), to_stored(rows, 42, 8, torch.uint8)
    assert torch.equal(*(from_stored(each, 42, 8, torch.float32) for each in (found, expected)))


def rotating_and_storing(kernels: Kernels) -> None:
    """A token without a slot leaves the cache alone."""
    queries, rows, weight = values(kernels, 4, 19, 20), values(kernels, 4, 50), torch.randn(42)
    cos_sin, slots, results = torch.rand(4, 4, 2), torch.tensor([17, NO_SLOT, 0, 30], dtype=torch.int32), []
    for backend, query, row in zip((kernels, REFERENCE), queries, rows, strict=True):
        cache = torch.zeros(2, 16, 50, dtype=kernels.dtype, device=backend.device)
        backend.rotate_and_store(query[..., 12:], row, *on(backend, weight), 1e-6, *on(backend, cos_sin, slots), cache)
        results.append(cache.cpu())
    close(kernels, *queries)
    close(kernels, results[0], results[1].float())
    assert results[0].flatten(0, 1).any(1).nonzero().flatten().tolist() == [0, 17, 30]


def thresholds(kernels: Kernels) -> None:
    merit, weights = torch.randn(6, 5000) * 3, torch.randint(0, 3, (6, 5000)).float()
    merit[:, ::3], mass = -math.inf, torch.tensor([0, 1, 2.5, 700, 4000, 1e9])[:, None]
    found = kernels.threshold(*on(kernels, merit, weights, mass))
    assert found.tolist() == REFERENCE.threshold(merit, weights, mass).tolist()


def short_chunks(kernels: Kernels) -> contextlib.AbstractContextManager:
    """Triton's interpreter is slow, so chunks count as long early. A machine with no GPU may have no Triton."""
    if kernels.name in ("cpu", "reference"):
        return contextlib.nullcontext()
    return mock.patch("latentserve.kernels.cuda.kda.LONG", 8)


def delta_attention(kernels: Kernels, heads: int = 2, width: int = 20, long: int = 22) -> None:
    """With softplus decays, and then with bounded ones in a graph's buffers. The states begin as NaN."""
    # For each sequence: its state, its first position and its tokens. A step may start inside the last one's drafts.
    eager = [
        [(0, 0, 1), (1, 0, long), (NO_SLOT, 0, 8)],
        [(0, 1, 6), (1, long, 3), (NO_SLOT, 7, 1)],
        [(1, long + 1, 1), (0, 7, 8)],
        [(0, 15, 1)],
    ]
    recorded = [[(2, 0, 3), (NO_SLOT, 0, 1)], [(2, 2, 8), (NO_SLOT, 1, 0)]]
    for lower_bound, fixed, steps in [(None, None, eager), (-5.0, Capacity(2, 0), recorded)]:
        shape = KdaShape(heads, width, 4, 5, lower_bound, 1e-3)
        bias = torch.linspace(-6, 6, heads * width).view(heads, width).flip(0)
        same_weights = KdaWeights(torch.randn(heads, 4, 3 * width), torch.rand(heads) * 8, bias, torch.rand(width))
        sizes = [(1, heads * width**2), (8, heads * (4 * width + 1)), (1, heads)]
        same_state = KdaState(*(torch.full((3, *size), torch.nan) for size in sizes))
        own_weights = KdaWeights(*on(kernels, *same_weights))
        own_state = KdaState(*(each.to(kernels.device, copy=True) for each in same_state))
        kda, reference = kernels.kda(shape, fixed), REFERENCE.kda(shape)
        for step in steps:
            table = page_table([(count, start + count) for _, start, count in step])
            table = replace(table, states=torch.tensor([number for number, _, _ in step], dtype=torch.int32))
            with short_chunks(kernels):
                kda.plan(table)
            reference.plan(table)
            fused = values(kernels, int(table.query_starts[-1]), heads * (5 * width + 1))
            parts = [each.split(heads * width, 1) for each in fused]
            own, same = (KdaInputs(q, k, v, decay, beta, gate) for q, k, v, decay, gate, beta in parts)
            close(kernels, kda.run(own, own_weights, own_state), reference.run(same, same_weights, same_state), True)
        assert torch.equal(own_state.matrix.isnan().cpu(), same_state.matrix.isnan())


def draws(kernels: Kernels) -> None:
    logits, keys = torch.randn(60, 5000) * 3, torch.randint(2**32, (60, 2))
    logits[:, ::3] = -math.inf
    assert kernels.draw(*on(kernels, logits, keys)).tolist() == REFERENCE.draw(logits, keys).tolist()


CHECKS = [
    linear_layers,
    gated_blocks,
    activations,
    routing,
    experts,
    unsorted_experts,
    experts_in_parts,
    low_rank_updates,
    norms,
    attention_over_depth,
    paged_attention,
    prefill_attention,
    grouped_attention_in_a_window,
    attention_with_no_rotary_part,
    attention_to_an_fp8_cache,
    sparse_attention,
    sparse_attention_to_an_fp8_cache,
    pooled_sparse_attention,
    gated_pools,
    compressed_heads,
    copied_rows,
    hyper_connections,
    delta_attention,
    storing_in_fp8,
    fp8_layers_and_experts,
    rotating_and_storing,
    thresholds,
    draws,
]
# Each also takes a `WeightFormat`.
QUANTIZED_CHECKS = [quantized_layers, quantized_heads, quantized_gated_blocks, quantized_experts, quantized_lookups]
