"""Routing and grouped experts in Triton. The host never learns which experts were chosen, so it never waits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda.chip import Chip, block
from latentserve.kernels.cuda.dequantize import Stack
from latentserve.kernels.cuda.fp8 import Rows, as_floats, multiply_rounded, rounded
from latentserve.kernels.cuda.matmul import multiply, store, tiling
from latentserve.kernels.cuda.rows import activated
from latentserve.kernels.types import UNGATED, Matrices, Routing, Scoring

COLUMNS = 1024
SIGMOID = tl.constexpr(int(Scoring.SIGMOID))
SQRT_SOFTPLUS = tl.constexpr(int(Scoring.SQRT_SOFTPLUS))


def route(logits: Tensor, bias: Tensor, routing: Routing, given: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, size = len(logits), logits.shape[1] // routing.groups
    experts = logits.new_empty(tokens, routing.chosen, dtype=torch.int32)
    weights = logits.new_empty(tokens, routing.chosen)
    pick[(tokens,)](
        logits, bias, given, experts, weights, routing.scale, routing.chosen, block(routing.chosen),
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
    """A pair is a token and one of its experts. Pairs are sorted by expert, multiplied in tiles, and added up."""
    x, experts, weights = x.contiguous(), experts.contiguous(), weights.contiguous()
    (tokens, chosen), pairs, count = experts.shape, experts.numel(), down.count
    order, ends = experts.new_empty(pairs), experts.new_empty(count)
    sort_pairs[(count,)](experts, pairs, order, ends, COLUMNS)
    hidden, results = x.new_empty(pairs, down.inputs), x.new_empty(pairs, down.outputs)
    for source, per_row, matrices, target in [(x, chosen, gate_up, hidden), (hidden, 1, down, results)]:
        rows = rounded(source) if fp8_activations else Rows(source)
        stack = as_floats(Stack.of(matrices)) if fp8_activations else Stack.of(matrices)
        tiles = tiling(pairs // count, rows.data.element_size(), matrices.format, chip)
        gating, *limits = matrices.activation if matrices is gate_up else UNGATED
        most = min(pairs, count + pairs // tiles["ROWS"])
        grouped_matmul[triton.cdiv(matrices.outputs, tiles["OUTPUTS"]), most](
            rows, per_row, stack, target, order, ends, count, matrices.outputs, matrices.inputs,
            int(gating), *limits, matrices.halves, block(count), **tiles,
        )  # fmt: skip
    out = torch.empty_like(x)
    mix[tokens, triton.cdiv(down.outputs, COLUMNS)](
        results, experts, weights, out, count, down.outputs, chosen, COLUMNS
    )
    return out


@triton.jit
def pick(
    logits: tl.tensor, bias: tl.tensor, given: tl.tensor | None, experts: tl.tensor, weights: tl.tensor, scale: float,
    CHOSEN: tl.constexpr, CHOSEN_BLOCK: tl.constexpr, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, GROUPS_CHOSEN: tl.constexpr, BEST: tl.constexpr,
    SCORING: tl.constexpr, NORMALIZE: tl.constexpr,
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
    place = tl.arange(0, CHOSEN_BLOCK)
    picks, shares = tl.zeros([CHOSEN_BLOCK], tl.int32), tl.zeros([CHOSEN_BLOCK], tl.float32)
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
    tl.store(experts + token * CHOSEN + place, picks, place < CHOSEN)
    tl.store(weights + token * CHOSEN + place, shares * scale, place < CHOSEN)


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


@triton.jit(do_not_specialize=["per_row", "count"])
def grouped_matmul(
    x: Rows, per_row: int, stack: Stack, out: tl.tensor, order: tl.tensor, ends: tl.tensor, count: int,
    outputs: int, inputs: int, GATING: tl.constexpr, gate_limit: float, up_limit: float,
    HALVES: tl.constexpr, COUNT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr, HAS_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """out[pair] = x[pair // per_row] times its expert's matrix. The grid allows for the worst spread of pairs."""
    tile, each = tl.program_id(1), tl.arange(0, COUNT_BLOCK)
    lasts, firsts = tl.load(ends + each, each < count, 0), tl.load(ends + each - 1, (each > 0) & (each < count), 0)
    tiles = tl.cdiv(lasts - firsts, ROWS)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert < count:
        first = tl.sum(tl.where(each == expert, firsts, 0)) + (tile - tl.sum(tl.where(passed, tiles, 0))) * ROWS
        live = first + tl.arange(0, ROWS) < tl.load(ends + expert)
        pair = tl.load(order + first + tl.arange(0, ROWS), live, 0).to(tl.int64)
        number = expert.to(tl.int64)
        column = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
        if HALVES:  # The rows are read in an order that still makes gate and up alternate.
            column = tl.where(column < outputs, column // 2 + (1 - column % 2) * (outputs // 2), outputs)
        if x.scales is None:
            rows = x.data + pair // per_row * inputs
            sums = multiply(rows, live, stack, number, column, 0, inputs, outputs, inputs, DEPTH, FORMAT, HAS_FP8)
        else:
            sums = multiply_rounded(x, pair // per_row, live, stack, number, column, 0, inputs, outputs, inputs)
        if GATING:
            gate, up = tl.split(tl.reshape(sums, [ROWS, OUTPUTS // 2, 2]))
            store(activated(gate, up, GATING, gate_limit, up_limit), out, pair, live, outputs // 2)
        else:
            store(sums, out, pair, live, outputs)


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
