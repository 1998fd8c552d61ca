"""Paged attention in Triton, for any widths.

A program takes a tile of one sequence's query rows, each a (token, head) pair of one group, and a share of its keys.
Where the keys were shared out, a second kernel merges the results by their log-sum-exps.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda.cache_rows import group_at, load_exponent, load_unscaled, power_of_two
from latentserve.kernels.cuda.chip import Chip, block
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import AttentionShape, Capacity, PageTable

MAX_ROWS = 64  # With latents of 512, the sums of so many query rows take half of a processor's registers.
MAX_SPLITS = 64
MIN_SHARE = 128  # The fewest keys in a split. A smaller split would write more than it reads.
MERGE_COLUMNS = 128
LOG2_E = tl.constexpr(math.log2(math.e))


class TritonAttention:
    def __init__(
        self, shape: AttentionShape, device: torch.device, dtype: torch.dtype, chip: Chip, fixed: Capacity | None
    ) -> None:
        self.shape, self.device, self.chip = shape, device, chip
        self.itemsize, self.queries = dtype.itemsize, fixed.queries if fixed else 1
        size = fixed and fixed.sequences * (3 + 2 * triton.cdiv(shape.heads, 16)) + fixed.pages + 2
        self.fixed = torch.zeros(size, dtype=torch.int32, device=device) if size else None

    def plan(self, table: PageTable, causal: bool) -> None:
        heads = self.shape.heads // self.shape.groups
        rows = np.diff(table.query_starts.numpy()) * heads
        is_wide = rows.mean() > 1.5 * max(heads, 16)  # This never holds in a graph, which has a query to a sequence.
        wanted_rows = MAX_ROWS if is_wide or self.chip.deterministic else heads * self.queries
        self.causal, self.tiling = causal, self._tiling(wanted_rows)
        counts = -(-rows // self.tiling["ROWS"])
        busy = int(counts.sum())
        if self.fixed is not None:  # Drafts share tiles, but a graph keeps its grid. Tiles past the rows do nothing.
            counts[-1] += len(rows) * triton.cdiv(heads, self.tiling["ROWS"]) - busy
            busy = triton.cdiv(len(rows), self.queries) * triton.cdiv(heads * self.queries, self.tiling["ROWS"])
        sequences = np.repeat(np.arange(len(rows)), counts)
        firsts = (np.arange(len(sequences)) - np.repeat(counts.cumsum() - counts, counts)) * self.tiling["ROWS"]
        parts = [sequences, firsts, table.query_starts, table.lengths, table.page_starts, table.pages]
        words = upload(torch.from_numpy(np.concatenate(parts, dtype=np.int32)), self.device)
        most_splits = 1 if self.chip.deterministic else MAX_SPLITS
        self.splits = min(most_splits, triton.cdiv(4 * self.chip.processors, busy * self.shape.groups))
        if self.fixed is None:
            self.splits = min(self.splits, int(table.lengths.max()) // MIN_SHARE + 1)
        else:  # A graph keeps its grid and its addresses, whatever the lengths.
            words = self.fixed[: len(words)].copy_(words)
        self.table = words.split([len(part) for part in parts])

    def use_pages(self, pages: Tensor) -> None:
        self.table = (*self.table[:-1], pages)

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        shape, (tokens, heads, _) = self.shape, query.shape
        out, lse = query.new_empty(tokens, heads, shape.latent), query.new_empty(tokens, heads, dtype=torch.float32)
        shares = out.new_empty(tokens * heads, self.splits, shape.latent) if self.splits > 1 else out
        share_lse = lse.new_empty(tokens * heads, self.splits) if self.splits > 1 else lse
        attend[len(self.table[0]), self.splits, shape.groups](
            query if shape.latent_in_key else query_rope, *query.stride()[:2], query_rope, *query_rope.stride()[:2],
            cache, shares, share_lse,
            *self.table, heads // shape.groups, int(self.causal), shape.scale, MIN_SHARE,
            shape.groups, shape.latent_in_key, shape.window, self.chip.capability >= 89,
            shape.latent, block(shape.latent), shape.rope, block(shape.rope), shape.page_size, **self.tiling,
        )  # fmt: skip
        if self.splits > 1:
            grid = tokens * heads, triton.cdiv(shape.latent, MERGE_COLUMNS)
            merge[grid](shares, share_lse, out, lse, self.splits, shape.latent, MAX_SPLITS, MERGE_COLUMNS)
        return out, lse

    def _tiling(self, wanted_rows: int) -> dict[str, int]:
        """Return the largest tiling, up to the rows wanted, that spills no register and fits in shared memory."""
        shape, generation = self.shape, self.chip.capability // 10
        row_bytes = (block(shape.latent) + block(shape.rope)) * self.itemsize
        if generation == 9:  # Hopper multiplies 64 rows straight from shared memory.
            widest = [(64, 32)]
        elif generation in (10, 11):  # So does Blackwell, but see `load_unscaled`.
            widest = [] if shape.fp8 else [(64, 16 if shape.latent > 128 else 32)]
        else:  # The others keep the queries in registers, beside the sums.
            widest = [] if shape.latent > 128 else [(64, 32)]
        spills_at_32 = shape.fp8 and not shape.rope
        for rows, keys in [*widest, *([] if spills_at_32 else [(32, 32), (32, 16)]), (16, 32), (16, 16)]:
            buffers = 3 if rows == 64 else 2
            if rows <= block(wanted_rows) and (rows + buffers * keys) * row_bytes + 4096 <= self.chip.shared_memory:
                # The pages are loaded before the keys, so it takes five stages to give the keys a second buffer.
                stages = 5 if self.itemsize == 2 else 3
                warps = 8 if rows > 16 else 4
                # Without `maxnreg`, ptxas may choose to spill in order to fit two blocks on a processor.
                return {"ROWS": rows, "KEYS": keys, "num_stages": stages, "num_warps": warps, "maxnreg": 255}
        return {"ROWS": 16, "KEYS": 16, "num_stages": 1, "num_warps": 4}


@triton.jit(
    do_not_specialize=["heads", "causal"],
    do_not_specialize_on_alignment=["tile_sequences", "tile_firsts", "query_starts", "lengths", "page_starts", "pages"],
)
def attend(
    query: tl.tensor, query_token: int, query_head: int, query_rope: tl.tensor, rope_token: int, rope_head: int,
    cache: tl.tensor, shares: tl.tensor, share_lse: tl.tensor,
    tile_sequences: tl.tensor, tile_firsts: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor,
    page_starts: tl.tensor, pages: tl.tensor, heads: int, causal: int, scale: float, MIN_SHARE: tl.constexpr,
    GROUPS: tl.constexpr, LATENT_IN_KEY: tl.constexpr, WINDOW: tl.constexpr, HAS_E4M3: tl.constexpr,
    LATENT: tl.constexpr, LATENT_BLOCK: tl.constexpr, ROPE: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, split, splits = tl.load(tile_sequences + tl.program_id(0)), tl.program_id(1), tl.num_programs(1)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    length, own_pages = tl.load(lengths + sequence), pages + tl.load(page_starts + sequence)
    token, head = tile_rows(tile_firsts, start, heads, ROWS)
    live = token < end
    visible = tl.where(live, length - causal * (end - 1 - token), 0)
    token = token.to(tl.int64)

    latent, rope = tl.arange(0, LATENT_BLOCK)[None, :], tl.arange(0, ROPE_BLOCK)[None, :]
    FP8: tl.constexpr = cache.dtype.element_ty == tl.uint8
    # Codes become float16 most cheaply. But Triton keeps converted queries in registers, where 64 rows do not fit.
    dtype: tl.constexpr = shares.dtype.element_ty
    OPERAND: tl.constexpr = tl.float16 if FP8 and ROWS < 64 and dtype == tl.bfloat16 else dtype
    if LATENT_IN_KEY:
        at = query + (token * query_token + head * query_head)[:, None] + latent
        asked, latent_scale = as_operand(tl.load(at, live[:, None] & (latent < LATENT), 0.0), scale * LOG2_E, OPERAND)
    if ROPE:
        at = query_rope + (token * rope_token + head * rope_head)[:, None] + rope
        asked_rope, rope_scale = as_operand(tl.load(at, live[:, None] & (rope < ROPE), 0.0), scale * LOG2_E, OPERAND)

    own_group = group_at(cache, tl.program_id(2), LATENT + ROPE) if GROUPS > 1 else cache
    seen = tl.max(visible)
    share = tl.maximum(tl.cdiv(tl.cdiv(seen, splits), KEYS) * KEYS, MIN_SHARE)
    last = tl.minimum(seen, (split + 1) * share)
    peak = tl.full([ROWS], -1e30, tl.float32)  # Scores are in base 2. With -inf, a difference would be NaN.
    mass, mixed = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, LATENT_BLOCK], tl.float32)
    for first in range(split * share, last, KEYS):
        key = first + tl.arange(0, KEYS)
        held = tl.minimum(key, last - 1).to(tl.uint32)  # Reading the last key again is cheaper than a mask.
        slot = tl.load(own_pages + held // PAGE).to(tl.uint32) * PAGE + held % PAGE
        rows = group_at(own_group, slot.to(tl.int64) * GROUPS, LATENT + ROPE)
        values = load_unscaled(rows[:, None], 0, LATENT, LATENT_BLOCK, HAS_E4M3, OPERAND)
        scores = tl.zeros([ROWS, KEYS], tl.float32)
        if ROPE:
            keys = load_unscaled(rows[:, None], LATENT, ROPE, ROPE_BLOCK, HAS_E4M3, OPERAND)
            scores = tl.dot(asked_rope, tl.trans(keys), input_precision="ieee")
        if FP8:
            # The values' scale joins the weights as a term of the scores. So the largest weight is 1 whatever the
            # scales, and float16 holds the others.
            exponent = load_exponent(rows, True, LATENT + ROPE, HAS_E4M3)[None, :]
            if ROPE:
                scores *= power_of_two(load_exponent(rows, True, LATENT + ROPE + 1, HAS_E4M3))[None, :] * rope_scale
            if LATENT_IN_KEY:
                products = tl.dot(asked, tl.trans(values), input_precision="ieee")
                scores += products * power_of_two(exponent) * latent_scale
            scores += exponent.to(tl.float32)
        else:
            if LATENT_IN_KEY:
                scores = tl.dot(asked, tl.trans(values), scores, input_precision="ieee")
            scores *= scale * LOG2_E
        age = visible[:, None] - 1 - key[None, :]
        # As an unsigned number, the age of a key in the future is past any window.
        scores = tl.where(age.to(tl.uint32) < WINDOW, scores, float("-inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
        mixed = tl.dot(weights.to(OPERAND), values, mixed * shrink[:, None], input_precision="ieee")
        if FP8:
            weights *= power_of_two(-exponent)
        peak, mass = top, mass * shrink + tl.sum(weights, 1)

    token, head = tile_rows(tile_firsts, start, heads, ROWS)
    live, divisor = token < end, tl.where(mass > 0, mass, 1.0)
    place = (token.to(tl.int64) * heads * GROUPS + head) * splits + split
    tl.store(share_lse + place, tl.where(mass > 0, (peak + tl.log2(divisor)) / LOG2_E, float("-inf")), live)
    is_read = live & ((mass > 0) | (splits == 1))  # The merge skips a share without keys.
    tl.store(shares + place[:, None] * LATENT + latent, mixed / divisor[:, None], is_read[:, None] & (latent < LATENT))


@triton.jit
def tile_rows(tile_firsts: tl.tensor, start: tl.tensor, heads: int, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row's token and head. The load is volatile so that no registers are spent to keep these through the loop."""
    row = tl.load(tile_firsts + tl.program_id(0), volatile=True) + tl.arange(0, ROWS)
    return start + row // heads, tl.program_id(2) * heads + row % heads


@triton.jit
def as_operand(asked: tl.tensor, scale: float, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the queries in the dtype that the keys will have, and the factor for their scores."""
    if asked.dtype != DTYPE:  # Each row is scaled into float16's range.
        wide = asked.to(tl.float32)
        exponent = tl.maximum((tl.max(tl.abs(wide), 1).to(tl.int32, bitcast=True) >> 23) - 141, -100)[:, None]
        return (wide * power_of_two(-exponent)).to(DTYPE), scale * power_of_two(exponent)
    else:
        return asked, scale


@triton.jit(do_not_specialize=["splits"])
def merge(
    shares: tl.tensor, share_lse: tl.tensor, out: tl.tensor, lse: tl.tensor, splits: int,
    LATENT: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    each = tl.load(share_lse + row * splits + split, split < splits, float("-inf"))
    peak = tl.maximum(tl.max(each), -1e30)
    weights = tl.exp(each - peak)
    mass = tl.sum(weights)
    divisor = tl.where(mass > 0, mass, 1.0)
    at = shares + (row * splits + split)[:, None] * LATENT + column[None, :]
    parts = tl.load(at, (weights > 0)[:, None] & (column < LATENT)[None, :], 0.0).to(tl.float32)
    tl.store(out + row * LATENT + column, tl.sum(parts * weights[:, None], 0) / divisor, column < LATENT)
    tl.store(lse + row, tl.where(mass > 0, peak + tl.log(divisor), float("-inf")))
