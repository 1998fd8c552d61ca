"""What a config says of a checkpoint's quantization, and the formats that follow from it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from latentserve.kernels.formats import CHUNK, WeightFormat
from latentserve.workers.checkpoint.schemes.encodings import Encoding
from latentserve.workers.layers.weight_spec import WeightSpec
from latentserve.workers.models.spec import Quantization
from latentserve.workers.protocol.startup import StartupError

Details = dict[str, Any]  # A `quantization_config`.
EncodingOf = Callable[[str], Encoding | None]  # Takes a module's name, which is its matrix's name without ".weight".
WIDEST_CUT = 128


@dataclass(frozen=True, slots=True)
class Scheme:
    method: str  # This is empty if the number format alone names the scheme.
    encodings: tuple[Encoding, ...]  # The first is assumed for a quantized matrix that the config does not mention.
    encoding_of: EncodingOf
    alternatives: tuple[Encoding, ...] = ()  # For a matrix whose dtype shows that it is not encoded as declared.

    def quantization(self, encoding_of: EncodingOf | None = None) -> Quantization:
        """Pass `encoding_of` if the encodings in the files are known; it then overrides the config's."""
        kinds = " and ".join(sorted({encoding.kind for encoding in self.encodings}))
        block = max(encoding.format.block if encoding.format else CHUNK for encoding in self.encodings)
        format_of = held_formats(encoding_of or self.encoding_of)
        return Quantization(f"{self.method} {kinds}".strip(), min(block, WIDEST_CUT), format_of)


def held_formats(encoding_of: EncodingOf) -> Callable[[WeightSpec], WeightFormat | None]:
    """Matrices that are fused or stacked stay quantized only if all have one format."""

    @functools.cache
    def shared(names: frozenset[str], stack: int) -> WeightFormat | None:
        modules = (name.format(expert).removesuffix(".weight") for name in names for expert in range(stack or 1))
        formats = {encoding.format if encoding else None for encoding in set(map(encoding_of, modules))}
        return formats.pop() if len(formats) == 1 else None

    def format_of(weight: WeightSpec) -> WeightFormat | None:
        format = shared(frozenset([weight.name, weight.fused_with or weight.name]), weight.stack)
        if not (format and format.reordered):
            return format
        if weight.name == "model.embed_tokens.weight":  # Lookups do not put columns back in order.
            return None
        return replace(format, reordered=not weight.sortable)

    return format_of


def in_layer(module: str) -> bool:
    return module not in ("lm_head", "model.embed_tokens")


def names(details: Details, key: str) -> list[str]:
    given = details.get(key) or []
    return [given] if isinstance(given, str) else list(given)


def setting(details: Details, method: str, key: str, supported: tuple[Any, ...], default: Any = None) -> Any:
    """The entry of `supported` that the config names, in any letter case."""
    given = default if details.get(key) is None else details[key]
    for choice in supported:
        if str(given).lower() == str(choice).lower():
            return choice
    choices = ", ".join(map(repr, supported))
    raise StartupError(f"{method} with {key} {given!r} is not supported; use a checkpoint with {choices}.")


def group_size(details: Details, method: str, default: int | None = None) -> int | None:
    """Return the count of columns that share a scale, or None if a whole row does."""
    size = default if details.get("group_size") is None else details["group_size"]
    if type(size) is not int or (size < 1 and size != -1):
        raise StartupError(f"{method} with group_size {size!r} is not supported; it must be a count of columns, or -1.")
    return None if size == -1 else size
