"""The header of one GGUF file. No count in it is believed until the file is known to have room for it."""

import array
import functools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from latentserve.workers.checkpoint.gguf.types import TensorType, tensor_type
from latentserve.workers.models.gguf.metadata import Metadata, shown
from latentserve.workers.protocol.startup import StartupError

Read = Callable[[int, int], bytes]  # Takes an offset and a count.
T = TypeVar("T")

MAGIC = b"GGUF"
LFS = b"version https://git-lfs"
VERSIONS = (2, 3)
FIRST_READ = 1 << 16
LARGEST_HEADER = 64 << 20  # A vocabulary of 260,000 tokens takes a quarter of this.
MOST_ENTRIES = 1 << 16  # This limits the keys, and also the tensors.
MOST_DIMENSIONS = 4
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "B", 10: "Q", 11: "q", 12: "d"}  # 7 is bool.
STRING = 8
ARRAY = 9
# These tensors belong to the config, so they are read with the header.
ROTARY_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
MOST_FACTORS = 1024


class Entry(NamedTuple):
    """Where a tensor lies."""

    file: str
    shape: tuple[int, ...]  # In torch's order, with the columns last.
    type: TensorType
    start: int

    @property
    def dtype(self) -> str:
        return self.type.name

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block * self.type.block_bytes

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True, slots=True)
class Header:
    metadata: Metadata
    tensors: dict[str, Entry]
    rotary_factors: dict[str, list[float]]


def parse_header(file: str, size: int, read: Read) -> Header:
    cursor = Cursor(file, size, read)
    check_format(cursor)
    tensor_count = cursor.count(32, "tensors", MOST_ENTRIES)
    key_count = cursor.count(13, "keys", MOST_ENTRIES)
    metadata = Metadata(file, cursor.named(key_count, read_value))
    relative = cursor.named(tensor_count, read_entry)
    alignment = metadata.integer("general.alignment", 32, least=8)
    data_start = cursor.position + -cursor.position % alignment
    tensors = {name: entry._replace(start=data_start + entry.start) for name, entry in relative.items()}
    check_places(cursor, tensors)
    factors = {name: read_factors(cursor, name, tensors[name]) for name in ROTARY_FACTORS if name in tensors}
    return Header(metadata, tensors, factors)


class Cursor:
    """Reads the file from its start, and not much further than it is asked to."""

    def __init__(self, file: str, size: int, read: Read) -> None:
        self.file = file
        self.size = size
        self.read = read
        self.data = read(0, min(size, FIRST_READ))
        self.position = 0

    def take(self, count: int) -> bytes:
        end = self.position + count
        if end > len(self.data):
            self._extend(end)
        taken = self.data[self.position : end]
        self.position = end
        return taken

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, least_bytes_each: int, what: str, most: int = LARGEST_HEADER) -> int:
        count: int = self.number("Q")
        if count > most or count * least_bytes_each > self.size - self.position:
            raise self.damaged(f"it has no room for the {count:,} {what} that it declares")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def named(self, count: int, read_one: Callable[["Cursor", str], T]) -> dict[str, T]:
        found = {}
        for _ in range(count):
            name = self.string()
            if name in found:
                raise self.damaged(f"it has {shown(name)} twice")
            found[name] = read_one(self, name)
        return found

    def damaged(self, reason: str) -> StartupError:
        return StartupError(f"{self.file} is cut short or damaged ({reason}); download it again.")

    def _extend(self, end: int) -> None:
        if end > min(self.size, LARGEST_HEADER):
            raise self.damaged(f"its header runs past byte {min(self.size, LARGEST_HEADER):,}")
        held = len(self.data)
        self.data += self.read(held, min(self.size, max(end, 2 * held)) - held)
        if end > len(self.data):
            raise self.damaged("it ends inside its header")


def check_format(cursor: Cursor) -> None:
    if cursor.data.startswith(LFS):
        raise StartupError(f"{cursor.file} is a Git LFS pointer, not the weights; run `git lfs pull`.")
    if cursor.take(len(MAGIC)) != MAGIC:
        raise StartupError(f"{cursor.file} is not a GGUF file: it begins with {cursor.data[:8]!r}.")
    version = cursor.take(4)
    if int.from_bytes(version, "big") in (1, *VERSIONS):
        raise StartupError(f"{cursor.file} is big-endian; use a little-endian file.")
    if (number := int.from_bytes(version, "little")) not in VERSIONS:
        raise StartupError(f"{cursor.file} is of GGUF version {number}; use a file of version 2 or 3.")


def read_value(cursor: Cursor, key: str) -> Any:
    kind = cursor.number("I")
    if kind in NUMBERS:
        return cursor.number(NUMBERS[kind])
    if kind == STRING:
        return cursor.string()
    if kind == ARRAY:
        kind = cursor.number("I")
        count = functools.partial(cursor.count, what=f"items of {shown(key)}")
        if kind == STRING:
            return [cursor.string() for _ in range(count(8))]
        if kind in NUMBERS:
            width = struct.calcsize(NUMBERS[kind])
            return array.array(NUMBERS[kind], cursor.take(count(width) * width))
    raise cursor.damaged(f"{shown(key)} holds values of the unknown type {kind}")


def read_entry(cursor: Cursor, name: str) -> Entry:
    dimensions = cursor.number("I")
    if not 1 <= dimensions <= MOST_DIMENSIONS:
        raise cursor.damaged(f"the tensor {shown(name)} has {dimensions:,} dimensions")
    shape = tuple(reversed([cursor.number("Q") for _ in range(dimensions)]))
    kind = tensor_type(cursor.number("I"), f"The tensor {shown(name)} of {cursor.file}")
    if not all(shape) or shape[-1] % kind.block:
        raise cursor.damaged(f"the tensor {shown(name)} of shape {list(shape)} is not made of {kind.name} blocks")
    return Entry(cursor.file, shape, kind, cursor.number("Q"))


def check_places(cursor: Cursor, tensors: dict[str, Entry]) -> None:
    """Check that tensors lie in the file and do not overlap, or they could claim more memory than the file has."""
    taken = 0
    for name, entry in sorted(tensors.items(), key=lambda item: item[1].start):
        if entry.end > cursor.size:
            raise cursor.damaged(f"it has {cursor.size:,} bytes, and the tensor {shown(name)} ends at {entry.end:,}")
        if entry.start < taken or entry.start % 8:
            raise cursor.damaged(f"the tensor {shown(name)} overlaps another, or is not aligned")
        taken = entry.end


def read_factors(cursor: Cursor, name: str, entry: Entry) -> list[float]:
    if entry.type.name == "F32" and len(entry.shape) == 1 and entry.shape[0] <= MOST_FACTORS:
        data = cursor.read(entry.start, entry.row_bytes)
        factors = array.array("f", data.ljust(entry.row_bytes, b"\0")).tolist()
        if all(0 < factor < math.inf for factor in factors):
            return factors
    raise cursor.damaged(f"{name} is not a short list of positive F32 numbers")
