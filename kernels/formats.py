"""The formats in which quantized weights are held. Readers know the files' formats, and kernels know only these."""

import math
from dataclasses import dataclass, field, replace

CHUNK = 32  # Inputs that the kernels unpack at a time. Blocks are made of whole chunks.
LARGEST_BLOCK = 256
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # Whole numbers; the scales are halved.
DTYPE_BITS = {"float16": 16, "bfloat16": 16, "float32": 32}


@dataclass(frozen=True, slots=True, kw_only=True)
class Codebook:
    """Stores the 4-bit codes of a run of weights as one key: the index of an entry and, in the bits above it, signs.

    The entry gives the low bits of each code, and a sign is a code's top bit.
    """

    width: int  # The weights in a run: 4, or 8 if no entry has a code above 3.
    signs: int  # The signs in a key: one for each weight, or one that they share.
    entries: bytes = field(repr=False)  # `width` codes for each index.

    def __post_init__(self) -> None:
        assert len(self.entries) == self.width << self.index_bits and max(self.entries) < 32 // self.width
        assert self.high_bits in (0, 1, 2, 4)

    @property
    def index_bits(self) -> int:
        return (len(self.entries) // self.width).bit_length() - 1

    @property
    def key_bits(self) -> int:
        return self.index_bits + self.signs

    @property
    def high_bits(self) -> int:
        """The bits of a key that are neither its low byte nor a single weight's sign."""
        return self.index_bits - 8 + (self.signs == 1)

    def row_bytes(self, chunks: int) -> int:
        """The high bits fill words of their own."""
        keys = chunks * CHUNK // self.width
        return keys * (self.key_bits - self.high_bits) // 8 + -(-keys * self.high_bits // 32) * 4


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightFormat:
    """A row is cut into blocks, and a block into groups. Each weight has a code, which stands for a level:

        weight = scale[block] * step[group] * (level - zero[block]) - offset[block] * offset_step[group]

    A format that has no steps has 1 in their place, and one that has no zeros or offsets has 0.
    """

    bits: int  # The bits of a code: 2, 3, 4, 5, 6 or 8.
    zero: int = 0  # A level is the code less this...
    table: tuple[int, ...] = ()  # ...or the code's entry here: 16 numbers from -128 to 127.
    e4m3: bool = False  # For `FP8` alone, whose code is a float.
    codebook: Codebook | None = None  # If there is one, its keys are held in place of the codes.
    reordered: bool = False  # If so, columns are held in an order of their own, in which the activations are read.

    block: int = CHUNK
    scale_dtype: str = "float16"  # The dtype of scales and offsets.
    has_zeros: bool = False  # A zero point is a byte. They never come with steps or offsets.
    has_offsets: bool = False

    group: int = CHUNK  # The weights in a group: CHUNK, or half of that.
    step_bits: int = 0  # The bits of a step's code: 4, 6 or 8. Offsets have steps if scales do.
    step_zero: int = 0  # A scale's step is its code less this...
    e4m3_steps: bool = False  # ...or its code read as a float that is not negative...
    step_divisor: int = 0  # ...or twice its code plus 1, over this power of two.

    def __post_init__(self) -> None:
        assert self.block % CHUNK == 0 and self.block <= LARGEST_BLOCK
        assert not self.codebook or (self.bits == 4 and LARGEST_BLOCK % self.block == 0)

    @property
    def run(self) -> int:
        """The weights that one code or key stands for."""
        return self.codebook.width if self.codebook else 1

    def blocks(self, inputs: int) -> int:
        return -(-inputs // self.block)

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group)

    @property
    def header_bits(self) -> int:
        """The bits that one row keeps for each block, besides its codes."""
        per_scale = DTYPE_BITS[self.scale_dtype] + self.block // self.group * self.step_bits
        return per_scale * (1 + self.has_offsets) + 8 * self.has_zeros

    def row_bytes(self, inputs: int) -> int:
        """Return the most bytes that a backend holds for a row. Codes fill whole chunks, and headers pairs of bytes."""
        chunks = -(-inputs // CHUNK)
        codes = self.codebook.row_bytes(chunks) if self.codebook else chunks * CHUNK * self.bits // 8
        return codes + self.blocks(inputs) * -(-self.header_bits // 16) * 2

    def shard_row_bytes(self, columns: range, inputs: int) -> int:
        """Return the bytes of a row's slice, which must stay quantized. With reordered columns, this is an estimate."""
        if self.reordered and len(columns) < inputs:
            # The slice has some columns of every block, and those are padded to whole chunks.
            held = max(len(columns) + self.blocks(inputs) * CHUNK // 2, self.blocks(inputs) * CHUNK)
            return replace(self, block=CHUNK).row_bytes(held)
        return (self.from_column(columns.start) or self).row_bytes(len(columns))

    def from_column(self, start: int) -> "WeightFormat | None":
        """Return the format from column `start` on. A cut in a block shrinks the blocks; one in a chunk gives None."""
        if start % self.block == 0:
            return self
        if start % CHUNK or self.e4m3:
            return None
        return replace(self, block=math.gcd(self.block, start))


FP8 = WeightFormat(bits=8, e4m3=True, block=128, scale_dtype="float32")
