"""Fast paths whose kernels need the weights in a layout of their own.

Weights load in the baseline's layout. A path is tried on a converted copy of one layer's weights. If it wins, all
weights of that shape are converted in place, so the device never holds a second copy of the model.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from latentserve.kernels.cuda.selection import Kernel, Kind, title
from latentserve.kernels.fast_paths import Case, FastPath, Operation
from latentserve.kernels.types import Matrices

Operands = tuple[Any, ...]  # As `Kind` has them. The last is always a `Matrices`.


@dataclass(frozen=True)
class Layout:
    """Each function takes a call's operands."""

    name: str
    variant: Callable[..., str | None]  # Names the weights that share a verdict, or declines them with None.
    convert: Callable[..., Kernel]  # Rewrites the weights' `data` in place, and returns the kernel for those weights.
    for_trial: Callable[..., Operands]  # Adapts the operands to the samples' random inputs.
    tolerance: float


@dataclass
class Use:
    operands: Operands  # Holding these also keeps the ID of their data from being reused.
    kernel: Kernel | None  # None if every layout declined them.


class Layouts:
    """The weights that one kind of operation has met, and the kernel for each."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.offered: list[Layout] = []
        self.uses: dict[int, Use] = {}
        self.undecided: defaultdict[tuple[Layout, str], list[Use]] = defaultdict(list)

    def kernel(self, *operands: Any) -> Kernel | None:
        """Return the kernel for these weights, or None if no layout takes them."""
        if not self.offered:
            return None
        key = id(operands[-1].data)
        if key not in self.uses:
            self.uses[key] = self._meet(operands)
        return self.uses[key].kernel

    def exclude(self, weights: Matrices) -> None:
        """Keep weights that another kind of operation reads in the baseline's layout. Call this before `kernel`."""
        self.uses.setdefault(id(weights.data), Use((weights,), None))

    def operations(self, most_tokens: int) -> list[Operation]:
        """Weights have one layout for steps of all sizes, so all sizes share one verdict."""
        return [
            Operation(title(self.kind.name, variant), self.kind.plain_name, [self._path(layout, variant, most_tokens)])
            for layout, variant in self.undecided
        ]

    def _meet(self, operands: Operands) -> Use:
        for layout in self.offered:
            if variant := layout.variant(*operands):
                use = Use(operands, self.kind.plain)
                self.undecided[layout, variant].append(use)
                return use
        return Use(operands, None)

    def _path(self, layout: Layout, variant: str, most_tokens: int) -> FastPath:
        tried = sorted({min(size.tried, most_tokens) for size in self.kind.sizes})

        def cases(counts: list[int] = tried) -> Iterator[Case]:
            operands = layout.for_trial(*self.undecided[layout, variant][0].operands)
            kernel = layout.convert(*map(copy_of, operands))
            for tokens in counts:
                for sample in self.kind.samples(tokens, *operands):
                    yield Case(sample(kernel), sample(self.kind.plain))

        def prepare() -> None:
            """A library may fetch a kernel for each size. That must fail now, while the baseline can still serve."""
            for case in cases([min(1 << power, most_tokens) for power in range(most_tokens.bit_length() + 1)]):
                case.fast()

        def adopt() -> None:
            for use in self.undecided.pop((layout, variant)):
                use.kernel = layout.convert(*use.operands)
                for weights in filter(is_weights, use.operands):
                    weights.parts.clear()  # This frees the old scales, and stops any other kernel from reading `data`.

        return FastPath(layout.name, str(tried), cases, adopt, layout.tolerance, prepare=prepare)


def is_weights(operand: Any) -> bool:
    return isinstance(operand, Matrices)


def copy_of(operand: Any) -> Any:
    return dataclasses.replace(operand, data=operand.data.clone()) if is_weights(operand) else operand
