"""bf16 panels in three quarters of the bytes, with no bit lost. Decode's time is the time to read its weights.

The weights of one column span few exponents. So each keeps its sign, its mantissa and 4 bits of exponent, counted from
its column's base. The rare one that is too small for that is listed beside the panel, whole.
"""

import torch
from torch import Tensor

RUN = 16  # Inputs that are dequantized at a time, as in narrow.h.


def length(inputs: int) -> int:
    """Of a narrow panel, in vectors: the bases, 3 for every 4 inputs, and the list."""
    return 1 + inputs // 4 * 3 + inputs // 128 + 2


def fill(panels: Tensor, wide: Tensor) -> bool:
    """panels: [panels, length, width] in int16; wide: [panels, inputs, width] in bf16. False if a list overflows."""
    bits, words = wide.view(torch.int16), wide.shape[1] // 4 * 3
    size = bits & 0x7FFF
    base = ((size.amax(1, keepdim=True) & 0x7F00) - 0x0700).clamp_(min=0)
    size -= base
    panel, place = (size < 0).flatten(1).nonzero(as_tuple=True)
    # Each entry is a place, in 32 bits, and then a value. A place of -1 ends the list.
    entries = panels[:, 1 + words :].flatten(1).view(torch.int32).unflatten(1, (-1, 2)).fill_(-1)
    number = torch.arange(len(panel)) - torch.searchsorted(panel, panel)
    if len(panel) and number.max() + 1 >= entries.shape[1]:
        return False
    entries[panel, number] = torch.stack([place, bits.flatten(1)[panel, place]], dim=1).int()
    # Twelve bits at the top of a word. The fourth weight of each four lives at the bottom of the other three.
    codes = ((size << 4) & 0x7FF0 | bits & -0x8000).unflatten(1, (-1, 4))
    panels[:, :1] = base
    for word, shift in enumerate((12, 8, 4)):
        panels[:, 1 + word : 1 + words : 3] = codes[:, :, word] | (codes[:, :, 3] >> shift) & 15
    return True
