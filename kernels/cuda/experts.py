"""Routing and grouped experts in Triton. The host never learns which experts were chosen, so it never waits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda import split_k
from latentserve.kernels.cuda.chip import Chip, block
from latentserve.kernels.cuda.dequantize import Stack
from latentserve.kernels.cuda.fp8 import Rows, as_floats, multiply_rounded, rounded
from latentserve.kernels.cuda.matmul import FEW_ROWS, multiply, store, tiling
from latentserve.kernels.cuda.rows import activated
from latentserve.kernels.types import UNGATED, Matrices, Routing, Scoring

COLUMNS = 1024
SIGMOID = tl.constexpr(int(Scoring.SIGMOID))
SQRT_SOFTPLUS = tl.constexpr(int(Scoring.SQRT_SOFTPLUS))


def route(logits: Tensor, bias: Tensor, routing: Routing, given: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, size = len(logits), logits.shape[1] // routing.groups
    places = routing.chosen + routing.shared
    experts, weights = logits.new_empty(tokens, places, dtype=torch.int32), logits.new_empty(tokens, places)
    pick[(tokens,)](
        logits, bias, given, experts, weights, routing.scale, routing.chosen, places, block(places),
        routing.groups, triton.next_power_of_2(routing.groups), size, block(size),
        routing.groups_chosen, routing.best_per_group, int(routing.scoring), routing.normalize, num_warps=1,
    )  # fmt: skip
    return experts, weights


def moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Matrices,
    down: Matrices,
    chip: Chip,
    fp8_activations: bool = False,
) -> Tensor:
    """Pairs are sorted by expert, multiplied in tiles, and added up."""
    pairs = Pairs(experts.contiguous(), down.count)
    hidden = pairs.multiply(x.contiguous(), gate_up, chip, fp8_activations, gated=True)
    results = pairs.multiply(hidden, down, chip, fp8_activations)
    return mix_experts(results, pairs.experts, weights.contiguous(), down.count)


class Pairs:
    """A pair is a token and one of its experts."""

    def __init__(self, experts: Tensor, count: int) -> None:
        self.experts = experts
        self.order, self.ends = experts.new_empty(experts.numel()), experts.new_empty(count)
        self.is_sorted = False

    def multiply(
        self, x: Tensor, matrices: Matrices, chip: Chip, fp8_activations: bool = False, gated: bool = False
    ) -> Tensor:
        """Return a row for each pair. `x` has one for each pair too, or for each token."""
        pairs, count = self.experts.numel(), matrices.count
        out = x.new_empty(pairs, matrices.outputs >> gated)
        # The matmul itself quantizes an expert's few rows, which saves a launch.
        rows = rounded(x) if fp8_activations and pairs // count > FEW_ROWS.value else Rows(x)
        stack = as_floats(Stack.of(matrices)) if fp8_activations else Stack.of(matrices)
        tiles = tiling(pairs // count, rows.data.element_size(), matrices.format, chip)
        needs_sorting = pairs > count or tiles["ROWS"] > FEW_ROWS.value  # Otherwise each pair has a program.
        if needs_sorting and not self.is_sorted:
            sort_pairs[(len(self.ends),)](self.experts, pairs, self.order, self.ends, COLUMNS)
            self.is_sorted = True
        gating, *limits = matrices.activation if gated else UNGATED
        across = triton.cdiv(matrices.outputs, tiles["OUTPUTS"])
        most = min(pairs, count + pairs // tiles["ROWS"])
        splits, parts = split_k.plan(x, across * most, matrices.inputs, tiles, chip)
        grouped_matmul[across, most, parts](
            rows, pairs // len(x), stack, out, splits, self.experts, pairs, self.order, self.ends, count,
            matrices.outputs, matrices.inputs, int(gating), *limits, matrices.halves, block(count), **tiles,
        )  # fmt: skip
        return out


def mix_experts(results: Tensor, experts: Tensor, weights: Tensor, count: int) -> Tensor:
    (tokens, chosen), width = experts.shape, results.shape[-1]
    out = results.new_empty(tokens, width)
    mix[tokens, triton.cdiv(width, COLUMNS)](results, experts, weights, out, count, width, chosen, COLUMNS)
    return out


@triton.jit
def pick(
    logits: tl.tensor, bias: tl.tensor, given: tl.tensor | None, experts: tl.tensor, weights: tl.tensor, scale: float,
    CHOSEN: tl.constexpr, PLACES: tl.constexpr, PLACE_BLOCK: tl.constexpr,
    GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
    GROUPS_CHOSEN: tl.constexpr, BEST: tl.constexpr, SCORING: tl.constexpr, NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    token, group, member = tl.program_id(0), tl.arange(0, GROUP_BLOCK), tl.arange(0, SIZE_BLOCK)[None, :]
    real = (group < GROUPS)[:, None] & (member < SIZE)
    expert = tl.where(real, group[:, None] * SIZE + member, GROUPS * SIZE)
    scores = tl.load(logits + token * GROUPS * SIZE + expert, real, float("-inf"))
    if SCORING == SQRT_SOFTPLUS:
        small = tl.exp(-tl.abs(scores))
        log1p = tl.where(small < 0.03, small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4))), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(scores, 0.0) + log1p)
    elif SCORING == SIGMOID:
        scores = 1 / (1 + tl.exp(tl.minimum(-scores, 88.0)))
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merit = scores + tl.load(bias + expert, real, float("-inf"))  # The bias picks the experts; it must not weigh them.
    if GROUPS_CHOSEN < GROUPS:
        rank = tl.max(merit, 1)
        if BEST == 2:
            rank += tl.max(tl.where(member == tl.argmax(merit, 1)[:, None], float("-inf"), merit), 1)
        shut = group >= 0
        for _ in tl.static_range(GROUPS_CHOSEN):
            shut &= group != tl.argmax(tl.where(shut, rank, float("-inf")), 0)
        merit = tl.where(shut[:, None], float("-inf"), merit)
    place = tl.arange(0, PLACE_BLOCK)  # A place after the chosen is the shared expert's.
    picks, shares = tl.full([PLACE_BLOCK], GROUPS * SIZE, tl.int32), tl.zeros([PLACE_BLOCK], tl.float32)
    for turn in range(CHOSEN):
        if given is None:
            best = tl.min(tl.where(merit == tl.max(merit), expert, GROUPS * SIZE))
        else:
            best = tl.load(given + token * CHOSEN + turn)
        picks = tl.where(place == turn, best, picks)
        shares = tl.where(place == turn, tl.sum(tl.where(expert == best, scores, 0.0)), shares)
        merit = tl.where(expert == best, float("-inf"), merit)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(experts + token * PLACES + place, picks, place < PLACES)
    tl.store(weights + token * PLACES + place, tl.where(place < CHOSEN, shares * scale, 1.0), place < PLACES)


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs(experts: tl.tensor, pairs: int, order: tl.tensor, ends: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Each expert counts the pairs that come before its own, and then lists its own."""
    own, end = tl.program_id(0), 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        expert = tl.load(experts + pair, pair < pairs, -1)
        end += tl.sum(((expert >= 0) & (expert < own)).to(tl.int32))
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (tl.load(experts + pair, pair < pairs, -1) == own).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine, 0) - 1, pair, mine > 0)
        end += tl.sum(mine)
    tl.store(ends + own, end)


@triton.jit(do_not_specialize=["per_row", "pairs", "count"])
def grouped_matmul(
    x: Rows, per_row: int, stack: Stack, out: tl.tensor, splits: split_k.Splits,
    experts: tl.tensor, pairs: int, order: tl.tensor, ends: tl.tensor, count: int,
    outputs: int, inputs: int, GATING: tl.constexpr, gate_limit: float, up_limit: float,
    HALVES: tl.constexpr, COUNT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr, HAS_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """out[pair] = x[pair // per_row] times its expert's matrix. The grid allows for the worst spread of pairs."""
    if ROWS <= FEW_ROWS and pairs <= count:
        expert, pair, live = unsorted_tile(experts, pairs, count, ROWS, COUNT_BLOCK)
    else:
        expert, pair, live = sorted_tile(order, ends, count, ROWS, COUNT_BLOCK)
    number, pair = expert.to(tl.int64), pair.to(tl.int64)
    if expert < count:
        column = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
        if HALVES:  # The rows are read in an order that still makes gate and up alternate.
            column = tl.where(column < outputs, column // 2 + (1 - column % 2) * (outputs // 2), outputs)
        start, stop = split_k.own_inputs(inputs)
        row = pair // per_row
        if not stack.data.dtype.element_ty.is_fp8():
            rows = x.data + row * inputs
            sums = multiply(rows, live, stack, number, column, start, stop, outputs, inputs, DEPTH, FORMAT, HAS_FP8)
        else:
            sums = multiply_rounded(x, inputs, row, live, stack, number, column, start, stop, outputs, inputs)
        sums, last = split_k.add_splits(sums, live, splits)
        if last:
            if GATING:
                gate, up = tl.split(tl.reshape(sums, [ROWS, OUTPUTS // 2, 2]))
                store(activated(gate, up, GATING, gate_limit, up_limit), out, pair, live, outputs // 2)
            else:
                store(sums, out, pair, live, outputs)


@triton.jit
def sorted_tile(
    order: tl.tensor, ends: tl.tensor, count: int, ROWS: tl.constexpr, COUNT_BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's expert, its pairs, and which of those are real. If idle, its expert is `count` or more."""
    tile, each = tl.program_id(1), tl.arange(0, COUNT_BLOCK)
    lasts, firsts = tl.load(ends + each, each < count, 0), tl.load(ends + each - 1, (each > 0) & (each < count), 0)
    tiles = tl.cdiv(lasts - firsts, ROWS)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32))
    place = tl.sum(tl.where(each == expert, firsts, 0) - tl.where(passed, tiles, 0) * ROWS) + tile * ROWS
    place += tl.arange(0, ROWS)
    live = place < tl.load(ends + expert, expert < count, 0)
    return expert, tl.load(order + place, live, 0), live


@triton.jit
def unsorted_tile(
    experts: tl.tensor, pairs: int, count: int, ROWS: tl.constexpr, PAIR_BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Work like `sorted_tile`, with a program for each pair. The first pair of each tile computes all of it."""
    own, each = tl.program_id(1), tl.arange(0, PAIR_BLOCK)
    expert = tl.load(experts + own)
    alike = (tl.load(experts + each, each < pairs, -1) == expert).to(tl.int32)
    before = tl.sum(tl.where(each < own, alike, 0))
    # The expert's pair number n, from 0, comes after all the places at which at most n have been seen.
    passed = tl.cumsum(alike, 0)[None, :] <= before + tl.arange(0, ROWS)[:, None]
    pair = tl.sum(passed.to(tl.int32), 1)
    return tl.where((expert >= 0) & (before % ROWS == 0), expert, count), pair, pair < pairs


@triton.jit(do_not_specialize=["count"])
def mix(
    results: tl.tensor, experts: tl.tensor, weights: tl.tensor, out: tl.tensor, count: int, width: int,
    CHOSEN: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for turn in tl.static_range(CHOSEN):
        pair = token * CHOSEN + turn
        expert = tl.load(experts + pair)
        present = tl.where((expert >= 0) & (expert < count), width, 0)  # Another rank's expert left no result.
        result = tl.load(results + pair * width + column, column < present, 0.0)
        total += result.to(tl.float32) * tl.load(weights + pair)
    tl.store(out + token * width + column, total, column < width)
