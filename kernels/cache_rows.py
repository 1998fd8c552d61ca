"""The FP8 cache, in plain torch. Its tensors are uint8.

A group of a row is its e4m3 codes, a scale for the latent, a scale for the rotary part, and zeros up to a multiple of
16 bytes. A scale is a power of two, kept as a float32's exponent byte. So bf16 holds every value exactly, and a value
that is read and stored again stays the same.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.types import fp8_group_bytes

LEAST_EXPONENT = 16  # Under this, a code times its scale would be subnormal.


def to_stored(rows: Tensor, latent: int, rope: int, dtype: torch.dtype) -> Tensor:
    """Convert rows [..., groups * (latent + rope)] to the form in which a cache of that dtype stores them."""
    if dtype != torch.uint8:
        return rows.to(dtype)
    groups = rows.float().unflatten(-1, (-1, latent + rope))
    codes, exponents = zip(*map(quantize_part, groups.split([latent, rope], dim=-1)), strict=True)
    stored = torch.cat([*codes, *exponents], dim=-1)
    return F.pad(stored, (0, fp8_group_bytes(latent + rope) - stored.shape[-1])).flatten(-2)


def from_stored(rows: Tensor, latent: int, rope: int, dtype: torch.dtype) -> Tensor:
    """Dequantize rows of a cache to that dtype."""
    if rows.dtype != torch.uint8:
        return rows.to(dtype)
    width = latent + rope
    groups = rows.unflatten(-1, (-1, fp8_group_bytes(width)))
    values = groups[..., :width].view(torch.float8_e4m3fn).float()
    scales = power_of_two(groups[..., width : width + 2].int())
    values[..., :latent] *= scales[..., :1]
    values[..., latent:] *= scales[..., 1:]
    return values.flatten(-2).to(dtype)


def quantize_part(values: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize to e4m3. Return the codes, and the exponent that scales the largest value into (224, 448]."""
    largest = F.pad(values.abs(), (0, 1)).amax(-1, keepdim=True)  # A part may be empty.
    exponent = (((largest.view(torch.int32) + 0x1FFFFF) >> 23) - 8).clamp_(min=LEAST_EXPONENT)
    codes = (values / power_of_two(exponent)).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), exponent.to(torch.uint8)


def power_of_two(exponent: Tensor) -> Tensor:
    return (exponent << 23).view(torch.float32)
