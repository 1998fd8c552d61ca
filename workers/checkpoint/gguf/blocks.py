"""Unpacks each GGUF type's blocks into the parts of a `Quantized`. No value changes, and nothing is dequantized.

Each function takes blocks [count, bytes] and gives the parts in the order of the weights.
"""

from collections.abc import Callable

import numpy as np
import torch

from latentserve.kernels.quantized import Quantized
from latentserve.workers.checkpoint.gguf.types import TensorType

Parts = dict[str, np.ndarray]
PIECE = 1 << 19  # Weights that are unpacked at once, so that the temporaries stay in the processor's cache.
# Seven signs, and an eighth that makes the count of negative weights even.
EVEN_SIGNS = np.array([signs | signs.bit_count() % 2 << 7 for signs in range(128)], np.uint8)


def unpack(kind: TensorType, data: np.ndarray) -> Quantized:
    """data: [rows, bytes], in whole blocks."""
    format = kind.format
    assert format
    inputs = data.shape[1] // kind.block_bytes * kind.block
    if format.e4m3:  # The file has only codes.
        return Quantized(format, torch.tensor(data), torch.ones(len(data), format.blocks(inputs)))
    piece_rows = max(1, PIECE // inputs)
    whole: Parts = {}
    for first in range(0, len(data), piece_rows):
        rows = data[first : first + piece_rows]
        for name, part in UNPACKERS[kind.name](rows.reshape(-1, kind.block_bytes)).items():
            if name not in whole:
                whole[name] = np.empty((len(data), part.size // len(rows)), part.dtype)
            whole[name][first : first + piece_rows] = part.reshape(len(rows), -1)
    if format.e4m3_steps:  # This format's scale only halves the table's values.
        whole["scales"] = np.full((len(data), format.blocks(inputs)), 0.5, np.float32)
    parts = {name: torch.from_numpy(part) for name, part in whole.items()}
    parts["scales"] = parts["scales"].view(getattr(torch, format.scale_dtype))  # numpy has no bfloat16.
    return Quantized(format, **parts)


def cut(blocks: np.ndarray, *widths: int) -> list[np.ndarray]:
    """Split blocks into contiguous fields. Copying a field as one item is much faster than as a short row of bytes."""
    fields = blocks.view(np.dtype([("", f"V{width}") for width in widths]))
    return [fields[name].copy().view(np.uint8) for name in fields.dtype.names or ()]


def spread(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpack each bit field into a byte. Each `run` of bytes gives all its lowest fields, then the next, and so on."""
    item = f"V{run}"
    out = np.empty((packed.size // run, 8 // bits), item)
    for place in range(8 // bits):
        fields = packed.ravel() >> (place * bits)
        fields &= (1 << bits) - 1
        out[:, place] = fields.view(item)
    return out.view(np.uint8).reshape(len(packed), -1)


def join(low: np.ndarray, high: np.ndarray, low_bits: int) -> np.ndarray:
    """Combine low and high bits. Both arrays are overwritten."""
    high *= 1 << low_bits
    low |= high
    return low


def half(field: np.ndarray) -> np.ndarray:
    return field.view(np.float16)


def q2_0(blocks: np.ndarray) -> Parts:
    scale, codes = cut(blocks, 2, 16)
    return {"codes": spread(codes, 2, 1), "scales": half(scale)}


def q4_0(blocks: np.ndarray) -> Parts:
    scale, codes = cut(blocks, 2, 16)
    return {"codes": spread(codes, 4, 16), "scales": half(scale)}


def q4_1(blocks: np.ndarray) -> Parts:
    scale, least, codes = cut(blocks, 2, 2, 16)
    return {"codes": spread(codes, 4, 16), "scales": half(scale), "offsets": -half(least)}


def five_bits(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return join(spread(low, 4, 16), np.unpackbits(high.ravel(), bitorder="little").reshape(len(low), -1), 4)


def q5_0(blocks: np.ndarray) -> Parts:
    scale, high, low = cut(blocks, 2, 4, 16)
    return {"codes": five_bits(low, high), "scales": half(scale)}


def q5_1(blocks: np.ndarray) -> Parts:
    scale, least, high, low = cut(blocks, 2, 2, 4, 16)
    return {"codes": five_bits(low, high), "scales": half(scale), "offsets": -half(least)}


def q8_0(blocks: np.ndarray) -> Parts:
    scale, levels = cut(blocks, 2, 32)
    return {"codes": levels ^ 128, "scales": half(scale)}


def q2_k(blocks: np.ndarray) -> Parts:
    steps, codes, scale, offset = cut(blocks, 16, 64, 2, 2)
    header = {"scales": half(scale), "offsets": half(offset), "steps": steps & 15, "offset_steps": steps >> 4}
    return {"codes": spread(codes, 2, 32), **header}


def q3_k(blocks: np.ndarray) -> Parts:
    high, low, low_steps, high_steps, scale = cut(blocks, 32, 64, 8, 4, 2)
    codes = join(spread(low, 2, 32), spread(high, 1, 32), 2)
    steps = join(spread(low_steps, 4, 8), spread(high_steps, 2, 4), 4)
    return {"codes": codes, "scales": half(scale), "steps": steps}


def six_bit_header(header: np.ndarray) -> Parts:
    """The first four steps of each kind have a byte each. The others have a nibble, and those bytes' top bits."""
    scale, offset, steps, offset_steps, nibbles = cut(header, 2, 2, 4, 4, 4)
    return {
        "scales": half(scale),
        "offsets": half(offset),
        "steps": np.hstack([steps & 63, join(nibbles & 15, steps >> 6, 4)]),
        "offset_steps": np.hstack([offset_steps & 63, join(nibbles >> 4, offset_steps >> 6, 4)]),
    }


def q4_k(blocks: np.ndarray) -> Parts:
    header, codes = cut(blocks, 16, 128)
    return {"codes": spread(codes, 4, 32), **six_bit_header(header)}


def q5_k(blocks: np.ndarray) -> Parts:
    header, high, low = cut(blocks, 16, 32, 128)
    return {"codes": join(spread(low, 4, 32), spread(high, 1, 32), 4), **six_bit_header(header)}


def q6_k(blocks: np.ndarray) -> Parts:
    low, high, steps, scale = cut(blocks, 128, 64, 16, 2)
    return {"codes": join(spread(low, 4, 64), spread(high, 2, 32), 4), "scales": half(scale), "steps": steps ^ 128}


def iq4_xs(blocks: np.ndarray) -> Parts:
    scale, high_steps, low_steps, codes = cut(blocks, 2, 2, 4, 128)
    steps = join(spread(low_steps, 4, 1), spread(high_steps, 2, 1), 4)
    return {"codes": spread(codes, 4, 16), "scales": half(scale), "steps": steps}


def mxfp4(blocks: np.ndarray) -> Parts:
    exponents, codes = cut(blocks, 1, 16)
    powers = (2.0 ** np.arange(-128, 128)).astype(np.float32)  # They are halved, because the table is doubled.
    as_bfloat16 = (powers.view(np.int32) >> 16).astype(np.int16)
    return {"codes": spread(codes, 4, 16), "scales": as_bfloat16.take(exponents)}


def nvfp4(blocks: np.ndarray) -> Parts:
    steps, codes = cut(blocks, 4, 32)
    steps &= 127
    steps[steps == 127] = 0  # This code is NaN, which llama.cpp reads as 0.
    return {"codes": spread(codes, 4, 8), "steps": steps}


def tq1_0(blocks: np.ndarray) -> Parts:
    """A byte is a fraction in base 3. Multiplying, with overflow, brings each digit to the front."""
    *fields, scale = cut(blocks, 32, 16, 4, 2)
    fractions = np.hstack([field * 3**place for field in fields for place in range(5)])[:, :256]
    return {"codes": (fractions >= 86).view(np.uint8) + (fractions >= 171), "scales": half(scale)}


def tq2_0(blocks: np.ndarray) -> Parts:
    codes, scale = cut(blocks, 64, 2)
    return {"codes": spread(codes, 2, 32), "scales": half(scale)}


def keys(low: np.ndarray, high: np.ndarray, low_bits: int) -> np.ndarray:
    return join(low.astype(np.int32), high.astype(np.int32), low_bits)


def word_fields(words: np.ndarray, bits: int) -> np.ndarray:
    """Return the lowest four bit fields of each word, a byte each."""
    fields = np.zeros(words.shape, np.uint32)
    for place in range(4):
        fields |= np.left_shift(words >> place * bits & (1 << bits) - 1, 8 * place, dtype=np.uint32)
    return fields.view(np.uint8)


def top_nibbles(words: np.ndarray) -> np.ndarray:
    return (words >> 8 * words.itemsize - 4).astype(np.uint8)


def iq1_s(blocks: np.ndarray) -> Parts:
    """The four points of a group move by the same eighth."""
    scale, low, rest = cut(blocks, 2, 32, 16)
    words = rest.view(np.uint16)
    moved_down = ((words >> 15).astype(np.uint32) * 0x08080808).view(np.uint8)
    codes = keys(low, word_fields(words, 3) | moved_down, 8)
    return {"codes": codes, "scales": half(scale), "steps": top_nibbles(words) & 7}


def iq1_m(blocks: np.ndarray) -> Parts:
    """The scale is in four pieces."""
    low, high, rest = cut(blocks, 32, 16, 8)
    words = rest.view(np.uint16)
    scale = np.asarray(sum(words[:, [place]] >> 12 << (4 * place) for place in range(4)))
    return {"codes": keys(low, spread(high, 4, 1), 8), "scales": half(scale), "steps": word_fields(words, 3)}


def iq2_xxs(blocks: np.ndarray) -> Parts:
    scale, groups = cut(blocks, 2, 64)
    points, rest = (field.reshape(len(blocks), -1) for field in cut(groups.reshape(-1, 8), 4, 4))
    words = rest.view(np.uint32)
    signs = EVEN_SIGNS.take(word_fields(words, 7))
    return {"codes": keys(points, signs, 8), "scales": half(scale), "steps": top_nibbles(words)}


def iq2_xs(blocks: np.ndarray) -> Parts:
    scale, rest, steps = cut(blocks, 2, 64, 8)
    words = rest.view(np.uint16)
    codes = keys(words & 511, EVEN_SIGNS.take(words >> 9), 9)
    return {"codes": codes, "scales": half(scale), "steps": spread(steps, 4, 1)}


def iq2_s(blocks: np.ndarray) -> Parts:
    scale, low, signs, high, steps = cut(blocks, 2, 32, 32, 8, 8)
    codes = keys(keys(low, spread(high, 2, 1), 8), signs, 10)
    return {"codes": codes, "scales": half(scale), "steps": spread(steps, 4, 1)}


def iq3_xxs(blocks: np.ndarray) -> Parts:
    scale, points, rest = cut(blocks, 2, 64, 32)
    words = rest.view(np.uint32)
    signs = spread(EVEN_SIGNS.take(word_fields(words, 7)), 4, 1)
    return {"codes": keys(points, signs, 8), "scales": half(scale), "steps": top_nibbles(words)}


def iq3_s(blocks: np.ndarray) -> Parts:
    scale, low, high, signs, steps = cut(blocks, 2, 64, 8, 32, 4)
    above = join(np.unpackbits(high, axis=1, bitorder="little"), spread(signs, 4, 1), 1)
    return {"codes": keys(low, above, 8), "scales": half(scale), "steps": spread(steps, 4, 1)}


UNPACKERS: dict[str, Callable[[np.ndarray], Parts]] = {
    "Q2_0": q2_0, "Q4_0": q4_0, "Q4_1": q4_1, "Q5_0": q5_0, "Q5_1": q5_1, "Q8_0": q8_0,
    "Q2_K": q2_k, "Q3_K": q3_k, "Q4_K": q4_k, "Q5_K": q5_k, "Q6_K": q6_k,
    "IQ4_NL": q4_0, "IQ4_XS": iq4_xs, "MXFP4": mxfp4, "NVFP4": nvfp4, "TQ1_0": tq1_0, "TQ2_0": tq2_0,
    "IQ1_S": iq1_s, "IQ1_M": iq1_m, "IQ2_XXS": iq2_xxs, "IQ2_XS": iq2_xs, "IQ2_S": iq2_s,
    "IQ3_XXS": iq3_xxs, "IQ3_S": iq3_s,
}  # fmt: skip
