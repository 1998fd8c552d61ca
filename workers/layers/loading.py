"""Loads a rank's tensors from a checkpoint into the kernels."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.quantized import Weight, dequantize, format_of
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import Matrices
from latentserve.workers.layers.weight_spec import WeightSpec

Table = Callable[[np.ndarray], Tensor]  # Looks up rows by their numbers, and returns them as floats on the host.


class TensorSource(Protocol):
    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weight:
        """Read these rows and columns of a tensor. None stands for all of them."""

    def prefetch(self, name: str, rows: range | None = None) -> None:
        """Begin to bring these rows from the disk, without waiting for them."""

    def table(self, name: str) -> Table:
        """Map a tensor whose role is `MAPPED`. All processes on a host share its memory."""

    def tokenizer_file(self) -> Path: ...


@dataclass(frozen=True, slots=True)
class Weights:
    """One rank's slices of the tensors under one prefix."""

    source: TensorSource
    kernels: Kernels
    specs: dict[str, WeightSpec]
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def prefetch(self) -> None:
        """Begin to bring every tensor under the prefix from the disk."""
        for name, spec in self.specs.items():
            if name.startswith(self.prefix):
                self.source.prefetch(name, spec.rows)

    def has(self, name: str, kind: str = "weight") -> bool:
        return f"{self.prefix}{name}.{kind}" in self.specs

    def read(self, name: str, kind: str = "weight") -> Weight:
        """Pass an empty `kind` for a tensor that was declared by its whole name."""
        name = f"{self.prefix}{name}.{kind}".removesuffix(".")
        spec = self.specs[name]
        return self.source.read(name, spec.rows, spec.columns)

    def exact(self, name: str, kind: str = "weight") -> Tensor:
        """Read a small tensor that stays in float32, whatever the dtype."""
        return dequantize(self.read(name, kind)).to(self.kernels.device, torch.float32, copy=True)

    def pack(self, weight: Weight) -> Matrices:
        return self.pack_stack([weight], 1)

    def pack_stack(self, stack: Iterable[Weight], count: int) -> Matrices:
        """Pack `count` matrices, taking them one at a time."""
        rest = iter(stack)
        first = next(rest)
        outputs, inputs = first.shape
        return self.kernels.pack(itertools.chain([first], rest), count, outputs, inputs, format_of(first))
