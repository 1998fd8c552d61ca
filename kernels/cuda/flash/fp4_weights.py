"""Converts NVFP4 and MXFP4 stacks to the layouts of Blackwell's tensor cores. No weight changes its value."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels import stacks
from latentserve.kernels.formats import DOUBLED_E2M1, WeightFormat
from latentserve.kernels.types import Matrices

MXFP4 = WeightFormat(bits=4, table=DOUBLED_E2M1, scale_dtype="bfloat16")


class Fp4(NamedTuple):
    codes: Tensor  # [count, outputs, inputs / 2], in the memory of the stack's `data`. An even input has the low bits.
    block_scales: Tensor  # [count, outputs up to a multiple of 128, blocks], as bytes in `swizzled` order


def is_calibrated_nvfp4(weights: Matrices) -> bool:
    """Only NVFP4 has input scales, and only if its publisher meant the activations to be quantized too."""
    return any(weights.input_scales)


def is_mxfp4(weights: Matrices) -> bool:
    """Checkpoints may store the scales as floats, which need not be powers of two."""
    if weights.format != MXFP4:
        return False
    return all(torch.equal(as_e8m0(each).float(), 2 * each.float()) for each in weights.parts["scales"].split(16))


def global_scales(weights: Matrices) -> Tensor:
    """Return NVFP4's [count, outputs]. Rows differ if they came from different matrices."""
    return 2 * weights.parts["scales"][:, 0]  # The format's table is doubled.


def convert(weights: Matrices, rows: Tensor) -> Fp4:
    """Rewrite the codes in place, a matrix at a time. `rows` gives the old row for each new one."""
    codes = weights.data.view(torch.uint8)
    rows = rows.to(codes.device)
    block_scales = []
    for number in range(weights.count):
        matrix = stacks.unpack(weights, number, rows)
        codes[number] = matrix.codes[:, 0::2] | matrix.codes[:, 1::2] << 4
        block_scales.append(swizzled(as_e8m0(matrix.scales) if matrix.steps is None else matrix.steps))
    return Fp4(codes, torch.stack(block_scales))


def as_e8m0(halved_scales: Tensor) -> Tensor:
    return (2 * halved_scales.float()).to(torch.float8_e8m0fnu)


def swizzled(scales: Tensor) -> Tensor:
    """Cut [rows, blocks] into tiles of 128 by 4. Within a tile, rows that are 32 apart are neighbours."""
    padded = F.pad(scales.view(torch.uint8), (0, 0, 0, -len(scales) % 128))
    return padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3).reshape(padded.shape).contiguous()
