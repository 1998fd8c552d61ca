"""LoRA as the layers see it. A layer opens an `Update` for each packed matrix, and adds it to that matrix's outputs.

An update has a slot for each adapter that a step may name. Its buffers never move, so graphs serve any adapter.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import host_empty, upload
from latentserve.kernels.types import RANK_STEP, Factors
from latentserve.workers.layers.weight_spec import WeightSpec


class Delta(NamedTuple):
    """What an adapter adds to one matrix: b @ a."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


class Basis(NamedTuple):
    """How a source changes a checkpoint's matrix: it may reorder rows and columns, and scale them by powers of two."""

    row_order: Tensor | None = None
    column_order: Tensor | None = None
    row_shifts: Tensor | None = None
    column_shifts: Tensor | None = None

    def express(self, delta: Delta) -> Delta:
        a = delta.a if self.column_order is None else delta.a[:, self.column_order]
        b = delta.b if self.row_order is None else delta.b[self.row_order]
        a = a if self.column_shifts is None else a.ldexp(self.column_shifts)
        return Delta(a, b if self.row_shifts is None else b.ldexp(self.row_shifts[:, None]))


Deltas = dict[str, Delta]  # By the matrix's declared name, whole, and as the checkpoint has it.
Stacked = tuple[Tensor, Tensor]  # One slot of `Factors`: a [1 or count, rank, inputs], b [1 or count, rank, outputs].


@dataclass(frozen=True, slots=True)
class Update:
    kernels: Kernels
    factors: Factors
    slots: Tensor  # Each token's slot in the current step.

    def add(self, y: Tensor, x: Tensor, picks: Tensor | None = None, tokens: Tensor | None = None) -> Tensor:
        """Add to y [rows, (members,) outputs], and return it. If rows are not the step's, `tokens` has each one's."""
        slots = self.slots if tokens is None else self.slots[tokens]
        by_member = (y, x) if y.ndim == 3 else (y[:, None], x[:, None])
        self.kernels.add_low_rank(*by_member, self.factors, slots, picks)
        return y

    def transposed(self) -> "Update":
        return dataclasses.replace(self, factors=Factors(self.factors.b, self.factors.a, self.factors.ranks))


@dataclass(frozen=True, slots=True)
class Site:
    """The buffers of one `Update`, and how an adapter fills them."""

    names: Sequence[str]
    build: Callable[[Deltas], Stacked]
    buffers: Factors

    def prepare(self, deltas: Deltas) -> Stacked:
        """Return the adapter's factors in host memory, as a slot holds them."""
        a, b = self.build(deltas)
        return self._held(a), self._held(b)

    def fill(self, slot: int, factors: Stacked | None) -> None:
        """Queue the copies, without waiting for the device."""
        for buffer, factor in zip(self.buffers, factors or (), strict=False):
            buffer[slot, :, : factor.shape[1]] = upload(factor, buffer.device)
        self.buffers.ranks[slot].fill_(factors[0].shape[1] if factors else 0)

    def _held(self, factor: Tensor) -> Tensor:
        factor, like = F.pad(factor, (0, 0, 0, -factor.shape[1] % RANK_STEP)), self.buffers.a
        memory = host_empty((factor.numel() * like.itemsize,), like.device)
        return memory.view(like.dtype).view(factor.shape).copy_(factor)


@dataclass(frozen=True, slots=True)
class Sites:
    """Opens the updates of a rank's matrices under one prefix."""

    kernels: Kernels
    specs: dict[str, WeightSpec]
    slot_count: int
    max_rank: int
    targets: Sequence[str]  # If any are given, a matrix gets no update unless one of them is a part of its name.
    slots: Tensor  # For `Update.slots`.
    prefix: str = ""
    opened: list[Site] = field(default_factory=list)
    bases: dict[str, Basis] = field(default_factory=dict)

    def under(self, name: str, slots: Tensor | None = None) -> "Sites":
        prefix = f"{self.prefix}{name}." if name else self.prefix
        return dataclasses.replace(self, prefix=prefix, slots=self.slots if slots is None else slots)

    def name(self, module: str) -> str:
        return f"{self.prefix}{module}.weight"

    def is_target(self, name: str) -> bool:
        return not self.targets or any(f".{target}." in f".{name}" for target in self.targets)

    def own(self, name: str, delta: Delta) -> Delta:
        """This rank's slice of a delta, in the basis of the loaded matrix."""
        a, b = self.bases.get(name, Basis()).express(delta)
        rows, columns = self._cuts(name)
        return Delta(a[:, columns.start : columns.stop], b[rows.start : rows.stop])

    def matrix(self, *modules: str, arrange: Callable[..., Tensor] | None = None) -> Update | None:
        """Open the update of one matrix, or of several whose rows `arrange` joins. It is None if the rank has none."""
        return self.stack([self], modules, arrange) if self.name(modules[0]) in self.specs else None

    def stack(
        self, blocks: list["Sites"], modules: Sequence[str], arrange: Callable[..., Tensor] | None = None
    ) -> Update | None:
        """Open the update of a stack that has one such matrix from each block."""
        names = [[block.name(module) for module in modules] for block in blocks]
        shapes = [tuple(map(len, self._cuts(name))) for name in names[0]]

        def build(deltas: Deltas) -> Stacked:
            parts = ([self.own(name, deltas[name]) if name in deltas else None for name in own] for own in names)
            joined = [join(own, shapes, arrange) for own in parts]
            rank = max(len(each.a) for each in joined)
            padded = [[F.pad(part, (0, 0, 0, rank - len(part))) for part in (a, b.T)] for a, b in joined]
            return torch.stack([a for a, _ in padded]), torch.stack([b for _, b in padded])

        a, b = (len(blocks), shapes[0][1]), (len(blocks), sum(rows for rows, _ in shapes))
        return self.open([name for own in names for name in own], build, a, b, len(modules))

    def open(
        self, names: Sequence[str], build: Callable[[Deltas], Stacked], a: tuple[int, int], b: tuple[int, int],
        parts: int = 1,
    ) -> Update | None:  # fmt: skip
        """`a` and `b` are each factor's count and width. `build` is called for adapters that have any of the names."""
        if not any(map(self.is_target, names)) or 0 in (*a, *b):
            return None
        capacity, device = -(-parts * self.max_rank // RANK_STEP) * RANK_STEP, self.kernels.device
        shapes = ((self.slot_count, count, capacity, width) for count, width in (a, b))
        held = [torch.empty(shape, dtype=self.kernels.dtype, device=device) for shape in shapes]
        ranks = torch.zeros(self.slot_count, dtype=torch.int32, device=device)
        self.opened.append(Site(names, build, Factors(held[0], held[1], ranks)))
        first, second = (each.expand(-1, max(a[0], b[0]), -1, -1) for each in held)
        return Update(self.kernels, Factors(first, second, ranks), self.slots)

    def _cuts(self, name: str) -> tuple[range, range]:
        spec = self.specs[name]
        rows = range(spec.shape[0]) if spec.rows is None else spec.rows
        return rows, range(spec.shape[1]) if spec.columns is None else spec.columns


def join(parts: list[Delta | None], shapes: list[tuple[int, ...]], arrange: Callable[..., Tensor] | None) -> Delta:
    """Make one delta of several on the same input. Their ranks add up, unless they were trained as one matrix."""
    present = [part for part in parts if part]
    is_shared = all(torch.equal(part.a, present[0].a) for part in present)
    a = torch.cat([torch.empty(0, shapes[0][1]), *(part.a for part in (present[:1] if is_shared else present))])
    rows, first = [torch.zeros(outputs, len(a)) for outputs, _ in shapes], 0
    for part, b in zip(parts, rows, strict=True):
        if part:
            b[:, first : first + len(part.a)] = part.b
            first += 0 if is_shared else len(part.a)
    return Delta(a, arrange(*rows) if arrange and len(a) else torch.cat(rows))
