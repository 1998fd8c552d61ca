"""Builds a library for each quantized format in use, in which every field of the format is a constant."""

import ctypes

import torch
from torch import Tensor

from latentserve.kernels.cpu import build
from latentserve.kernels.formats import DTYPE_BITS, Codebook, WeightFormat
from latentserve.kernels.quantized import Quantized

WIDENED, ROUNDED = 4, 5  # These numbers are vector.h's.


def load(format: WeightFormat) -> int:
    """Return the address of the format's `Codec`. Libraries are never unloaded."""
    library = build.open_library([build.FOLDER / "codec/codec.c"], flags(format))
    return ctypes.addressof(ctypes.c_char.in_dll(library, "codec"))


def dense_parts(matrix: Quantized) -> list[Tensor | None]:
    """Return the parts in the order of `Parts` in codec.h. The C code trusts their sizes, so they are checked here."""
    format = matrix.format
    outputs, inputs = matrix.shape
    scales = getattr(torch, format.scale_dtype), format.blocks(inputs)
    steps = (torch.uint8, format.groups(inputs)) if format.step_bits else None
    expected = [
        (matrix.codes, (torch.int32 if format.codebook else torch.uint8, inputs // format.run)),
        (matrix.scales, scales),
        (matrix.zeros, (torch.uint8, format.blocks(inputs)) if format.has_zeros else None),
        (matrix.offsets, scales if format.has_offsets else None),
        (matrix.steps, steps),
        (matrix.offset_steps, steps if format.has_offsets else None),
    ]
    for part, kind in expected:
        assert kind is None or (part is not None and (part.dtype, part.shape) == (kind[0], (outputs, kind[1])))
    return [None if part is None else part.contiguous() for part, _ in expected]


def flags(format: WeightFormat) -> list[str]:
    levels = format.table or range(-format.zero, 2**format.bits - format.zero)
    least = min(levels)
    numbers = {
        "BITS": format.bits,
        "LEAST": least,
        "SPREAD": max(levels) - least,
        "BLOCK": format.block,
        "SCALE_BITS": DTYPE_BITS[format.scale_dtype],
        "FLOAT16_SCALES": format.scale_dtype == "float16",
        "HAS_ZEROS": format.has_zeros,
        "HAS_OFFSETS": format.has_offsets,
        "GROUP": format.group,
        "STEP_BITS": format.step_bits,
        "STEP_ZERO": format.step_zero,
        "E4M3_STEPS": format.e4m3_steps,
        "STEP_DIVISOR": format.step_divisor,
    }
    table = [f"-DTABLE={','.join(str(level - least) for level in format.table)}"] if format.table else []
    codebook = codebook_flags(format.codebook) if format.codebook else []
    return [f"-D{name}=({number:d})" for name, number in numbers.items()] + table + codebook


def codebook_flags(codebook: Codebook) -> list[str]:
    """Each entry is given as a word, whose byte b holds the codes of weights b and b + 4."""
    width = codebook.width
    entries = (codebook.entries[first : first + width] for first in range(0, len(codebook.entries), width))
    words = (int.from_bytes(entry[:4], "little") | int.from_bytes(entry[4:], "little") << 4 for entry in entries)
    calls = "".join(f"ENTRY({word})" for word in words)
    return [
        f"-DWIDTH={width}",
        f"-DSIGNS={codebook.signs}",
        f"-DINDEX_BITS={codebook.index_bits}",
        f"-DCODEBOOK={calls}",
    ]
