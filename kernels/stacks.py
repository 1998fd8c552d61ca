"""Stacks of quantized matrices as the reference and the Triton kernels hold them.

    data, high              [count, outputs, words]. The low 8, 4 or 2 bits of the codes, and any other 2 or 1.
    scales, zeros, offsets  [count, blocks, outputs]
    steps                   [count, bytes, outputs]. Each group's step and then its offset's, end to end.
    order                   [count, inputs], if the format is reordered.

A word has eight codes, so it has a byte for each of their bits. A chunk's pairs of inputs are dealt out in turn to its
four words, as a tensor core deals them out to four threads. A pair's first code is in the word's low half and its
second in the high half, so that one mask takes out both. Words and bytes fill from the lowest bit up.

A tile needs few scales of each row, so there the outputs come last, to be read together.

FP8's `data` has a byte for each input, in their order. With a codebook, a row of `data` is its keys end to end, in
32-bit words, and the part `codebook` holds the entries, once for the whole stack.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.formats import CHUNK, WeightFormat
from latentserve.kernels.quantized import BY_BLOCK, Quantized, Weight, codebook_entries
from latentserve.kernels.types import Matrices

WEIGHTS_AT_ONCE = 1 << 24  # This bounds the copies that packing makes.
BY_ROW = ("codes", "high")
BY_MATRIX = ("codebook", "order")  # These parts have no dimension of outputs.
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By the bits of a code that they hold.


def pack(
    matrices: Iterable[Weight], count: int, outputs: int, inputs: int, format: WeightFormat, device: torch.device
) -> Matrices:
    stacks = empty_order(format, count, inputs, device)
    rows_at_once = max(1, WEIGHTS_AT_ONCE // inputs)
    for number, matrix in enumerate(matrices):
        assert isinstance(matrix, Quantized) and matrix.format == format
        if matrix.order is not None:
            stacks["order"][number] = matrix.order
        for first in range(0, max(1, outputs), rows_at_once):  # A matrix with no rows still has its parts.
            rows = slice(first, first + rows_at_once)
            for name, part in compact(matrix[rows], device).items():
                if name not in stacks:
                    shape = (outputs, part.shape[1]) if name in BY_ROW else (part.shape[1], outputs)
                    stacks[name] = part.new_empty(count, *shape)
                outputs_first(name, stacks[name][number])[rows] = part
    if format.codebook:
        stacks["codebook"] = codebook_entries(format.codebook, device)
    return Matrices(stacks.pop("codes"), count, outputs, inputs, format, stacks)


def empty_order(format: WeightFormat, count: int, inputs: int, device: torch.device) -> dict[str, Tensor]:
    return {"order": torch.empty(count, inputs, dtype=torch.int32, device=device)} if format.reordered else {}


def dequantize(weights: Matrices, number: int, rows: slice | Tensor = slice(None)) -> Tensor:
    """Dequantize to float32, with the columns as they are held.

    This neither waits for the device nor copies to it, so a CUDA graph can capture it.
    """
    matrix = unpack(weights, number, rows).without_codebook(weights.parts.get("codebook"))
    if matrix.format.table:  # `Quantized` would copy the table to the device.
        format = replace(matrix.format, table=(), bits=8, zero=128)
        matrix = replace(matrix, format=format, codes=look_up(matrix.codes, matrix.format.table))
    return matrix.dequantize()


def look_up(codes: Tensor, table: tuple[int, ...]) -> Tensor:
    """Return each code's table entry plus 128. Each half of the table is one scalar argument of the launch."""
    entries = bytes(entry + 128 for entry in table)
    low, high = (int.from_bytes(half, "little", signed=True) for half in (entries[:8], entries[8:]))
    return (torch.where(codes < 8, low, high) >> (codes & 7) * 8).to(torch.uint8)


def unpack(weights: Matrices, number: int, rows: slice | Tensor = slice(None)) -> Quantized:
    format = weights.format
    assert format
    parts = {
        name: outputs_first(name, part[number])[rows] for name, part in weights.parts.items() if name not in BY_MATRIX
    }
    if format.e4m3:
        return Quantized(format, weights.data[number, rows], **parts)
    if format.step_bits:
        parts |= unpack_steps(parts["steps"], format, format.groups(weights.inputs))
    if format.codebook:
        keys = unpack_keys(weights.data[number, rows], format.codebook.key_bits, weights.inputs // format.run)
        return Quantized(format, keys, **parts)
    codes = unpack_codes(weights.data[number, rows])
    if "high" in parts:
        codes |= unpack_codes(parts.pop("high")) << low_bits(format)
    return Quantized(format, codes[:, : weights.inputs], **parts)


def compact(matrix: Quantized, device: torch.device) -> dict[str, Tensor]:
    """Return the matrix's parts as a stack holds them, but with the outputs first."""
    format = matrix.format
    parts = {name: part.to(device) for name, part in matrix.parts.items()}
    held = {name: parts[name] for name in BY_BLOCK if name in parts}
    low = low_bits(format)
    if format.codebook:
        held["codes"] = pack_keys(parts["codes"], format.codebook.key_bits)
    else:
        held["codes"] = parts["codes"] if format.e4m3 else pack_codes(parts["codes"] & (1 << low) - 1, low)
    if format.bits > low:
        held["high"] = pack_codes(parts["codes"] >> low, format.bits - low)
    if format.step_bits:
        steps = [parts[name] for name in step_names(format)]
        held["steps"] = join(torch.stack(steps, dim=2).flatten(1), format.step_bits)
    return held


def outputs_first(name: str, part: Tensor) -> Tensor:
    return part if name in BY_ROW else part.T


def low_bits(format: WeightFormat) -> int:
    return max(width for width in WORDS if width <= format.bits)


def pack_codes(codes: Tensor, width: int) -> Tensor:
    """Pack codes [outputs, inputs] into [outputs, words]."""
    chunks = F.pad(codes, (0, -codes.shape[1] % CHUNK)).unflatten(1, (-1, 4, 4, 2))
    dealt = chunks.permute(0, 1, 3, 4, 2).flatten(1)
    # With no rows, `contiguous` would keep strides that the view refuses.
    return join(dealt, width).clone(memory_format=torch.contiguous_format).view(WORDS[width])


def unpack_codes(words: Tensor) -> Tensor:
    dealt = split(words.view(torch.uint8), words.element_size())
    return dealt.unflatten(1, (-1, 4, 2, 4)).permute(0, 1, 4, 2, 3).flatten(1)


def pack_keys(keys: Tensor, width: int) -> Tensor:
    """Put keys of `width` bits end to end. Each is added to the word in which it starts, and its rest to the next."""
    starts = torch.arange(keys.shape[1], dtype=torch.int32, device=keys.device) * width
    words = keys.new_zeros(len(keys), -(-keys.shape[1] * width // 32) + 1)
    words.index_add_(1, starts // 32, keys << starts % 32)
    words.index_add_(1, starts // 32 + 1, keys >> 1 >> 31 - starts % 32)
    return words[:, :-1]


def unpack_keys(words: Tensor, width: int, count: int) -> Tensor:
    starts = torch.arange(count, device=words.device) * width
    pairs = torch.stack([words, words.roll(-1, 1)], dim=2).view(torch.int64)[..., 0]
    return (pairs[:, starts // 32] >> starts % 32 & (1 << width) - 1).int()


def step_names(format: WeightFormat) -> list[str]:
    return ["steps", "offset_steps"] if format.has_offsets else ["steps"]


def unpack_steps(packed: Tensor, format: WeightFormat, groups: int) -> dict[str, Tensor]:
    names = step_names(format)
    steps = split(packed, format.step_bits)[:, : groups * len(names)]
    return {name: steps[:, place :: len(names)] for place, name in enumerate(names)}


def join(fields: Tensor, width: int) -> Tensor:
    """Put the low `width` bits of each byte end to end, along the last dimension."""
    if 8 % width:  # Six bits are three pairs, and pairs never straddle bytes.
        return join(cut(fields, width, 2), 2)
    per_byte = 8 // width
    fields = F.pad(fields, (0, -fields.shape[-1] % per_byte))
    packed = fields[..., ::per_byte].clone()
    for place in range(1, per_byte):
        packed |= fields[..., place::per_byte] << place * width
    return packed


def split(packed: Tensor, width: int) -> Tensor:
    """Undo `join`. Padding may add fields at the end."""
    if 8 % width == 0:
        return cut(packed, 8, width)
    pairs = cut(packed, 8, 2)
    pairs = pairs[..., : pairs.shape[-1] // 3 * 3]
    return pairs[..., 0::3] | pairs[..., 1::3] << 2 | pairs[..., 2::3] << 4


def cut(fields: Tensor, width: int, piece: int) -> Tensor:
    """Cut fields of `width` bits into pieces of `piece` bits."""
    shifts = torch.arange(0, width, piece, dtype=torch.uint8, device=fields.device)
    return (fields[..., None] >> shifts & (1 << piece) - 1).flatten(-2)
