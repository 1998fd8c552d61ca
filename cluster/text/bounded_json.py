"""Parses JSON within size limits. A parse holds the GIL throughout, so the values are counted first."""

import math
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

MAX_VALUES = 1 << 19
MAX_STRINGS = 1 << 19  # Keys count as strings.
MAX_OBJECTS = 100_000
MAX_DIGITS = 100
PIECE_BYTES = 128 << 10
NUMBER_SHAPES = bytes.maketrans(b"123456789E", b"000000000e")


class OverLimit(ValueError):
    """The message names the limit, and lacks a subject: "has more values than…"."""


def parse_json(text: str | bytes, max_values: int = MAX_VALUES) -> Any:
    data = text.encode() if isinstance(text, str) else text
    may_overflow = check_size(data, max_values)
    parsed = from_json(data, allow_inf_nan=False)
    if may_overflow and has_infinity(parsed):  # 1e999 could be read, but never written again.
        raise ValueError("a number is too large")
    return parsed


def check_size(data: bytes, max_values: int = MAX_VALUES, long_numbers: bool = False) -> bool:
    """Raises `OverLimit` if the JSON is too large. Returns whether some number has a three-digit exponent."""
    values = strings = objects = fractions = 0
    large_exponent = False
    shapes = b""
    for outside, quotes in outside_strings(data):
        values += outside.count(b",")
        strings += quotes
        objects += outside.count(b"{") + outside.count(b"[")
        new_shapes = outside.translate(NUMBER_SHAPES, b"+")
        fractions += max(new_shapes.count(b"."), new_shapes.count(b"0e"))
        shapes = shapes[-MAX_DIGITS:] + new_shapes
        large_exponent |= b"e000" in shapes
        if objects > MAX_OBJECTS:
            raise OverLimit(f"has more objects and arrays than the limit of {MAX_OBJECTS:,}")
        if strings > 2 * MAX_STRINGS:
            raise OverLimit(f"has more strings than the limit of {MAX_STRINGS:,}")
        if values >= max_values:
            raise OverLimit(f"has more values than the limit of {max_values:,}")
        if fractions > MAX_VALUES:  # Floats are slow to parse, and a higher `max_values` is meant for token IDs.
            raise OverLimit(f"has more numbers that are not integers than the limit of {MAX_VALUES:,}")
        if not long_numbers and b"0" * (MAX_DIGITS + 1) in shapes:
            raise OverLimit(f"has a number with more digits than the limit of {MAX_DIGITS}")
    return large_exponent


def outside_strings(data: bytes) -> Iterator[tuple[bytes, int]]:
    """Yields, for each chunk of the data, the bytes outside its strings and its number of unescaped quotes."""
    in_string = 0
    escape = b""
    for start in range(0, len(data), PIECE_BYTES):
        piece = escape + data[start : start + PIECE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        quotes = len(parts) - 1
        yield b"".join(parts[in_string::2]), quotes
        in_string = (in_string + quotes) % 2


def has_infinity(value: Any) -> bool:
    if isinstance(value, dict):
        return any(has_infinity(each) for each in value.values())
    if isinstance(value, list):
        return any(has_infinity(each) for each in value)
    return isinstance(value, float) and math.isinf(value)
