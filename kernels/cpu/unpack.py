"""Reads matrices back from the C kernels' panels, bit for bit. It is plain torch, so a GPU can do it for itself."""

import torch
from torch import Tensor

from latentserve.kernels import stacks
from latentserve.kernels.cpu.panels import FP8_SCALE_FACTOR
from latentserve.kernels.formats import CHUNK, DTYPE_BITS, FP8, LARGEST_BLOCK, Codebook, WeightFormat
from latentserve.kernels.quantized import Quantized, Weight


def unpack(panels: Tensor, format: WeightFormat | None, inputs: int, width: int) -> Weight:
    """Return all the rows of `panels` [panels, ...], padding included. A panel has `width` rows."""
    if format == FP8:
        return unpack_fp8(panels, inputs)
    if format:
        return unpack_quantized(panels, format, inputs, width)
    lanes = panels.view(len(panels), -1, 2, width // 2, 4 // panels.itemsize)
    return lanes.permute(0, 3, 2, 1, 4).reshape(len(panels) * width, -1)[:, :inputs]


def unpack_fp8(panels: Tensor, inputs: int) -> Quantized:
    """Undo `fill_fp8`."""
    count, blocks, _, width = panels.shape
    scales = panels[:, :, :4].flatten().view(torch.float32).view(count, blocks, 2, width // 2).permute(0, 3, 2, 1)
    codes = panels[:, :, 4:].view(count, blocks, FP8.block // 2, width // 2, 2, 2).permute(0, 3, 5, 1, 2, 4)
    rows = count * width
    return Quantized(FP8, codes.reshape(rows, -1)[:, :inputs], scales.reshape(rows, blocks) / FP8_SCALE_FACTOR)


def unpack_quantized(panels: Tensor, format: WeightFormat, inputs: int, width: int) -> Quantized:
    """Undo codec/pack.h. A lane holds two rows, as a run of equal slabs and then perhaps a shorter one."""
    lanes = panels.view(torch.int32).view(len(panels), -1, width // 2).mT.flatten(0, 1).contiguous()
    slab = LARGEST_BLOCK // format.block * format.block
    count, rest = divmod(inputs, slab)
    end = count * format.row_bytes(slab) // 2
    runs = [unpack_slabs(lanes[:, :end].unflatten(1, (count, -1)), format, slab)] if count else []
    runs += [unpack_slabs(lanes[:, None, end:], format, rest)] if rest else []
    parts = {name: torch.cat([run[name] for run in runs], 1) if runs[1:] else part for name, part in runs[0].items()}
    return Quantized(format, **parts)


def unpack_slabs(words: Tensor, format: WeightFormat, inputs: int) -> dict[str, Tensor]:
    """words: [lanes, slabs, words], for slabs of this many inputs. Return the parts of `Quantized`."""
    blocks, header_words = format.blocks(inputs), -(-format.header_bits // 16)
    headers, codes = words.tensor_split([blocks * header_words], 2)
    parts = unpack_headers(by_row(headers.view(torch.uint8), 2 * header_words), format)
    parts |= {name: part[..., : format.groups(inputs)] for name, part in parts.items() if name.endswith("steps")}
    if format.codebook:
        parts["codes"] = unpack_keys(codes, format.codebook, -(-inputs // CHUNK))[..., : inputs // format.run]
    else:
        parts["codes"] = unpack_codes(by_row(codes, format.bits), format.bits)[..., :inputs]
    return {name: part.flatten(1) for name, part in parts.items()}


def by_row(lanes: Tensor, turn: int) -> Tensor:
    """Part the two rows of [lanes, slabs, items], which take turns. Return [rows, slabs, turns, items in a turn]."""
    return lanes.unflatten(2, (-1, 2, turn)).movedim(3, 1).flatten(0, 1).contiguous()


def unpack_headers(headers: Tensor, format: WeightFormat) -> dict[str, Tensor]:
    """headers: [rows, slabs, blocks, bytes]"""
    size, parts = DTYPE_BITS[format.scale_dtype] // 8, {}
    for name in ["scales", "offsets"][: 1 + format.has_offsets]:
        parts[name] = headers[..., :size].flatten().view(getattr(torch, format.scale_dtype)).view(headers.shape[:3])
        headers = headers[..., size:]
    if format.has_zeros:
        parts["zeros"] = headers[..., 0]
    if format.step_bits:
        steps = stacks.split(headers, format.step_bits).split(format.block // format.group, 3)
        parts |= {name: each.flatten(2) for name, each in zip(stacks.step_names(format), steps, strict=False)}
    return parts


def unpack_codes(chunks: Tensor, bits: int) -> Tensor:
    """chunks: [rows, slabs, chunks, bits]. The widest plane has the lowest bits of the codes."""
    low = 1 << bits.bit_length() - 1
    codes = read_plane(chunks[..., :low], low)
    if bits > low:
        codes |= read_plane(chunks[..., low:], bits - low) << low
    return codes


def read_plane(words: Tensor, bits: int) -> Tensor:
    """Return [rows, slabs, fields]. The four bytes of a word hold neighbouring fields, and then the next four."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=words.device)[:, None]
    return (words.view(torch.uint8).unflatten(3, (-1, 1, 4)) >> shifts & (1 << bits) - 1).flatten(2)


def unpack_keys(words: Tensor, codebook: Codebook, chunks: int) -> Tensor:
    """Undo `write_keys` of codec/codebook.h."""
    low_words = chunks * 8 // codebook.width
    high_words = -(-low_words * codebook.high_bits // 8)
    high, low, signs = by_row(words, 1).tensor_split([high_words, high_words + low_words], 2)
    keys = low.view(torch.uint8).flatten(2).int()
    if codebook.high_bits:
        keys |= read_plane(high, codebook.high_bits)[..., : keys.shape[2]].int() << 8
    if codebook.signs > 1:
        by_weight = read_plane(signs, 1).unflatten(2, (-1, 2, 4, 4)).transpose(3, 4).flatten(2)
        keys |= stacks.join(by_weight.unflatten(2, (-1, codebook.width)), 1)[..., 0].int() << codebook.index_bits
    return keys
