"""The way of a rank's tensors from a checkpoint into the kernels."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from latentserve.kernels.quantised import Weight, format_of, widen
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import Matrices
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.layers.spec import Part


class Source(Protocol):
    model: ModelSpec  # As the weights show it, which a plan made before they were downloaded may not.

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weight:
        """These rows and columns of a tensor; None stands for all."""

    def prefetch(self, name: str, rows: range | None = None) -> None:
        """Begin to bring these rows from the disk, without waiting for them."""

    def has_prediction_layer(self) -> bool:
        """It raises `StartupError` for one that is there but faulty."""

    def fingerprint(self, thorough: bool, progress: Callable[[int], object]) -> str: ...


@dataclass(frozen=True, slots=True)
class Weights:
    """One rank's parts of the tensors under one prefix."""

    source: Source
    kernels: Kernels
    parts: dict[str, Part]
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def prefetch(self) -> None:
        """Of every tensor under the prefix."""
        for name, part in self.parts.items():
            if name.startswith(self.prefix):
                self.source.prefetch(name, part.rows)

    def has(self, name: str, kind: str = "weight") -> bool:
        return f"{self.prefix}{name}.{kind}" in self.parts

    def read(self, name: str, kind: str = "weight") -> Weight:
        name = f"{self.prefix}{name}.{kind}"
        part = self.parts[name]
        return self.source.read(name, part.rows, part.columns)

    def wide(self, name: str, kind: str = "weight") -> Tensor:
        """Never quantised."""
        return widen(self.read(name, kind))

    def exact(self, name: str, kind: str = "weight") -> Tensor:
        """A small tensor that stays in float32 whatever the dtype."""
        return self.wide(name, kind).to(self.kernels.device, torch.float32, copy=True)

    def pack(self, weight: Weight) -> Matrices:
        outputs, inputs = weight.shape
        return self.kernels.pack([weight], 1, outputs, inputs, format_of(weight))

    def pack_stack(self, stack: Sequence[Weight]) -> Matrices:
        outputs, inputs = stack[0].shape
        return self.kernels.pack(stack, len(stack), outputs, inputs, format_of(stack[0]))
