"""Paged attention in Triton, for any widths.

A program takes a tile of one sequence's query rows, each a (token, head) pair of one group, and a share of its keys.
Where the keys were shared out, a second kernel merges the results by their log-sum-exps.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda.cache_rows import group_at, load_part
from latentserve.kernels.cuda.chip import Chip, block
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import AttentionShape, Capacity, PageTable

MAX_SPLITS = 64
MIN_SHARE = 128  # The fewest keys in a split. A smaller split would write more than it reads.
MERGE_COLUMNS = 128


class TritonAttention:
    def __init__(
        self, shape: AttentionShape, device: torch.device, dtype: torch.dtype, chip: Chip, fixed: Capacity | None
    ) -> None:
        self.shape, self.device, self.chip = shape, device, chip
        self.row_bytes = (block(shape.latent) + block(shape.rope)) * dtype.itemsize
        size = fixed and fixed.sequences * (3 + 2 * triton.cdiv(shape.heads, 16)) + fixed.pages + 2
        self.fixed = torch.zeros(size, dtype=torch.int32, device=device) if size else None

    def plan(self, table: PageTable, causal: bool) -> None:
        rows = np.diff(table.query_starts.numpy()) * (self.shape.heads // self.shape.groups)
        self.causal, self.tiling = causal, self._tiling(wide=rows.mean() > 32)
        counts = -(-rows // self.tiling["ROWS"])
        if self.fixed is not None:  # Drafts share tiles, but a graph keeps its grid. Tiles past the rows do nothing.
            counts[-1] += len(rows) * triton.cdiv(int(rows.mean()), self.tiling["ROWS"]) - counts.sum()
        sequences = np.repeat(np.arange(len(rows)), counts)
        firsts = (np.arange(len(sequences)) - np.repeat(counts.cumsum() - counts, counts)) * self.tiling["ROWS"]
        parts = [sequences, firsts, table.query_starts, table.lengths, table.page_starts, table.pages]
        words = upload(torch.from_numpy(np.concatenate(parts, dtype=np.int32)), self.device)
        self.splits = min(MAX_SPLITS, triton.cdiv(4 * self.chip.processors, len(sequences) * self.shape.groups))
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
        shares = lse.new_empty(tokens * heads, self.splits, shape.latent) if self.splits > 1 else lse
        share_lse = lse.new_empty(tokens * heads, self.splits) if self.splits > 1 else lse
        attend[len(self.table[0]), self.splits, shape.groups](
            query if shape.latent_in_key else query_rope, *query.stride()[:2], query_rope, *query_rope.stride()[:2],
            cache, out, shares, share_lse,
            *self.table, heads // shape.groups, int(self.causal), shape.scale, MIN_SHARE,
            shape.groups, shape.latent_in_key, shape.window,
            shape.latent, block(shape.latent), shape.rope, block(shape.rope), shape.page_size, **self.tiling,
        )  # fmt: skip
        if self.splits > 1:
            grid = tokens * heads, triton.cdiv(shape.latent, MERGE_COLUMNS)
            merge[grid](shares, share_lse, out, lse, self.splits, shape.latent, MAX_SPLITS, MERGE_COLUMNS)
        return out, lse

    def _tiling(self, wide: bool) -> dict[str, int]:
        """Return the first tiling that fits in shared memory, which holds the queries and the keys in flight."""
        choices = [(64, 32, 3), (32, 16, 3)] * bool(wide) + [(16, 32, 3), (16, 16, 3), (16, 16, 1)]
        fits = (c for c in choices if (c[0] + 2 * c[1]) * self.row_bytes + (12 << 10) <= self.chip.shared_memory)
        rows, keys, stages = next(fits, choices[-1])
        return {"ROWS": rows, "KEYS": keys, "num_stages": stages, "num_warps": 8 if rows > 16 else 4}


@triton.jit(
    do_not_specialize=["heads", "causal"],
    do_not_specialize_on_alignment=["tile_sequences", "tile_firsts", "query_starts", "lengths", "page_starts", "pages"],
)
def attend(
    query: tl.tensor, query_token: int, query_head: int, query_rope: tl.tensor, rope_token: int, rope_head: int,
    cache: tl.tensor, out: tl.tensor, shares: tl.tensor, share_lse: tl.tensor,
    tile_sequences: tl.tensor, tile_firsts: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor,
    page_starts: tl.tensor, pages: tl.tensor, heads: int, causal: int, scale: float, MIN_SHARE: tl.constexpr,
    GROUPS: tl.constexpr, LATENT_IN_KEY: tl.constexpr, WINDOW: tl.constexpr,
    LATENT: tl.constexpr, LATENT_BLOCK: tl.constexpr, ROPE: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, split, splits = tl.load(tile_sequences + tl.program_id(0)), tl.program_id(1), tl.num_programs(1)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    length, own_pages = tl.load(lengths + sequence), pages + tl.load(page_starts + sequence)
    row = tl.load(tile_firsts + tl.program_id(0)) + tl.arange(0, ROWS)
    token, head = start + row // heads, tl.program_id(2) * heads + row % heads
    live = token < end
    visible = tl.where(live, length - causal * (end - 1 - token), 0)
    token = token.to(tl.int64)

    latent, rope = tl.arange(0, LATENT_BLOCK)[None, :], tl.arange(0, ROPE_BLOCK)[None, :]
    wanted = live[:, None] & (latent < LATENT)
    if LATENT_IN_KEY:
        asked = tl.load(query + (token * query_token + head * query_head)[:, None] + latent, wanted, 0.0)
    at = query_rope + (token * rope_token + head * rope_head)[:, None] + rope
    asked_rope = tl.load(at, live[:, None] & (rope < ROPE), 0.0)

    seen = tl.max(visible)
    share = tl.maximum(tl.cdiv(tl.cdiv(seen, splits), KEYS) * KEYS, MIN_SHARE)
    last = tl.minimum(seen, (split + 1) * share)
    peak = tl.full([ROWS], -1e30, tl.float32)  # With -inf, a difference would be NaN.
    mass, mixed = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, LATENT_BLOCK], tl.float32)
    for first in range(split * share, last, KEYS):
        key = first + tl.arange(0, KEYS)
        slot = tl.load(own_pages + key // PAGE, key < last, 0).to(tl.int64) * PAGE + key % PAGE
        rows = group_at(cache, slot[:, None] * GROUPS + tl.program_id(2), LATENT + ROPE)
        values = load_part(rows, (key < last)[:, None], 0, LATENT, LATENT_BLOCK, LATENT + ROPE, asked_rope.dtype)
        keys = load_part(rows, (key < last)[:, None], LATENT, ROPE, ROPE_BLOCK, LATENT + ROPE + 1, asked_rope.dtype)
        scores = tl.dot(asked_rope, tl.trans(keys), input_precision="ieee")
        if LATENT_IN_KEY:
            scores = tl.dot(asked, tl.trans(values), scores, input_precision="ieee")
        age = visible[:, None] - 1 - key[None, :]
        scores = tl.where((age >= 0) & (age < WINDOW), scores * scale, float("-inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - top[:, None]), tl.exp(peak - top)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None], input_precision="ieee")
        peak, mass = top, mass * shrink + tl.sum(weights, 1)

    divisor = tl.where(mass > 0, mass, 1.0)
    place = (token * heads * GROUPS + head) * splits + split
    tl.store(share_lse + place, tl.where(mass > 0, peak + tl.log(divisor), float("-inf")), live)
    if splits == 1:
        tl.store(out + place[:, None] * LATENT + latent, mixed / divisor[:, None], wanted)
    else:
        tl.store(shares + place[:, None] * LATENT + latent, mixed / divisor[:, None], wanted & (mass > 0)[:, None])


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
    parts = tl.load(at, (weights > 0)[:, None] & (column < LATENT)[None, :], 0.0)
    tl.store(out + row * LATENT + column, tl.sum(parts * weights[:, None], 0) / divisor, column < LATENT)
    tl.store(lse + row, tl.where(mass > 0, peak + tl.log(divisor), float("-inf")))
