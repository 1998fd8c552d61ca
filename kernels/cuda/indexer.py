"""Sparse attention's choice of rows in Triton: one kernel scores a slab of tokens, and another selects.

Both read the lengths on the device, so a graph can hold them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda.cache_rows import group_at, load_part
from latentserve.kernels.cuda.chip import Chip, block
from latentserve.kernels.types import Candidates, IndexShape

SLAB_BYTES = 256 << 20  # The most memory for one slab's scores.
KEYS = 64  # This many keys are scored at a time.
SCORES = 2048  # This many scores are searched at a time.
TABLE = ["lengths", "page_starts", "pages"]


def choose_rows(
    query: Tensor, weights: Tensor, keys: Tensor, candidates: Candidates, shape: IndexShape, chip: Chip
) -> Tensor:
    tokens = len(query)
    longest = triton.cdiv(candidates.longest, KEYS) * KEYS
    slab = min(tokens, max(1, SLAB_BYTES // (4 * longest)))
    scores = query.new_empty(slab, longest, dtype=torch.int32)
    slots = query.new_empty(tokens, shape.chosen, dtype=torch.int32)
    table = candidates.lengths, candidates.page_starts, candidates.pages
    for first in range(0, tokens, slab):
        count = min(slab, tokens - first)
        splits = min(triton.cdiv(4 * chip.processors, count), longest // KEYS)
        score_keys[count, splits](
            query, *query.stride()[:2], weights, weights.stride(0), keys, *table, scores, longest, first,
            shape.heads, block(shape.heads), shape.latent, block(shape.latent), shape.rope, block(shape.rope),
            shape.chosen, shape.page_size, KEYS, shape.block,
        )  # fmt: skip
        sizes = shape.chosen, shape.page_size, max(1, shape.block), SCORES
        select_keys[(count,)](scores, longest, first, *table, slots, *sizes, num_warps=8)
    return slots


@triton.jit(do_not_specialize=["first_token"], do_not_specialize_on_alignment=TABLE)
def score_keys(
    query: tl.tensor, token_stride: int, head_stride: int, weights: tl.tensor, weight_stride: int, cache: tl.tensor,
    lengths: tl.tensor, page_starts: tl.tensor, pages: tl.tensor, scores: tl.tensor, longest: int, first_token: int,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, LATENT: tl.constexpr, LATENT_BLOCK: tl.constexpr,
    ROPE: tl.constexpr, ROPE_BLOCK: tl.constexpr, CHOSEN: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Score the keys, or runs of them. A score is stored as 32 bits that have its order as unsigned integers."""
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    length = tl.load(lengths + token)
    own_pages = pages + tl.load(page_starts + token)
    head = tl.arange(0, HEAD_BLOCK)
    heads = (query + token * token_stride + head * head_stride)[:, None]
    WIDTH: tl.constexpr = LATENT + ROPE
    DTYPE: tl.constexpr = query.dtype.element_ty
    asked = load_part(heads, (head < HEADS)[:, None], 0, LATENT, LATENT_BLOCK, 0, DTYPE)
    asked_rope = load_part(heads, (head < HEADS)[:, None], LATENT, ROPE, ROPE_BLOCK, 0, DTYPE)
    weight = tl.load(weights + token * weight_stride + head, head < HEADS, 0.0).to(tl.float32)

    share = tl.cdiv(tl.cdiv(length, tl.num_programs(1)), KEYS) * KEYS
    UNSCORED: tl.constexpr = CHOSEN * RUN if RUN else CHOSEN
    last = tl.where(length > UNSCORED, tl.minimum(length, (tl.program_id(1) + 1) * share), 0)
    for first in range(tl.program_id(1) * share, last, KEYS):
        key = first + tl.arange(0, KEYS)
        live = key < last
        slot = tl.load(own_pages + key // PAGE, live, 0).to(tl.int64) * PAGE + key % PAGE
        groups = group_at(cache, slot[:, None], WIDTH)
        plain = load_part(groups, live[:, None], 0, LATENT, LATENT_BLOCK, WIDTH, DTYPE)
        turned = load_part(groups, live[:, None], LATENT, ROPE, ROPE_BLOCK, WIDTH + 1, DTYPE)
        products = tl.dot(plain, tl.trans(asked), input_precision="ieee")
        products = tl.dot(turned, tl.trans(asked_rope), products, input_precision="ieee")
        score = tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1)
        if RUN:  # The last run is always chosen, so its keys past the end do not matter.
            start = first + tl.arange(0, KEYS // RUN) * RUN
            best = tl.where(start + RUN >= length, float("inf"), tl.max(tl.reshape(score, [KEYS // RUN, RUN]), 1))
            tl.store(scores + row * longest + start // RUN, ordered(best), start < last)
        else:
            tl.store(scores + row * longest + key, ordered(score), live)


@triton.jit
def ordered(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -bits, bits | -(2**31))  # -0 maps like +0.


@triton.jit(do_not_specialize=["first_token"], do_not_specialize_on_alignment=TABLE)
def select_keys(
    scores: tl.tensor, longest: int, first_token: int, lengths: tl.tensor, page_starts: tl.tensor, pages: tl.tensor,
    slots: tl.tensor, CHOSEN: tl.constexpr, PAGE: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each run of keys counts as one key here."""
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    length = tl.cdiv(tl.load(lengths + token), RUN)
    RUNS: tl.constexpr = PAGE // RUN
    own_pages = pages + tl.load(page_starts + token)
    own_scores = scores + row * longest
    scored = tl.where(length > CHOSEN, length, 0)  # Unscored keys all tie at zero, and all are wanted.
    lowest, ties = lowest_chosen(own_scores, scored, CHOSEN, BLOCK)

    count = 0
    for first in range(0, tl.maximum(length, CHOSEN), BLOCK):
        key = first + tl.arange(0, BLOCK)
        score = tl.load(own_scores + key, key < scored, 0).to(tl.uint32, bitcast=True)
        tied = ((score == lowest) & (key < length)).to(tl.int32)
        taken = (score > lowest) | ((tied > 0) & (tl.cumsum(tied) <= ties))
        slot = tl.load(own_pages + key // RUNS, taken, 0) * RUNS + key % RUNS
        tl.store(slots + token * CHOSEN + count + tl.cumsum(taken.to(tl.int32)) - 1, slot, taken)
        tl.store(slots + token * CHOSEN + key, -1, (key >= length) & (key < CHOSEN))
        count += tl.sum(taken.to(tl.int32))
        ties -= tl.sum(tied)


@triton.jit
def lowest_chosen(
    scores: tl.tensor, length: tl.tensor, CHOSEN: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Find the lowest of the top-k scores by a bytewise radix select, and how many of the top k have that score."""
    found = tl.full([], 0, tl.uint32)
    wanted = tl.full([], CHOSEN, tl.int32)
    digits = tl.arange(0, 256)
    for shift in tl.static_range(24, -8, -8):
        counts = tl.zeros([256], tl.int32)
        for first in range(0, length, BLOCK):
            key = first + tl.arange(0, BLOCK)
            rest = (tl.load(scores + key, key < length, 0).to(tl.uint32, bitcast=True) ^ found) >> shift
            counts += tl.histogram((rest & 0xFF).to(tl.int32), 256, (rest < 256) & (key < length))
        digit = tl.max(tl.where(tl.cumsum(counts, reverse=True) >= wanted, digits, 0))
        wanted -= tl.sum(tl.where(digits > digit, counts, 0))
        found |= digit.to(tl.uint32) << shift
    return found, wanted
