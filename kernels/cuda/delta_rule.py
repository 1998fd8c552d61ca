"""The chunked form of KDA's delta rule, for prefill: in Triton, and through flash-linear-attention.

Our first kernel works out, for all chunks at once, how the tokens of a chunk act on each other. The second carries the
matrix from chunk to chunk, with a few small matmuls for each.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda.chip import block
from latentserve.kernels.transfer import upload

CHUNK = tl.constexpr(16)
VALUE_COLUMNS = 32  # A program carries this many of a matrix's columns.


class TokenRows(NamedTuple):
    """Activated tokens, dense. Each is [tokens, heads, width], but for beta. The last two are in float32."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor  # [tokens, heads]

    @classmethod
    def empty(cls, tokens: int, heads: int, width: int, dtype: torch.dtype, device: torch.device) -> "TokenRows":
        wide = [torch.empty(tokens, heads, width, dtype=each, device=device) for each in [dtype] * 3 + [torch.float32]]
        return cls(*wide, wide[-1].new_empty(tokens, heads))  # type: ignore[call-arg]


class Packing(NamedTuple):
    """Where the sequences lie among the tokens."""

    host_starts: Tensor  # [sequences + 1]
    starts: Tensor  # The same, on the device.
    chunks: Tensor  # [chunks, 2]: each one's first token, and its sequence's end.

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Packing":
        starts = torch.tensor([0, *lengths]).cumsum(0).int()
        bounds = zip(starts.tolist(), starts[1:].tolist(), strict=False)
        chunks = [(first, end) for start, end in bounds for first in range(start, end, CHUNK.value)]
        return cls(starts, upload(starts, device), upload(torch.tensor(chunks, dtype=torch.int32), device))


# Takes each sequence's matrices [sequences, heads, key, value]. Returns what the tokens read, and the new matrices.
DeltaRule = Callable[[TokenRows, Tensor, Packing], tuple[Tensor, Tensor]]


def delta_rule(rows: TokenRows, matrices: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    tokens, heads, width = rows.key.shape
    sizes = heads, width, block(width)
    decays, last_keys = (torch.empty_like(rows.log_decay) for _ in range(2))
    solutions, scores = (rows.beta.new_empty(tokens, heads, CHUNK.value) for _ in range(2))
    found = decays, last_keys, solutions, scores
    solve_chunks[len(packing.chunks), heads](*rows[:2], *rows[3:], packing.chunks, *found, *sizes, num_warps=2)
    reads, final = torch.empty_like(rows.value), torch.empty_like(matrices)
    precision = "ieee" if reads.dtype == torch.float32 else "tf32"
    carry_matrix[triton.cdiv(width, VALUE_COLUMNS), heads, len(matrices)](
        *rows[:3], *found, packing.starts, matrices, final, reads, *sizes, VALUE_COLUMNS, precision, num_stages=2
    )
    return reads, final


def fla_delta_rule(rows: TokenRows, matrices: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    from fla.ops.kda import chunk_kda  # If it does not load, that fails its trial and not the start.

    reads, final = chunk_kda(
        *(each[None] for each in rows), scale=1.0, initial_state=matrices, output_final_state=True,
        cu_seqlens=packing.starts, cu_seqlens_cpu=packing.host_starts,
    )  # fmt: skip
    return reads[0], final


@triton.jit
def solve_chunks(
    queries: tl.tensor, keys: tl.tensor, log_decays: tl.tensor, betas: tl.tensor, chunks: tl.tensor, decays: tl.tensor,
    last_keys: tl.tensor, solutions: tl.tensor, scores: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For each token of one chunk, write four rows.

    `decays` has the decay since the chunk's start, and `last_keys` the token's key, decayed to the chunk's end.
    `solutions` maps the chunk's errors against the incoming matrix to this token's correction, and `scores` maps the
    corrections to what it reads. Decays are only ever multiplied, so that no gate is too strong for float32.
    """
    first = tl.load(chunks + 2 * tl.program_id(0)).to(tl.int64)
    count = tl.minimum(tl.load(chunks + 2 * tl.program_id(0) + 1) - first, CHUNK).to(tl.int32)
    head = tl.program_id(1)
    column = tl.arange(0, BLOCK)
    token = tl.arange(0, CHUNK)
    since_start = tl.full([BLOCK], 1.0, tl.float32)
    decayed_keys = tl.zeros([CHUNK, BLOCK], tl.float32)
    solved = tl.zeros([CHUNK, CHUNK], tl.float32)
    for index in range(count):
        row = (first + index) * HEADS + head
        query = tl.load(queries + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        key = tl.load(keys + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        decay = tl.exp(tl.load(log_decays + row * WIDTH + column, column < WIDTH, 0.0))
        since_start *= decay
        decayed_keys = tl.where(token[:, None] == index, key[None, :], decayed_keys * decay[None, :])
        overlaps = tl.sum(decayed_keys * key[None, :], 1)
        solution = tl.load(betas + row) * ((token == index).to(tl.float32) - tl.sum(overlaps[:, None] * solved, 0))
        solved = tl.where(token[:, None] == index, solution[None, :], solved)
        tl.store(decays + row * WIDTH + column, since_start, column < WIDTH)
        tl.store(solutions + row * CHUNK + token, solution)
        tl.store(scores + row * CHUNK + token, tl.sum(decayed_keys * query[None, :], 1))
    cells = ((first + token[:, None]) * HEADS + head) * WIDTH + column[None, :]
    tl.store(last_keys + cells, decayed_keys, (token < count)[:, None] & (column < WIDTH)[None, :])


@triton.jit
def carry_matrix(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, decays: tl.tensor, last_keys: tl.tensor,
    solutions: tl.tensor, scores: tl.tensor, starts: tl.tensor, initial: tl.tensor, final: tl.tensor, reads: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Take some columns of one head's matrix through a sequence's chunks."""
    head = tl.program_id(1)
    sequence = tl.program_id(2).to(tl.int64)
    channel = tl.arange(0, BLOCK)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    token = tl.arange(0, CHUNK)
    cells = ((sequence * HEADS + head) * WIDTH + channel[:, None]) * WIDTH + column[None, :]
    is_cell = (channel < WIDTH)[:, None] & (column < WIDTH)[None, :]
    matrix = tl.load(initial + cells, is_cell, 0.0)
    end = tl.load(starts + sequence + 1)
    for first in range(tl.load(starts + sequence), end, CHUNK):
        rows = ((first + token).to(tl.int64) * HEADS + head)[:, None]
        is_live = (first + token < end)[:, None]
        by_key, has_key = rows * WIDTH + channel[None, :], is_live & (channel < WIDTH)[None, :]
        by_value, has_value = rows * WIDTH + column[None, :], is_live & (column < WIDTH)[None, :]
        decay = tl.load(decays + by_key, has_key, 0.0)
        key = tl.load(keys + by_key, has_key, 0.0) * decay
        query = tl.load(queries + by_key, has_key, 0.0) * decay
        solution = tl.load(solutions + rows * CHUNK + token[None, :], is_live, 0.0)
        score = tl.load(scores + rows * CHUNK + token[None, :], is_live, 0.0)

        errors = tl.load(values + by_value, has_value, 0.0) - tl.dot(key, matrix, input_precision=PRECISION)
        corrections = tl.dot(solution, errors, input_precision=PRECISION)
        read = tl.dot(query, matrix, input_precision=PRECISION)
        tl.store(reads + by_value, tl.dot(score, corrections, read, input_precision=PRECISION), has_value)

        last = (tl.minimum(first + CHUNK, end) - 1).to(tl.int64) * HEADS + head
        matrix *= tl.load(decays + last * WIDTH + channel, channel < WIDTH, 0.0)[:, None]
        last_key = tl.load(last_keys + by_key, has_key, 0.0)
        matrix = tl.dot(tl.trans(last_key), corrections, matrix, input_precision=PRECISION)
    tl.store(final + cells, matrix, is_cell)
