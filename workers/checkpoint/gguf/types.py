"""GGUF's tensor types, and the weight format in which each is held. `blocks.py` converts blocks to these formats."""

import functools
from dataclasses import replace
from typing import NamedTuple

from latentserve.kernels.formats import FP8, Codebook, WeightFormat
from latentserve.workers.protocol.startup import StartupError

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
INDICES = "I32"  # The type of a routing table.
PLAIN = FLOATS | {INDICES: "int32"}


def signed(*magnitudes: int) -> tuple[int, ...]:
    """A table for codes whose top bit is the sign."""
    padded = magnitudes + (0,) * (8 - len(magnitudes))
    return padded + tuple(-magnitude for magnitude in padded)


E2M1 = signed(0, 1, 2, 3, 4, 6, 8, 12)  # These are twice the values of the e2m1 floats.
NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
Q4_K = WeightFormat(bits=4, block=256, has_offsets=True, step_bits=6)
TERNARY = WeightFormat(bits=2, zero=1, block=256)
FORMATS = {
    "Q4_0": WeightFormat(bits=4, zero=8),
    "Q4_1": WeightFormat(bits=4, has_offsets=True),
    "Q5_0": WeightFormat(bits=5, zero=16),
    "Q5_1": WeightFormat(bits=5, has_offsets=True),
    "Q8_0": WeightFormat(bits=8, zero=128),
    "Q2_K": WeightFormat(bits=2, block=256, has_offsets=True, group=16, step_bits=4),
    "Q3_K": WeightFormat(bits=3, zero=4, block=256, group=16, step_bits=6, step_zero=32),
    "Q4_K": Q4_K,
    "Q5_K": replace(Q4_K, bits=5),
    "Q6_K": WeightFormat(bits=6, zero=32, block=256, group=16, step_bits=8, step_zero=128),
    "IQ4_NL": WeightFormat(bits=4, table=NONLINEAR),
    "IQ4_XS": WeightFormat(bits=4, table=NONLINEAR, block=256, step_bits=6, step_zero=32),
    "MXFP4": WeightFormat(bits=4, table=E2M1, scale_dtype="bfloat16"),
    "NVFP4": WeightFormat(bits=4, table=E2M1, block=256, scale_dtype="float32", group=16, step_bits=8, e4m3_steps=True),
    "F8_E4M3": FP8,
    "Q2_0": WeightFormat(bits=2, zero=1, block=64),
    "TQ1_0": TERNARY,
    "TQ2_0": TERNARY,
}


class Lattice(NamedTuple):
    """What an IQ1 to IQ3 type has besides its lattice's points, which the `gguf` package holds."""

    group: int
    step_divisor: int
    shifted: bool = False  # If so, a point has no signs. Its levels all move up or down by an eighth.


LATTICES = {
    "IQ1_S": Lattice(32, 8, shifted=True),
    "IQ1_M": Lattice(16, 8, shifted=True),
    "IQ2_XXS": Lattice(32, 8),
    "IQ2_XS": Lattice(16, 8),
    "IQ2_S": Lattice(16, 8),
    "IQ3_XXS": Lattice(32, 4),
    "IQ3_S": Lattice(32, 1),
}
EIGHTHS = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)  # -1, 0 and 1, moved up and then down.


@functools.cache
def lattice_format(name: str) -> WeightFormat:
    from gguf import quants

    group, step_divisor, shifted = LATTICES[name]
    kind = getattr(quants, name)
    kind.init_grid()
    width = kind.grid_shape[1]
    entries = bytes(map(kind.grid_map.index, kind.grid.ravel().tolist()))
    codebook = Codebook(width=width, signs=1 if shifted else width, entries=entries)
    table = EIGHTHS if shifted else signed(*kind.grid_map)
    return WeightFormat(
        bits=4, table=table, codebook=codebook, block=256, group=group, step_bits=4, step_divisor=step_divisor
    )


class TensorType(NamedTuple):
    name: str
    block: int  # Weights in one of the file's blocks.
    block_bytes: int

    @property
    def format(self) -> WeightFormat | None:
        return lattice_format(self.name) if self.name in LATTICES else FORMATS.get(self.name)


NEWER_THAN_THE_PACKAGE = {42: TensorType("Q2_0", 64, 18), 43: TensorType("F8_E4M3", 1, 1)}


@functools.cache
def known_types() -> dict[int, TensorType]:
    from gguf import GGML_QUANT_SIZES

    packaged = {kind.value: TensorType(kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
    return packaged | NEWER_THAN_THE_PACKAGE


def tensor_type(number: int, subject: str) -> TensorType:
    kind = known_types().get(number)
    if kind is None or not (kind.format or kind.name in PLAIN):
        name = f"the type {kind.name}" if kind else f"the unknown type {number}"
        raise unsupported_type(name, subject)
    return kind


def unsupported_type(name: str, subject: str) -> StartupError:
    return StartupError(f"{subject} has {name}, which is not supported; choose another quantization.")


def file_type_name(number: int) -> str | None:
    """Return the name of the mixture of types that `general.file_type` stands for, such as Q4_K_M."""
    from gguf import LlamaFileType

    names = {kind.value: kind.name.removeprefix("MOSTLY_") for kind in LlamaFileType if "MOSTLY_" in kind.name}
    return None if names.get(number) in FLOATS else names.get(number)
