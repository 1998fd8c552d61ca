"""Hyper-connections in Triton, as `kernels/hyper.py` defines them.

One kernel mixes and projects a slab of columns, so that even one token spreads over the GPU. Another finishes a token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda.chip import block
from latentserve.kernels.cuda.rows import normalized
from latentserve.kernels.hyper import HyperConnection

TOKENS = 16
SLAB = 128  # The columns of each stream that one program takes,
COLUMNS = 32  # this many at a time.


def read_streams(
    rows: Tensor, connection: HyperConnection, update: Tensor | None, pending: Tensor | None, lagging: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens, streams, hidden = len(rows), connection.streams, len(connection.norm)
    slabs = triton.cdiv(hidden, SLAB)
    sums = block(len(connection.bias) + 1)  # The projections, and then the sum of squares.
    partial = rows.new_empty(tokens, slabs, sums, dtype=torch.float32)
    x = rows.new_empty(tokens, hidden)
    coefficients = partial.new_empty(tokens, streams * (streams + 1))
    shape = hidden, streams, triton.next_power_of_2(streams), sums
    write_and_project[triton.cdiv(tokens, TOKENS), slabs](
        rows, tokens, update, pending, connection.projection, partial, *shape, TOKENS, SLAB, COLUMNS, num_stages=1
    )
    finish_token[(tokens,)](
        rows, partial, connection.bias, connection.norm, connection.norm_epsilon, connection.epsilon, x, coefficients,
        lagging, *shape, connection.rounds, slabs, triton.next_power_of_2(slabs), block(hidden), num_warps=8,
    )  # fmt: skip
    return x, coefficients


@triton.jit(do_not_specialize=["tokens"])
def write_and_project(
    rows: tl.tensor, tokens: int, update: tl.tensor, pending: tl.tensor, projection: tl.tensor, partial: tl.tensor,
    HIDDEN: tl.constexpr, STREAMS: tl.constexpr, STREAM_BLOCK: tl.constexpr, SUMS: tl.constexpr,
    TOKENS: tl.constexpr, SLAB: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    OUTPUTS: tl.constexpr = STREAMS * (STREAMS + 2)
    own = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    token, stream = own[:, None, None], tl.arange(0, STREAM_BLOCK)[None, :, None]
    output = tl.arange(0, SUMS)[None, :]
    sums = tl.zeros([TOKENS, SUMS], tl.float32)
    squares = tl.zeros([TOKENS], tl.float32)
    for first in range(0, SLAB, COLUMNS):
        column = (tl.program_id(1) * SLAB + first + tl.arange(0, COLUMNS))[None, None, :]
        place = stream * HIDDEN + column
        is_place = (stream < STREAMS) & (column < HIDDEN)
        at = rows + token * STREAMS * HIDDEN
        if update is not None:
            weights = pending + token * STREAMS * (STREAMS + 1) + stream
            has_weight, has_value = (token < tokens) & (stream < STREAMS), (token < tokens) & (column < HIDDEN)
            mixed = tl.load(weights, has_weight, 0.0) * tl.load(update + token * HIDDEN + column, has_value, 0.0)
            for source in tl.static_range(STREAMS):
                old = tl.load(at + source * HIDDEN + column, has_value, 0.0)
                mixed += tl.load(weights + (source + 1) * STREAMS, has_weight, 0.0) * old
            values = mixed.to(rows.dtype.element_ty)
            tl.debug_barrier()  # Other threads read the values that this one overwrites.
            tl.store(at + place, values, (token < tokens) & is_place)
        else:
            values = tl.load(at + place, (token < tokens) & is_place, 0.0)
        flat = tl.reshape(values.to(tl.float32), [TOKENS, STREAM_BLOCK * COLUMNS])
        inputs = tl.reshape(tl.where(is_place, place, -1), [STREAM_BLOCK * COLUMNS, 1])
        matrix = tl.load(projection + output * STREAMS * HIDDEN + inputs, (inputs >= 0) & (output < OUTPUTS), 0.0)
        sums = tl.dot(flat, matrix, sums, input_precision="tf32x3")
        squares += tl.sum(flat * flat, 1)
    target = partial + (own[:, None] * tl.num_programs(1) + tl.program_id(1)) * SUMS + output
    tl.store(target, tl.where(output == OUTPUTS, squares[:, None], sums), own[:, None] < tokens)


@triton.jit
def finish_token(
    rows: tl.tensor, partial: tl.tensor, bias: tl.tensor, norm: tl.tensor, norm_epsilon: float, epsilon: float,
    x: tl.tensor, coefficients: tl.tensor, lagging: tl.tensor, HIDDEN: tl.constexpr, STREAMS: tl.constexpr,
    STREAM_BLOCK: tl.constexpr, SUMS: tl.constexpr, ROUNDS: tl.constexpr, SLABS: tl.constexpr,
    SLAB_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    OUTPUTS: tl.constexpr = STREAMS * (STREAMS + 2)
    token, slab, output = tl.program_id(0).to(tl.int64), tl.arange(0, SLAB_BLOCK)[:, None], tl.arange(0, SUMS)
    sums = tl.sum(tl.load(partial + (token * SLABS + slab) * SUMS + output[None, :], slab < SLABS, 0.0), 0)
    squares = tl.sum(tl.where(output == OUTPUTS, sums, 0.0))
    logits = sums * tl.rsqrt(squares / (STREAMS * HIDDEN) + norm_epsilon)
    logits += tl.load(bias + output, output < OUTPUTS, 0.0)

    own = coefficients + token * STREAMS * (STREAMS + 1)
    tl.store(own + output - STREAMS, 2 * tl.sigmoid(logits), (output >= STREAMS) & (output < 2 * STREAMS))
    source, target = tl.arange(0, STREAM_BLOCK)[:, None], tl.arange(0, STREAM_BLOCK)[None, :]
    inside = (source < STREAMS) & (target < STREAMS)
    place = (source + 1) * STREAMS + target
    mix = tl.sum(tl.where(output[None, None, :] == (STREAMS + place)[:, :, None], logits[None, None, :], 0.0), 2)
    mix = tl.where(target < STREAMS, mix, float("-inf"))
    mix = tl.exp(mix - tl.max(mix, 1, keep_dims=True))
    mix = tl.where(inside, mix / tl.sum(mix, 1, keep_dims=True) + epsilon, 0.0)
    mix /= tl.sum(mix, 0, keep_dims=True) + epsilon
    for _ in range(ROUNDS - 1):
        mix /= tl.sum(mix, 1, keep_dims=True) + epsilon
        mix /= tl.sum(mix, 0, keep_dims=True) + epsilon
    tl.store(own + place, mix, inside)

    column = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(STREAMS):
        if lagging is None:
            weight = tl.sigmoid(tl.sum(tl.where(output == stream, logits, 0.0))) + epsilon
        else:
            weight = tl.load(lagging + token * STREAMS + stream)
        total += weight * tl.load(rows + (token * STREAMS + stream) * HIDDEN + column, column < HIDDEN, 0.0)
    result = normalized(total, tl.load(norm + column, column < HIDDEN, 0.0), HIDDEN, norm_epsilon)
    tl.store(x + token * HIDDEN + column, result, column < HIDDEN)
    if lagging is not None:
        tl.debug_barrier()  # Other threads read the weights that this one overwrites.
        tl.store(lagging + token * STREAMS + output, tl.sigmoid(logits) + epsilon, output < STREAMS)
