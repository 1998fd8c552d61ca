"""Triton kernels that work on one token at a time: norms, activations, rotation and cache writes, and draws."""

import triton
import triton.language as tl

from latentserve.kernels.cuda.cache_rows import group_at, store_part
from latentserve.kernels.cuda.pdl import wait_for_inputs
from latentserve.kernels.types import Gating

CLAMPED_INPUTS = tl.constexpr(Gating.CLAMPED_INPUTS.value)
CLAMPED_SILU = tl.constexpr(Gating.CLAMPED_SILU.value)
SITU = tl.constexpr(Gating.SITU.value)


@triton.jit
def normalized(x: tl.tensor, weight: tl.tensor, width: int, epsilon: float) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / width + epsilon) * weight


@triton.jit
def norm(
    x: tl.tensor, stride: int, add: tl.tensor, weight: tl.tensor, out: tl.tensor, width: int, epsilon: float,
    BLOCK: tl.constexpr, launch_pdl: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(launch_pdl)
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < width
    values = tl.load(x + token * stride + column, inside, 0.0)
    if add is not None:
        values += tl.load(add + token * width + column, inside, 0.0)
        tl.store(x + token * stride + column, values, inside)
    result = normalized(values, tl.load(weight + column, inside, 0.0), width, epsilon)
    tl.store(out + token * width + column, result, inside)


@triton.jit
def soft_clamped(x: tl.tensor, limit: float) -> tl.tensor:
    """limit * tanh(x / limit). Near zero the closed form cancels, so a series serves there."""
    y = x / limit
    square = y * y
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, limit * (2 * tl.sigmoid(2 * y) - 1))


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, GATING: tl.constexpr, gate_limit: float, up_limit: float) -> tl.tensor:
    if GATING == SITU:
        result = soft_clamped(gate, gate_limit) * tl.sigmoid(gate) * soft_clamped(up, up_limit)
    elif GATING == CLAMPED_INPUTS:
        gate = tl.minimum(gate, gate_limit)
        result = gate * tl.sigmoid(gate) * tl.clamp(up, -up_limit, up_limit)
    elif GATING == CLAMPED_SILU:
        result = tl.minimum(gate * tl.sigmoid(gate), gate_limit) * tl.clamp(up, -up_limit, up_limit)
    else:
        result = gate * tl.sigmoid(gate) * up
    return result


@triton.jit
def activate(
    x: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr, HALVES: tl.constexpr, GATING: tl.constexpr,
    gate_limit: float, up_limit: float,
) -> None:  # fmt: skip
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)
    if HALVES:
        up = tl.load(x + 2 * token * width + column, column < width, 0.0).to(tl.float32)
        gate = tl.load(x + (2 * token + 1) * width + column, column < width, 0.0).to(tl.float32)
    else:
        both = 2 * first + tl.arange(0, 2 * BLOCK)
        pairs = tl.load(x + 2 * token * width + both, both < 2 * width, 0.0).to(tl.float32)
        gate, up = tl.split(tl.reshape(pairs, [BLOCK, 2]))
    tl.store(out + token * width + column, activated(gate, up, GATING, gate_limit, up_limit), column < width)


@triton.jit
def rotated(x: tl.tensor, cos_sin: tl.tensor) -> tl.tensor:
    """x: [rows, width]; cos_sin: [1, width]. Neighbours are pairs in both."""
    even, odd = tl.split(tl.reshape(x.to(tl.float32), [x.shape[0], x.shape[1] // 2, 2]))
    cos, sin = tl.split(tl.reshape(cos_sin, [1, x.shape[1] // 2, 2]))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)


@triton.jit(do_not_specialize=["heads"], do_not_specialize_on_alignment=["slots"])
def rotate_and_store(
    query: tl.tensor, token_stride: int, head_stride: int, heads: int, rows: tl.tensor, row_stride: int,
    weight: tl.tensor, epsilon: float, cos_sin: tl.tensor, slots: tl.tensor, cache: tl.tensor,
    LATENT: tl.constexpr, LATENT_BLOCK: tl.constexpr, ROPE: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    GROUPS: tl.constexpr, launch_pdl: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(launch_pdl)
    token, latent, rope = tl.program_id(0).to(tl.int64), tl.arange(0, LATENT_BLOCK), tl.arange(0, ROPE_BLOCK)[None, :]
    turn = tl.load(cos_sin + token * ROPE + rope, rope < ROPE, 0.0)
    for first in range(0, heads, 16):
        head = first + tl.arange(0, 16)[:, None]
        at, inside = query + token * token_stride + head * head_stride + rope, (head < heads) & (rope < ROPE)
        tl.store(at, rotated(tl.load(at, inside, 0.0), turn), inside)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        for group in range(GROUPS):
            source = rows + token * row_stride + group * (LATENT + ROPE)
            target = group_at(cache, slot * GROUPS + group, LATENT + ROPE)
            values = tl.load(source + latent, latent < LATENT, 0.0)
            if weight is not None:
                values = normalized(values, tl.load(weight + latent, latent < LATENT, 0.0), LATENT, epsilon)
            store_part(target, values, 0, LATENT, LATENT + ROPE)
            key = rotated(tl.load(source + LATENT + rope, rope < ROPE, 0.0), turn)
            store_part(target, tl.reshape(key, [ROPE_BLOCK]), LATENT, ROPE, LATENT + ROPE + 1)


@triton.jit
def scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def draw(logits: tl.tensor, keys: tl.tensor, drawn: tl.tensor, vocabulary: int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    first_key, second_key = tl.load(keys + 2 * row).to(tl.uint32), tl.load(keys + 2 * row + 1).to(tl.uint32)
    best, winners = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, vocabulary, BLOCK):
        token = first + tl.arange(0, BLOCK)
        bits = scramble(scramble(token.to(tl.uint32) ^ first_key) ^ second_key)
        u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # The winners have the smallest u, for which 1 - u rounds to the same value, so those use a series.
        wait = tl.where(u < 0.03, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
        score = tl.load(logits + row * vocabulary + token, token < vocabulary, float("-inf")) - tl.log(wait)
        winners, best = tl.where(score > best, token, winners), tl.where(score > best, score, best)
    tl.store(drawn + row, tl.max(tl.where(best == tl.max(best), winners, 0)))
