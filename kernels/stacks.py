"""Stacks of quantised matrices as the reference and the Triton kernels hold them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from latentserve.kernels.formats import WeightFormat
from latentserve.kernels.quantised import Quantised, Weight
from latentserve.kernels.types import Matrices


def pack(
    matrices: Iterable[Weight], count: int, outputs: int, inputs: int, format: WeightFormat, device: torch.device
) -> Matrices:
    """`data` has the codes [count, outputs, inputs], and each other part is [count, blocks or groups, outputs]."""
    stacks: dict[str, Tensor] = {}
    for number, matrix in enumerate(matrices):
        assert isinstance(matrix, Quantised) and matrix.format == format
        for name, part in matrix.parts.items():
            part = part if name == "codes" else part.T
            if name not in stacks:
                stacks[name] = torch.empty(count, *part.shape, dtype=part.dtype, device=device)
            stacks[name][number] = part
    return Matrices(stacks.pop("codes"), count, outputs, inputs, format, stacks)


def unpack(weights: Matrices, number: int, rows: slice | Tensor = slice(None)) -> Quantised:
    assert weights.format
    parts = {name: part[number].T[rows] for name, part in weights.parts.items()}
    return Quantised(weights.format, weights.data[number, rows], **parts)
