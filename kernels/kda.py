"""Kimi Delta Attention (KDA): its interface, and its reference in plain torch.

Each head of a sequence keeps a matrix [key, value], into which the tokens up to some position are folded, and a ring
of its latest tokens' inputs. The ring serves the convolution, and is also the log of drafts. A chunk that is short
enough to hold drafts folds only its first token. The next step starts by folding the logged tokens before its own.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.types import NO_SLOT, PageTable

L2_EPSILON = 1e-6
CHUNK = 16  # The tokens that the chunked form takes at once.


@dataclass(frozen=True, slots=True)
class KdaShape:
    heads: int
    width: int  # Of a head's query, key and value.
    taps: int  # The length of the convolution.
    drafts: int  # The most tokens that a step may take back.
    lower_bound: float | None  # The log-decay is lower_bound * sigmoid(rate * x), or with None, -rate * softplus(x).
    epsilon: float  # Of the output's norm.


class KdaInputs(NamedTuple):
    """The projections' outputs, before any convolution, bias or activation. Each is [tokens, heads * width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor
    beta: Tensor  # [tokens, heads]
    gate: Tensor


class KdaWeights(NamedTuple):
    """All are dense, and in float32."""

    convolution: Tensor  # [heads, taps, 3 * width], for query, key and value. The last tap is the token's own.
    decay_rate: Tensor  # [heads]
    decay_bias: Tensor  # [heads, width]
    norm: Tensor  # [width]


class KdaState(NamedTuple):
    """All are dense, and in float32."""

    matrix: Tensor  # [states, 1, heads * width * width], each head's as [key, value].
    # [states, taps - 1 + drafts, heads * (4 * width + 1)]. A position's row is its remainder, and holds each head's
    # [query | key | value | decay | beta] as `KdaInputs` gave them.
    recent: Tensor
    folded: Tensor  # [states, 1, heads], the number of tokens that each matrix has taken in.


class Kda(Protocol):
    """Planned once per step, run once per layer."""

    def plan(self, table: PageTable) -> None: ...

    def run(self, inputs: KdaInputs, weights: KdaWeights, state: KdaState) -> Tensor:
        """Convolve, apply the delta rule, and return the gated and normed output [tokens, heads * width].

        A sequence at position 0 clears its state first. One whose state is `NO_SLOT` reads zeros and writes nothing.
        """


class Tokens(NamedTuple):
    """What the delta rule takes. Each is [heads, tokens, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor  # [heads, tokens, 1]

    def part(self, start: int, end: int | None = None) -> "Tokens":
        return Tokens(*(each[:, start:end] for each in self))


class ReferenceKda:
    def __init__(self, shape: KdaShape) -> None:
        self.shape = shape

    def plan(self, table: PageTable) -> None:
        assert table.states is not None
        starts = table.query_starts.tolist()
        self.sequences = list(zip(starts, starts[1:], table.lengths.tolist(), table.states.tolist(), strict=False))

    def run(self, inputs: KdaInputs, weights: KdaWeights, state: KdaState) -> Tensor:
        shape = self.shape
        *logged, gate = (each.unflatten(1, (shape.heads, -1)).float() for each in inputs)
        rows = torch.cat(logged, dim=2)
        out = torch.zeros_like(gate)
        for first, last, length, number in self.sequences:
            if last > first:
                own = [each.new_zeros(each.shape[1:]) if number == NO_SLOT else each[number] for each in state]
                out[first:last] = self._advance(rows[first:last], length - (last - first), weights, *own)
        out = F.rms_norm(out, [shape.width], weights.norm, shape.epsilon) * gate.sigmoid()
        return out.flatten(1).to(inputs.gate.dtype)

    def _advance(
        self, rows: Tensor, start: int, weights: KdaWeights, matrix: Tensor, recent: Tensor, folded: Tensor
    ) -> Tensor:
        """Take one sequence's rows [tokens, heads, 4 * width + 1] from position `start`, and update its state."""
        shape = self.shape
        if start == 0:
            for each in (matrix, recent, folded):
                each.zero_()
        matrix = matrix.view(shape.heads, shape.width, shape.width)
        recent = recent.unflatten(1, (shape.heads, -1))
        accepted = min(max(start - int(folded[0, 0]), 0), shape.drafts)
        earlier = torch.arange(start - accepted - (shape.taps - 1), start, device=rows.device)
        history = recent[earlier % len(recent)]  # The rows before position 0 are still zeros.
        tokens = activate(torch.cat([history, rows]), weights, shape)

        if len(rows) > 1 + shape.drafts:
            out = chunked(tokens, matrix)
            folded.fill_(start + len(rows))
        else:
            certain = recurrent(tokens.part(0, accepted + 1), matrix)
            out = torch.cat([certain, recurrent(tokens.part(accepted + 1), matrix.clone())], dim=1)
            folded.fill_(start + 1)
        positions = torch.arange(start, start + len(rows), device=rows.device)
        recent[positions[-len(recent) :] % len(recent)] = rows[-len(recent) :]
        return out[:, accepted:].transpose(0, 1)


def activate(rows: Tensor, weights: KdaWeights, shape: KdaShape) -> Tokens:
    """The first `taps - 1` rows only feed the convolution."""
    mixed, decay, beta = rows.transpose(0, 1).split([3 * shape.width, shape.width, 1], dim=2)
    convolved = (mixed.unfold(1, shape.taps, 1) * weights.convolution.mT[:, None]).sum(-1)
    query, key, value = F.silu(convolved).chunk(3, dim=2)
    query, key = (each * (each.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt() for each in (query, key))
    decay = decay[:, shape.taps - 1 :] + weights.decay_bias[:, None]
    rate = weights.decay_rate[:, None, None]
    log_decay = -rate * F.softplus(decay) if shape.lower_bound is None else shape.lower_bound * (rate * decay).sigmoid()
    return Tokens(query * shape.width**-0.5, key, value, log_decay, beta[:, shape.taps - 1 :].sigmoid())


def recurrent(tokens: Tokens, matrix: Tensor) -> Tensor:
    """Apply the delta rule token by token, to `matrix` in place. Returns [heads, tokens, width]."""
    out = torch.empty_like(tokens.value)
    for index in range(out.shape[1]):
        query, key, value, log_decay, beta = tokens.part(index, index + 1)
        matrix *= log_decay.exp().mT
        matrix += key.mT * (beta * (value - key @ matrix))
        out[:, index : index + 1] = query @ matrix
    return out


def chunked(tokens: Tokens, matrix: Tensor) -> Tensor:
    """Do as `recurrent` does, but find each chunk's corrections at once, from a triangular system."""
    outs = []
    for start in range(0, tokens.value.shape[1], CHUNK):
        query, key, value, log_decay, beta = tokens.part(start, start + CHUNK)
        count = key.shape[1]
        is_later = torch.ones(count, count, dtype=torch.bool, device=key.device).tril(-1)[..., None]
        # The log-decay from token j to token i is summed for each pair, since a difference of sums would lose digits.
        between = (log_decay[:, :, None] * is_later).cumsum(1).masked_fill(is_later.transpose(0, 1), -math.inf)
        decayed_keys = key[:, None] * between.exp()  # [heads, i, j, width]
        decay = log_decay.cumsum(1).exp()
        overlaps = beta * torch.einsum("hiw,hijw->hij", key, decayed_keys)
        errors = beta * (value - (key * decay) @ matrix)
        corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
        outs.append((query * decay) @ matrix + torch.einsum("hiw,hijw->hij", query, decayed_keys) @ corrections)
        matrix *= decay[:, -1:].mT
        matrix += decayed_keys[:, -1].mT @ corrections
    return torch.cat(outs, dim=1)
