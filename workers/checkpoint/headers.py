"""Where each of the text model's tensors lies in safetensors files, under the name that its layer declares."""

import functools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from latentserve.workers.models.multimodal import is_vision, text_name
from latentserve.workers.models.names import Renames, declared_names
from latentserve.workers.protocol.startup import StartupError

LFS = b"version https://git-lfs"
# All of a layer's routed experts in one tensor, as transformers holds them and Mistral publishes them.
STACK = re.compile(r"(?P<block>.+\.mlp\.experts)\.(?P<matrix>gate_up|down)_proj(?P<kind>|_scale_inv)")
# transformers adds a missing "model." to a name, as a model saved without its head needs, and removes an extra one.
MISSING_PREFIX = re.compile(r"^(?=(embed_tokens|layers|norm)\.)")
EXTRA_PREFIX = re.compile(r"^model\.(?=(model|lm_head)\.)")
MATRICES = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}


class Extent(NamedTuple):
    """Consecutive elements of a tensor."""

    first: int
    shape: tuple[int, ...]


class Header(NamedTuple):
    path: Path
    name: str  # The name that the file uses.
    shape: tuple[int, ...]
    dtype: str
    piece: Extent | None = None  # Set if the tensor is a part of the stored one, or has another shape.

    def viewed(self, shape: tuple[int, ...], first: int = 0) -> "Header":
        """The tensor of this shape that begins at one of this tensor's elements."""
        return self._replace(shape=shape, piece=Extent(first + (self.piece.first if self.piece else 0), shape))


def find_tensors(files: list[Path], experts: int, renames: Renames) -> dict[str, Header]:
    return by_declared_name((header for path in files for header in read_headers(path)), experts, renames)


def by_declared_name(headers: Iterable[Header], experts: int, renames: Renames) -> dict[str, Header]:
    found: dict[str, Header] = {}
    for header in (header for header in headers if not is_vision(header.name)):
        name, *others = renamed(header.name, renames)
        if others:
            found.update(divide([name, *others], header))
        elif stack := STACK.fullmatch(name):
            found.update(unstack(stack, header, experts))
        else:
            found[name] = header
    return found


def renamed(stored: str, renames: Renames) -> list[str]:
    """Nearly all of a large checkpoint's names differ only by an expert's number, so they share the work."""
    block, _, rest = stored.partition(".experts.")
    expert, _, matrix = rest.partition(".")
    if not expert.isdigit():
        return apply_renames(stored, renames)
    first = apply_renames(f"{block}.experts.0.{matrix}", renames)
    return [name.replace(".experts.0.", f".experts.{expert}.") for name in first]


@functools.lru_cache(maxsize=1024)
def apply_renames(stored: str, renames: Renames) -> list[str]:
    return declared_names(MISSING_PREFIX.sub("model.", EXTRA_PREFIX.sub("", text_name(stored))), renames)


def own_names(stored: str, experts: int, renames: Renames) -> list[str]:
    """Return the names that `find_tensors` gives to one stored tensor."""
    names = renamed(stored, renames)
    stack = STACK.fullmatch(names[0])
    return [each for expert in range(experts) for each in names_in(stack, expert)] if stack else names


def names_in(stack: re.Match[str], expert: int) -> list[str]:
    return [f"{stack['block']}.{expert}.{matrix}.weight{stack['kind']}" for matrix in MATRICES[stack["matrix"]]]


def divide(names: list[str], header: Header) -> Iterator[tuple[str, Header]]:
    """Give each name an equal share of a tensor's rows."""
    if not header.shape or header.shape[0] % len(names):
        raise StartupError(
            f"The tensor {header.name} has the shape {list(header.shape)}, which is not {len(names)} equal parts."
        )
    shape = (header.shape[0] // len(names), *header.shape[1:])
    for number, name in enumerate(names):
        yield name, header.viewed(shape, number * math.prod(shape))


def unstack(stack: re.Match[str], header: Header, experts: int) -> Iterator[tuple[str, Header]]:
    """Yield each expert's matrices. Gate rows come before up rows, and a single row of scales serves both."""
    whole = header.shape[1:]
    is_halved = stack["matrix"] == "gate_up" and whole[:1] not in ((), (1,))
    if header.shape[:1] != (experts,) or (is_halved and whole[0] % 2):
        raise StartupError(
            f"The tensor {header.name} has the shape {list(header.shape)}, "
            f"which does not divide among the {experts} experts of config.json."
        )
    shape = (whole[0] // 2, *whole[1:]) if is_halved else whole
    step = math.prod(shape) if is_halved else 0
    for expert in range(experts):
        for number, name in enumerate(names_in(stack, expert)):
            first = expert * math.prod(whole) + number * step
            yield name, header.viewed(shape, first)


def read_headers(path: Path) -> list[Header]:
    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
            return [Header(path, name, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()]
    except FileNotFoundError as error:
        raise StartupError(f"{path} is missing; download it again.") from error
    except (SafetensorError, OSError) as error:
        if isinstance(error, SafetensorError) and path.stat().st_size < 1024 and path.read_bytes().startswith(LFS):
            raise StartupError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`.") from error
        raise StartupError(f"{path} is cut short or damaged ({error}); download it again.") from error
