"""Lossless packing of bf16 panels into three quarters of the bytes, since reading weights bounds decode's time.

The weights of one column span few exponents. So each keeps its sign, its mantissa and 4 bits of exponent, counted from
its column's base. The rare one that is too small for that is listed beside the panel, whole.
"""

import torch
from torch import Tensor


def length(inputs: int) -> int:
    """Return a narrow panel's length in vectors: the bases, 3 for every 4 inputs, and the list of outliers."""
    return 2 + inputs // 4 * 3 + inputs // 128 + 2


def fill(panels: Tensor, wide: Tensor) -> bool:
    """Pack bf16 `wide` [panels, inputs, width] into int16 `panels`. Return False if a list of outliers overflows."""
    bits, words = wide.view(torch.int16), wide.shape[1] // 4 * 3
    size = (bits & 0x7FFF).unflatten(1, (-1, 2))  # The even and the odd columns' vectors alternate.
    base = ((size.amax(1, keepdim=True) & 0x7F00) - 0x0700).clamp_(min=0)
    size -= base
    panel, place = (size < 0).flatten(1).nonzero(as_tuple=True)
    # Each entry is a 32-bit index and then a value. An index of -1 ends the list.
    entries = panels[:, 2 + words :].flatten(1).view(torch.int32).unflatten(1, (-1, 2)).fill_(-1)
    number = torch.arange(len(panel)) - torch.searchsorted(panel, panel)
    if len(panel) and number.max() + 1 >= entries.shape[1]:
        return False
    entries[panel, number] = torch.stack([place, bits.flatten(1)[panel, place]], dim=1).int()
    # A code is the top 12 bits of a word. Every fourth weight is split over the low bits of the other three.
    codes = ((size.flatten(1, 2) << 4) & 0x7FF0 | bits & -0x8000).unflatten(1, (-1, 4))
    panels[:, :2] = base[:, 0]
    for word, shift in enumerate((12, 8, 4)):
        panels[:, 2 + word : 2 + words : 3] = codes[:, :, word] | (codes[:, :, 3] >> shift) & 15
    return True
