"""The keys of a GGUF file. Each is checked as it is asked for, because a file may give any key any type."""

import array
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from latentserve.workers.protocol.startup import StartupError

LARGEST_INTEGER = 1 << 24
LARGEST_NUMBER = 1e12
REQUIRED: Any = object()


def shown(value: object) -> str:
    """Format a value from a file as one short line of plain text."""
    text = repr(value[:100] if isinstance(value, str | list | array.array) else value)
    return text if len(text) <= 100 else f"{text[:100]}..."


@dataclass(frozen=True, slots=True)
class Metadata:
    file: str
    values: dict[str, Any]
    prefix: str = ""
    unread_overrides: set[str] = field(default_factory=set)  # Shared with each view that `under` gives.

    def overridden(self, overrides: Mapping[str, Any]) -> "Metadata":
        return replace(self, values=self.values | dict(overrides), unread_overrides=set(overrides))

    def refuse_unread_overrides(self, but: tuple[str, ...] = ()) -> None:
        """Refuse overrides that nothing read. Call this after reading the prefix's keys, except those under `but`."""
        for key in sorted(self.unread_overrides):
            if key.startswith(self.prefix) and not key.startswith(but):
                raise StartupError(
                    f"--override-kv sets {shown(key)}, which has no effect on {self.file}; check its name."
                )

    def under(self, name: str) -> "Metadata":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def integer(self, key: str, default: int = REQUIRED, least: int = 1, most: int = LARGEST_INTEGER) -> int:
        value: int = self._get(key, default, int, "a whole number")
        if value != default and not least <= value <= most:
            raise self.invalid(key, f"from {least:,} to {most:,}")
        return value

    def number(self, key: str, default: float = REQUIRED, least: float = 0) -> float:
        value = self._get(key, default, (int, float), "a number")
        if not least <= value <= LARGEST_NUMBER:
            raise self.invalid(key, f"from {least:g} to {LARGEST_NUMBER:g}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, int, "true or false"))

    def text(self, key: str, default: str = REQUIRED) -> str:
        return str(self._get(key, default, str, "a string"))

    def texts(self, key: str, default: list[str] = REQUIRED) -> list[str]:
        return list(self._get(key, default, list, "a list of strings"))

    def numbers(self, key: str, count: int, default: float, padded: bool = False) -> list[float]:
        """A `padded` list may be longer, and its end is then ignored."""
        if key not in self:
            return [default] * count
        values = self._get(key, REQUIRED, array.array, "a list of numbers")
        if len(values) < count or (len(values) > count and not padded):
            raise self.invalid(key, f"a list of {count:,} numbers")
        return list(values[:count])

    def integers(self, key: str) -> list[int]:
        """Return a list of any length, which is empty if the key is absent. None of its numbers is negative."""
        values = list(self._get(key, [], array.array, "a list of whole numbers"))
        if not all(isinstance(each, int) and each >= 0 for each in values):
            raise self.invalid(key, "a list of whole numbers")
        return values

    def refuse_unless(self, key: str, supported: int) -> None:
        """Refuse any other value of a key that changes the model's output in a way that is not implemented."""
        if self._get(key, supported, object, "") != supported:
            way_on = f"--override-kv {self.prefix}{key}=int:{supported}"
            raise self.invalid(key, f"{supported}, because no other is supported. To go on without it, add {way_on}")

    def invalid(self, key: str, expected: str) -> StartupError:
        name = self.prefix + key
        return StartupError(f"{self.file} sets {shown(name)} to {shown(self.values[name])}; it must be {expected}.")

    def _get(self, key: str, default: Any, kind: type | tuple[type, ...], expected: str) -> Any:
        if key not in self:
            if default is REQUIRED:
                raise StartupError(
                    f"{self.file} lacks the key {self.prefix}{key}; convert the model again, or use --override-kv."
                )
            return default
        self.unread_overrides.discard(self.prefix + key)
        if not isinstance(value := self.values[self.prefix + key], kind):
            raise self.invalid(key, expected)
        return value


class GgufHeader(Protocol):
    """What a family may read of a file's header."""

    @property
    def metadata(self) -> Metadata: ...

    @property
    def tensors(self) -> Mapping[str, Any]:
        """The tensors by name. Each has a `shape` and a `type`."""

    @property
    def rotary_factors(self) -> dict[str, list[float]]: ...
