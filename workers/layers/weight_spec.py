"""How a layer declares a weight. The loader, the quantizer, the GGUF mapping and `plan` all work from this."""

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

BLOCK_INPUT = "<input>"  # As a weight's `reads`, this means the norm before the block, which the layer names.
TABLE_GROUP = 32  # In a mapped table in FP8, this many values of a row share a scale.


class Role(enum.Enum):
    """How precisely a weight is held."""

    FLOAT32 = enum.auto()  # This is for norms, biases and routers.
    INDICES = enum.auto()  # A table of integers, held in 32 bits.
    MAPPED = enum.auto()  # A table that stays in its file, from which the host looks up rows.
    UNQUANTIZED = enum.auto()  # A small matrix that decides a choice. It stays in the model's dtype.
    MATRIX = enum.auto()
    SENSITIVE = enum.auto()  # A matrix that would cause much of the model's error in 4 bits.
    VOCABULARY = enum.auto()

    @property
    def is_quantizable(self) -> bool:
        return self in (Role.MATRIX, Role.SENSITIVE, Role.VOCABULARY)


class WeightSpec(NamedTuple):
    """One tensor, and the rows and columns of it that a rank reads. None stands for all of them."""

    name: str  # In safetensors, as published. In a stack of experts, "{}" stands for an expert's number.
    gguf: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None
    role: Role = Role.MATRIX

    # How files differ from the declaration. Any file may also add or leave out dimensions of size 1.
    padded: bool = False  # The stored vector may be longer, and its end is then ignored.
    gguf_exponentiated: bool = False  # GGUF holds exp(x) or -exp(x). The reader returns x.

    # For quantization.
    reads: str | None = None  # The weight whose output is this matrix's input, channel by channel.
    reads_linearly: bool = True  # Whether scaling a row of `reads` scales that input alike. A clamp prevents it.
    row_of_column: Callable[[Any], Any] | None = None  # Maps columns to that weight's rows, if they are not the same.
    fused_with: str | None = None  # A matrix that must have the same format.
    sortable: bool = False  # Its columns may be permuted, if the rows of `reads` and of that one's `fused_with` are.

    # For routed experts.
    stack: int = 0  # The number of experts in the layer.
    experts: range = range(1)  # The experts that this rank holds.
    expert: int = 0  # The expert for which `by_name` lists this entry.

    # For `plan`.
    used: float = 1.0  # The share of the weight that one token is multiplied by, on average.
    copied: float = 0.0  # The share of the weight that is also held dequantized.
    decode_reads_copy: bool = False
    overlaps_experts: bool = False  # Whether the device computes it while the CPU computes the routed experts.

    @property
    def size(self) -> int:
        """The number of elements that the rank holds, for one expert."""
        cuts = zip(self.shape, (self.rows, self.columns), strict=False)
        return math.prod(whole if cut is None else len(cut) for whole, cut in cuts)

    def fits(self, stored: tuple[int, ...]) -> bool:
        """Whether a stored tensor of this shape begins with the weight's values, in their order."""
        own, other = ([length for length in shape if length != 1] for shape in (self.shape, stored))
        return own == other or (self.padded and len(other) == 1 and other[0] > math.prod(own))


def matrix(name: str, gguf: str, outputs: int, inputs: int, **fields: Any) -> WeightSpec:
    """Declare the matrix of a module, given the module's names in safetensors and in GGUF."""
    for reference in fields.keys() & {"reads", "fused_with"}:
        if fields[reference] != BLOCK_INPUT:
            fields[reference] += ".weight"
    return WeightSpec(f"{name}.weight", f"{gguf}.weight", (outputs, inputs), **fields)


def vector(name: str, gguf: str, width: int, kind: str = "weight", rows: range | None = None) -> WeightSpec:
    return WeightSpec(f"{name}.{kind}", f"{gguf}.{kind}", (width,), rows, role=Role.FLOAT32)


def parameter(name: str, gguf: str, *shape: int, **fields: Any) -> WeightSpec:
    """Declare a float32 tensor by its whole names, for one that is not a module's weight or bias."""
    return WeightSpec(name, gguf, shape, role=Role.FLOAT32, **fields)


def under(prefix: str, weights: Iterable[WeightSpec], gguf: str = "", norm: str = BLOCK_INPUT) -> Iterator[WeightSpec]:
    """Put the weights of a block under its prefixes. `norm` is the weight that produces the block's input."""
    for weight in weights:
        yield weight._replace(
            name=prefix + weight.name,
            gguf=gguf + weight.gguf,
            reads=norm if weight.reads == BLOCK_INPUT else weight.reads and prefix + weight.reads,
            fused_with=weight.fused_with and prefix + weight.fused_with,
        )


def by_name(weights: Iterable[WeightSpec]) -> dict[str, WeightSpec]:
    """Map each published name to its spec. A stack is listed expert by expert; quantization samples the first few."""
    return {
        weight.name.format(expert): weight._replace(expert=expert) if expert else weight
        for experts, run in itertools.groupby(weights, lambda weight: weight.experts)
        for expert, weight in itertools.product(experts, run)
    }
