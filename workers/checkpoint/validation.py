"""Checks a checkpoint's tensors against those that its model declares, whatever the format of its files."""

import math
import re
from collections.abc import Container, Iterable, Mapping
from typing import Protocol

from latentserve.workers.checkpoint.schemes.encodings import Stored
from latentserve.workers.protocol.startup import StartupError

LAYER = re.compile(r"(?:model\.layers|blk)\.([0-9]{1,9})\.")


class Found(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...


def check_tensors(expected: Mapping[str, Stored], found: Mapping[str, Found], where: object, config: str) -> None:
    """Check the tensors' shapes and dtypes. In messages, `where` names the checkpoint and `config` its description."""
    for name, stored in expected.items():
        if name in found and (problem := mismatch(found[name], stored, config)):
            raise StartupError(f"The tensor {name} of {where} {problem}.")
    if missing := [name for name, stored in expected.items() if name not in found and not stored.optional]:
        others = f" and {len(missing) - 1:,} more" if missing[1:] else ""
        raise StartupError(f"{where} lacks the tensor {missing[0]}{others}.")


def mismatch(found: Found, expected: Stored, config: str) -> str | None:
    """Say how a tensor differs from what is expected, if it does. An empty list of dtypes allows any dtype."""
    is_double = found.dtype == "F64" and expected.dtypes == Stored(()).dtypes
    if expected.dtypes and found.dtype not in expected.dtypes and not is_double:
        return f"is stored as {found.dtype}, but {config} implies {' or '.join(expected.dtypes)}"
    is_the_one_number = expected.shape == () and math.prod(found.shape) == 1
    if found.shape != expected.shape and not is_the_one_number:
        return f"has the shape {list(found.shape)}, but {config} implies {list(expected.shape)}"
    return None


def unexpected_tensors(found: Iterable[str], expected: Container[str], layers: int) -> list[str]:
    """Return the tensors that the model does not expect. MTP layers, which may follow its last, are left out."""
    others = (name for name in found if name not in expected and not name.startswith("mtp."))
    return [name for name in others if not ((layer := LAYER.match(name)) and int(layer[1]) >= layers)]
