"""Selects the kernel for each call, and records the shapes that it sees so that fast paths are tuned on those."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from latentserve.kernels.fast_paths import ROUNDING, Case, FastPath, Operation, Run


class Size(NamedTuple):
    name: str
    most: int  # The most tokens in this range of sizes.
    tried: int  # The count of tokens at which the range is timed.


ANY_SIZE = (Size("", 1 << 62, 0),)
# The first range is bound by memory, and the last by arithmetic. No kernel is best in all three.
BY_TOKENS = (Size(", up to 16 tokens", 16, 1), Size(", up to 512 tokens", 512, 128), Size(", more", 1 << 62, 2048))

Kernel = Callable[..., Any]
Sample = Callable[[Kernel], Run]  # Binds inputs of one shape to any kernel of its kind.
Shapes = dict[Hashable, tuple[Any, ...]]  # The operands of a call with each shape.


@dataclass(frozen=True)
class Kind:
    """A kind of operation. Its kernels take the same arguments, which end with its `operands`: weights, or a shape."""

    name: str
    plain_name: str
    plain: Kernel
    samples: Callable[..., Iterator[Sample]]  # Takes a count of tokens and the operands.
    sizes: tuple[Size, ...] = ANY_SIZE


@dataclass(frozen=True)
class Candidate:
    name: str
    kernel: Kernel
    takes: Callable[..., bool]  # Whether the kernel takes these operands. It runs at every call, so it must be fast.
    tolerance: float = ROUNDING
    compiles_anew: Callable[[int], bool] | None = None  # Whether this many tokens may need a new compilation.


class Selection:
    def __init__(self, kinds: list[Kind]) -> None:
        self.kinds = {kind.name: kind for kind in kinds}
        self.candidates: defaultdict[str, list[Candidate]] = defaultdict(list)  # By the kind's name.
        # By the kind's name and its variant, such as the weights' format; and then by shape.
        self.met: defaultdict[tuple[str, str], Shapes] = defaultdict(dict)
        self.chosen: dict[tuple[str, str, Hashable, int], Candidate] = {}  # By kind, variant, shape and size.
        self.trusted: str | None = None  # For checks: candidates of this name are used without autotuning.

    def kernel(self, kind: str, variant: str, shape: Hashable, tokens: int, *operands: Any) -> Kernel:
        self.met[kind, variant].setdefault(shape, operands)
        size = bisect.bisect_left(self.kinds[kind].sizes, tokens, key=lambda size: size.most)
        candidate = self.chosen.get((kind, variant, shape, size))
        if self.trusted:
            candidate = next((each for each in self._taking(kind, operands) if each.name == self.trusted), None)
        return candidate.kernel if candidate and candidate.takes(*operands) else self.kinds[kind].plain

    def operations(self, most_tokens: int) -> list[Operation]:
        """List what to autotune. Matrices of different dimensions may each get a different kernel."""
        found = []
        for (name, variant), shapes in self.met.items():
            kind = self.kinds[name]
            contested: defaultdict[str, Shapes] = defaultdict(dict)
            for shape, operands in shapes.items():
                if self._taking(name, operands):
                    contested[dimensions(shape)][shape] = operands
            if not contested:
                found.append(Operation(title(name, variant), kind.plain_name, []))
            for label, alike in contested.items():
                candidates = [each for each in self.candidates[name] if any(each.takes(*op) for op in alike.values())]
                for place, size in enumerate(kind.sizes):
                    least = kind.sizes[place - 1].most + 1 if place else 1
                    if served := range(least, min(size.most, most_tokens) + 1):
                        paths = [self._path(kind, variant, alike, place, served, each) for each in candidates]
                        found.append(Operation(title(name, variant, label) + size.name, kind.plain_name, paths))
        return found

    def _taking(self, kind: str, operands: tuple[Any, ...]) -> list[Candidate]:
        return [candidate for candidate in self.candidates[kind] if candidate.takes(*operands)]

    def _path(
        self, kind: Kind, variant: str, shapes: Shapes, size: int, served: range, candidate: Candidate
    ) -> FastPath:
        tokens = min(kind.sizes[size].tried, served[-1])
        taken = {shape: each for shape, each in shapes.items() if candidate.takes(*each)}

        def cases() -> Iterator[Case]:
            for operands in taken.values():
                for sample in kind.samples(tokens, *operands):
                    yield Case(sample(candidate.kernel), sample(kind.plain))

        def prepare() -> None:
            if candidate.compiles_anew:
                counts = {served[0], *filter(candidate.compiles_anew, served)}
                for count, operands in itertools.product(sorted(counts), taken.values()):
                    for sample in kind.samples(count, *operands):
                        sample(candidate.kernel)()

        def adopt() -> None:
            self.chosen.update({(kind.name, variant, shape, size): candidate for shape in taken})

        return FastPath(candidate.name, f"{tokens} {list(taken)}", cases, adopt, candidate.tolerance, prepare=prepare)


def dimensions(shape: Hashable) -> str:
    """Name a matmul's shape by its integers, such as `2048x7168`. Other kinds of shape have no name."""
    return "x".join(str(each) for each in shape if type(each) is int) if type(shape) is tuple else ""


def title(kind: str, *details: str) -> str:
    return f"{kind} ({', '.join(filter(None, details))})" if any(details) else kind
