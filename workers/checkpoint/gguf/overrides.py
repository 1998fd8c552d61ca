"""`--override-kv`: metadata that the user sets, in llama.cpp's syntax."""

import contextlib
from collections.abc import Callable, Iterable

from latentserve.workers.models.gguf.metadata import shown
from latentserve.workers.protocol.startup import Options, StartupError

Value = bool | int | float | str
BOOLEANS = {"true": True, "false": False}
TYPES: dict[str, Callable[[str], Value]] = {"bool": BOOLEANS.__getitem__, "int": int, "float": float, "str": str}


def parse_overrides(given: Iterable[str]) -> dict[str, Value]:
    """Parse KEY=TYPE:VALUE, or KEY=VALUE with the first type that fits. The last entry for a key wins."""
    return dict(map(parse_override, given))


def parse_override(text: str) -> tuple[str, Value]:
    key, equals, value = text.partition("=")
    kind, colon, typed_value = value.partition(":")
    readers, value = ([TYPES[kind]], typed_value) if colon and kind in TYPES else (list(TYPES.values()), value)
    for read in readers if key and equals else []:
        with contextlib.suppress(KeyError, ValueError):
            return key, read(value)
    raise StartupError(f"--override-kv {shown(text)} is not KEY=TYPE:VALUE, with a value of type {', '.join(TYPES)}.")


def refuse_overrides(options: Options) -> None:
    """Refuse --override-kv. This is called for a model that is not GGUF."""
    if options.override_kv:
        model = options.model or "the demo model"
        raise StartupError(f"--override-kv sets a GGUF file's metadata, and {model} is not GGUF; leave the flag out.")
