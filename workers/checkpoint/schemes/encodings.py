"""How one quantized matrix lies in a checkpoint: its tensors, and the format that holds the same values."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from latentserve.kernels.formats import CHUNK, DOUBLED_E2M1, FP8, LARGEST_BLOCK, WeightFormat

FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
WORD = ("I32",)
INTEGERS = ("I32", "I64")


class Stored(NamedTuple):
    """The required shape and dtypes of a tensor. The shape () stands for one number, in any count of dimensions."""

    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = tuple(FLOATS)
    optional: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Encoding:
    """How a matrix is stored. One scale serves `band` rows and `group` columns, where None stands for all of them."""

    transposed: ClassVar[bool] = False  # The tensors' rows are the matrix's columns.

    bits: int
    band: int | None = 1
    group: int | None
    symmetric: bool = True
    reordered: bool = False  # A tensor says which group each column is in.
    scale_dtype: str = "float32"

    # The last parts of the tensors' names.
    codes: str = "weight"
    scales: str = "weight_scale"
    zeros: str = "weight_zero_point"
    order: str = "weight_g_idx"

    @property
    def kind(self) -> str:
        return f"int{self.bits}"

    @property
    def format(self) -> WeightFormat | None:
        """The format that holds these values, or None if the weights of a block do not share a scale."""
        block = math.gcd(self.group or 0, LARGEST_BLOCK)
        if block % CHUNK:
            return None
        zero = 1 << self.bits - 1 if self.symmetric else 0
        return WeightFormat(
            bits=self.bits, zero=zero, block=block, scale_dtype=self.scale_dtype, has_zeros=not self.symmetric,
            reordered=self.reordered,
        )  # fmt: skip

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        raise NotImplementedError

    def holds(self, dtype: str) -> bool:
        """Whether the codes may be stored in this dtype."""
        return dtype in self.tensors(1, 1)[self.codes].dtypes

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The rows and columns of the scales."""
        return -(-outputs // (self.band or outputs)), -(-inputs // (self.group or inputs))

    def scales_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return self.grid(outputs, inputs) if self.band or self.group else ()

    def words(self, count: int) -> int:
        return -(-count * self.bits // 32)


@dataclass(frozen=True, slots=True, kw_only=True)
class Float8(Encoding):
    bits: int = 8
    powers_of_two: bool = False  # If so, a scale that is stored as a byte is an exponent.

    @property
    def kind(self) -> str:
        return "FP8"

    @property
    def format(self) -> WeightFormat | None:
        return None if self.reordered or (self.group or 0) % FP8.block else FP8

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        exponents = ("F8_E8M0", "U8") if self.powers_of_two else ("F8_E8M0",)
        return {
            self.codes: Stored((outputs, inputs), ("F8_E4M3",)),
            self.scales: Stored(self.scales_shape(outputs, inputs), (*FLOATS, *exponents)),
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class Bytes(Encoding):
    """A signed byte for each code and each zero point."""

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        scales = self.scales_shape(outputs, inputs)
        return {
            self.codes: Stored((outputs, inputs), ("I8",)),
            self.scales: Stored(scales),
            self.zeros: Stored(scales, ("I8",), optional=self.symmetric),
            self.order: Stored((inputs,), WORD, optional=not self.reordered),
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class Packed(Encoding):
    """Codes fill words along each row, and zero points along each column."""

    codes: str = "weight_packed"

    @property
    def packs_zeros(self) -> bool:
        return self.band == 1 and not self.symmetric

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        scales = self.scales_shape(outputs, inputs)
        zeros = Stored(scales, ("I8",), optional=self.symmetric)
        return {
            self.codes: Stored((outputs, self.words(inputs)), WORD),
            self.scales: Stored(scales),
            self.zeros: Stored((self.words(outputs), scales[1]), WORD) if self.packs_zeros else zeros,
            self.order: Stored((inputs,), WORD, optional=not self.reordered),
            "weight_shape": Stored((2,), INTEGERS, optional=True),
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class Transposed(Encoding):
    """The encoding that AWQ and GPTQ have in common."""

    transposed: ClassVar[bool] = True

    symmetric: bool = False  # Even a symmetric GPTQ file has zero points, and they decide.
    scale_dtype: str = "float16"
    codes: str = "qweight"
    scales: str = "scales"
    zeros: str = "qzeros"
    order: str = "g_idx"

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        _, groups = self.grid(outputs, inputs)
        return {
            self.codes: Stored(self.codes_shape(outputs, inputs), WORD),
            self.scales: Stored((groups, outputs)),
            self.zeros: Stored((groups, self.words(outputs)), WORD),
            self.order: Stored((inputs,), INTEGERS, optional=not self.reordered),
            "bias": Stored((outputs,), optional=True),  # AutoGPTQ writes zeros where the model has none.
        }

    def codes_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        raise NotImplementedError


@dataclass(frozen=True, slots=True, kw_only=True)
class Awq(Transposed):
    """A word has one input's codes for eight outputs: first the even ones, then the odd."""

    bits: int = 4

    def codes_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return inputs, self.words(outputs)


@dataclass(frozen=True, slots=True, kw_only=True)
class Gptq(Transposed):
    """A word has one output's codes for consecutive inputs."""

    zero_shortfall: int  # The first version of the format stores each zero point less 1.

    def codes_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return self.words(inputs), outputs


@dataclass(frozen=True, slots=True, kw_only=True)
class Mxfp4(Encoding):
    """Two e2m1 floats to a byte, and the exponent of a scale for each 32."""

    bits: int = 4
    group: int = 32
    codes: str = "weight_packed"

    @property
    def kind(self) -> str:
        return "MXFP4"

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(bits=4, table=DOUBLED_E2M1, scale_dtype="bfloat16")

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        return {
            self.codes: Stored((outputs, -(-inputs // 2)), ("U8", "I8")),
            self.scales: Stored(self.grid(outputs, inputs), ("U8", "F8_E8M0", *FLOATS)),
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class Nvfp4(Encoding):
    """Two e2m1 floats to a byte, an e4m3 scale for each 16, and one more scale for the whole matrix."""

    bits: int = 4
    group: int = 16
    overall: str
    overall_divides: bool
    input_scale: str | None = None  # The same for the activations, if they are meant to be quantized too.

    @property
    def kind(self) -> str:
        return "NVFP4"

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(
            bits=4, table=DOUBLED_E2M1, block=LARGEST_BLOCK, scale_dtype="float32",
            group=self.group, step_bits=8, e4m3_steps=True,
        )  # fmt: skip

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        return {
            self.codes: Stored((outputs, -(-inputs // 2)), ("U8",)),
            self.scales: Stored(self.grid(outputs, inputs), ("F8_E4M3",)),
            self.overall: Stored(()),
            **({self.input_scale: Stored((), optional=True)} if self.input_scale else {}),
        }
