"""Kimi Delta Attention in Triton.

One kernel goes through a sequence token by token, with a head's matrix in registers. It is all that decodes and drafts
need, and it alone reads the state. Of a long chunk it takes only the tokens whose convolution reaches into the state,
and hands its matrix to the chunked delta rule for the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels import kda
from latentserve.kernels.cuda.chip import block
from latentserve.kernels.cuda.delta_rule import DeltaRule, Packing, TokenRows
from latentserve.kernels.kda import KdaInputs, KdaShape, KdaState, KdaWeights
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import NO_SLOT, Capacity, PageTable

LONG = 64  # From this many tokens, the chunked form repays its launches.
# With more threads than a head has channels, Triton repeats the convolution in each, and the registers spill.
WARPS = 4
# A sequence's row of the table has its first token, count of tokens, first position, state and place among long chunks.
FIELDS = tl.constexpr(5)
L2_EPSILON = tl.constexpr(kda.L2_EPSILON)


class LongChunks(NamedTuple):
    """The tokens that are left to the chunked form."""

    packing: Packing
    tokens: Tensor  # Their indices in the step.
    kept: Tensor  # The long chunks that have a state.
    states: Tensor  # Their states' numbers.


class TritonKda:
    def __init__(
        self, shape: KdaShape, device: torch.device, fixed: Capacity | None, delta_rule: Callable[[], DeltaRule] | None
    ) -> None:
        """`delta_rule` gives the kernel that is now selected. Without it, long chunks go token by token too."""
        self.shape = shape
        self.device = device
        self.delta_rule = delta_rule
        self.sizes = shape.heads, shape.width, block(shape.width)
        self.fixed = torch.zeros(fixed.sequences, FIELDS.value, dtype=torch.int32, device=device) if fixed else None

    def plan(self, table: PageTable) -> None:
        assert table.states is not None
        starts, states = table.query_starts.numpy(), table.states.numpy()
        counts = np.diff(starts)
        # A graph has the same launches for any lengths.
        is_long = (counts >= LONG) & (self.fixed is None and self.delta_rule is not None)
        places = np.where(is_long, is_long.cumsum() - 1, -1)
        self.table = self._upload(np.stack([starts[:-1], counts, table.lengths.numpy() - counts, states, places], 1))
        if self.fixed is not None:
            self.table = self.fixed[: len(counts)].copy_(self.table)
        self.long = None
        if is_long.any():
            tokens = list(map(np.arange, starts[:-1][is_long] + self.shape.taps, starts[1:][is_long]))
            kept = is_long & (states != NO_SLOT)
            indices = map(self._upload, [np.concatenate(tokens), places[kept], states[kept]])
            self.long = LongChunks(Packing.of(list(map(len, tokens)), self.device), *indices)

    def run(self, inputs: KdaInputs, weights: KdaWeights, state: KdaState) -> Tensor:
        shape, long = self.shape, self.long
        out = inputs.gate.new_empty(inputs.gate.shape)
        given = tuple(inputs), tuple(each.stride(0) for each in inputs), tuple(weights)
        handed = state.matrix.new_empty(len(long.packing.starts) - 1 if long else 1, shape.heads, *[shape.width] * 2)
        recur[len(self.table), shape.heads](
            *given, *state, self.table, handed, out,
            *self.sizes, shape.taps, shape.lower_bound, shape.drafts, shape.epsilon, num_warps=WARPS,
        )  # fmt: skip
        if long and self.delta_rule:
            grid = len(long.tokens), shape.heads
            rows = TokenRows.empty(*grid, shape.width, out.dtype, self.device)
            activate_rows[grid](*given, long.tokens, *rows, *self.sizes, shape.taps, shape.lower_bound, num_warps=1)
            read, matrices = self.delta_rule()(rows, handed, long.packing)
            gate_rows[grid](*given, long.tokens, read, out, *self.sizes, shape.epsilon, num_warps=1)
            state.matrix[long.states] = matrices[long.kept].flatten(1)[:, None]
        return out

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values.astype(np.int32)), self.device)


@triton.jit
def recur(
    inputs: tl.tuple, strides: tl.tuple, weights: tl.tuple, matrices: tl.tensor, recent: tl.tensor, folded: tl.tensor,
    table: tl.tensor, handed: tl.tensor, out: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    TAPS: tl.constexpr, LOWER_BOUND: tl.constexpr, DRAFTS: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    """Advance one head of one sequence. Indices count from the chunk's first token, so the logged ones are negative."""
    fields = table + tl.program_id(0) * FIELDS
    first = tl.load(fields).to(tl.int64)
    count = tl.load(fields + 1)
    start = tl.load(fields + 2)
    number = tl.load(fields + 3).to(tl.int64)
    place = tl.load(fields + 4).to(tl.int64)
    if count == 0:
        return
    head = tl.program_id(1)
    column = tl.arange(0, BLOCK)
    cells = column[:, None] * WIDTH + column[None, :]
    is_cell = (column < WIDTH)[:, None] & (column < WIDTH)[None, :]
    RING: tl.constexpr = TAPS - 1 + DRAFTS
    own = number * HEADS + head
    ring = recent + (number * RING * HEADS + head) * (4 * WIDTH + 1)
    past = tl.where(number >= 0, start, 0)  # The tokens that the state has seen.

    matrix = tl.load(matrices + own * WIDTH * WIDTH + cells, is_cell & (past > 0), 0.0)
    accepted = tl.minimum(tl.maximum(past - tl.load(folded + own, past > 0, 0.0).to(tl.int32), 0), DRAFTS)
    certain = tl.where(count > 1 + DRAFTS, count, 1)
    end = tl.where(place >= 0, TAPS, count)
    for index in range(-accepted, end):
        query, key, value, log_decay, beta = activate(
            inputs, strides, weights, first, index, ring, past, HEADS, WIDTH, BLOCK, TAPS, LOWER_BOUND, RING
        )
        decay = tl.exp(log_decay)
        error = beta * (value - tl.sum((key * decay)[:, None] * matrix, 0))
        matrix = matrix * decay[:, None] + key[:, None] * error[None, :]
        if index >= 0:
            read = tl.sum(query[:, None] * matrix, 0)
            store_gated(inputs, strides, weights, first + index, read, out, HEADS, WIDTH, BLOCK, EPSILON)
        if (index == certain - 1) & (number >= 0):
            tl.store(matrices + own * WIDTH * WIDTH + cells, matrix, is_cell)
    if place >= 0:
        tl.store(handed + (place * HEADS + head) * WIDTH * WIDTH + cells, matrix, is_cell)

    tl.debug_barrier()  # Every thread has read the ring.
    if number >= 0:
        tl.store(folded + own, (start + certain).to(tl.float32))
        logged = tl.where(start == 0, RING, tl.minimum(count, RING))  # A new sequence clears the other rows.
        for index in range(count - logged, count):
            row = ring + (start + index + RING) % RING * HEADS * (4 * WIDTH + 1)
            for part in tl.static_range(5):
                size = WIDTH if part < 4 else 1
                own_input = inputs[part] + (first + index) * strides[part] + head * size
                values = tl.load(own_input + column, (column < size) & (index >= 0), 0.0)
                tl.store(row + part * WIDTH + column, values, column < size)


@triton.jit
def activate_rows(
    inputs: tl.tuple, strides: tl.tuple, weights: tl.tuple, tokens: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    values: tl.tensor, log_decays: tl.tensor, betas: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, TAPS: tl.constexpr, LOWER_BOUND: tl.constexpr,
) -> None:  # fmt: skip
    """Write the `TokenRows` of tokens whose whole convolution lies in this step."""
    first = tl.load(tokens + tl.program_id(0)).to(tl.int64) - TAPS
    query, key, value, log_decay, beta = activate(
        inputs, strides, weights, first, TAPS, None, 0, HEADS, WIDTH, BLOCK, TAPS, LOWER_BOUND, 0
    )
    row = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1)
    column = tl.arange(0, BLOCK)
    tl.store(queries + row * WIDTH + column, query, column < WIDTH)
    tl.store(keys + row * WIDTH + column, key, column < WIDTH)
    tl.store(values + row * WIDTH + column, value, column < WIDTH)
    tl.store(log_decays + row * WIDTH + column, log_decay, column < WIDTH)
    tl.store(betas + row, beta)


@triton.jit
def gate_rows(
    inputs: tl.tuple, strides: tl.tuple, weights: tl.tuple, tokens: tl.tensor, reads: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1)
    column = tl.arange(0, BLOCK)
    read = tl.load(reads + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    token = tl.load(tokens + tl.program_id(0)).to(tl.int64)
    store_gated(inputs, strides, weights, token, read, out, HEADS, WIDTH, BLOCK, EPSILON)


@triton.jit
def activate(
    inputs: tl.tuple, strides: tl.tuple, weights: tl.tuple, first: tl.tensor, index: tl.tensor, ring: tl.tensor,
    past: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TAPS: tl.constexpr,
    LOWER_BOUND: tl.constexpr, RING: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return one token's query, key, value, log-decay and beta, for this program's head."""
    head = tl.program_id(1)
    column = tl.arange(0, BLOCK)
    query = convolve(inputs, strides, weights, first, index, ring, past, 0, HEADS, WIDTH, BLOCK, TAPS, RING)
    key = convolve(inputs, strides, weights, first, index, ring, past, 1, HEADS, WIDTH, BLOCK, TAPS, RING)
    value = convolve(inputs, strides, weights, first, index, ring, past, 2, HEADS, WIDTH, BLOCK, TAPS, RING)
    query *= tl.rsqrt(tl.sum(query * query) + L2_EPSILON) * WIDTH**-0.5
    key *= tl.rsqrt(tl.sum(key * key) + L2_EPSILON)

    rate = tl.load(weights[1] + head)
    decay = load_input(inputs, strides, first, index, ring, past, 3, HEADS, WIDTH, BLOCK, RING)
    decay += tl.load(weights[2] + head * WIDTH + column, column < WIDTH, 0.0)
    if LOWER_BOUND is None:
        log_decay = -rate * (tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay))))
    else:
        log_decay = LOWER_BOUND * tl.sigmoid(rate * decay)
    beta = load_input(inputs, strides, first, index, ring, past, 4, HEADS, WIDTH, 1, RING)
    return query, key, value, log_decay, tl.sum(tl.sigmoid(beta))


@triton.jit
def convolve(
    inputs: tl.tuple, strides: tl.tuple, weights: tl.tuple, first: tl.tensor, index: tl.tensor, ring: tl.tensor,
    past: tl.tensor, PART: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    TAPS: tl.constexpr, RING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    column = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        taps = weights[0] + ((tl.program_id(1) * TAPS + tap) * 3 + PART) * WIDTH
        earlier = index + (tap + 1 - TAPS)
        values = load_input(inputs, strides, first, earlier, ring, past, PART, HEADS, WIDTH, BLOCK, RING)
        total += tl.load(taps + column, column < WIDTH, 0.0) * values
    return total * tl.sigmoid(total)


@triton.jit
def load_input(
    inputs: tl.tuple, strides: tl.tuple, first: tl.tensor, index: tl.tensor, ring: tl.tensor, past: tl.tensor,
    PART: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, RING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load one of a token's `KdaInputs`: from the step, or from the ring, or as zeros before position 0."""
    SIZE: tl.constexpr = WIDTH if PART < 4 else 1
    column = tl.arange(0, BLOCK)
    # The clamp changes no value. Without it, `recur` spills registers on sm_80.
    own_input = inputs[PART] + (first + tl.maximum(index, 0)) * strides[PART] + tl.program_id(1) * SIZE
    values = tl.load(own_input + column, (column < SIZE) & (index >= 0), 0.0).to(tl.float32)
    if ring is not None:
        row = ring + (past + index) % RING * HEADS * (4 * WIDTH + 1)
        values += tl.load(row + PART * WIDTH + column, (column < SIZE) & (index < 0) & (past + index >= 0), 0.0)
    return values


@triton.jit
def store_gated(
    inputs: tl.tuple, strides: tl.tuple, weights: tl.tuple, token: tl.tensor, read: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    """Norm and gate what one token has read from this program's head."""
    column = tl.arange(0, BLOCK)
    own = tl.program_id(1) * WIDTH + column
    gate = tl.load(inputs[5] + token * strides[5] + own, column < WIDTH, 0.0).to(tl.float32)
    normed = read * tl.rsqrt(tl.sum(read * read) / WIDTH + EPSILON) * tl.load(weights[3] + column, column < WIDTH, 0.0)
    tl.store(out + token * HEADS * WIDTH + own, normed * tl.sigmoid(gate), column < WIDTH)
