"""Unpacks codes that share a word into one byte each."""

import torch
import torch.nn.functional as F
from torch import Tensor

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # The output that each of a word's nibbles belongs to, from the lowest.


def unpack(words: Tensor, bits: int, wanted: range) -> Tensor:
    """Unpack the `wanted` codes of each row. A row is one bit stream, starting at the lowest bit of its first word."""
    word_bits = 8 * words.itemsize
    skipped = wanted.start % word_bits  # Every `word_bits` codes end on a word boundary, whatever their width.
    own = words[:, (wanted.start - skipped) * bits // word_bits : -(-wanted.stop * bits // word_bits)]
    data = torch.empty(own.shape, dtype=own.dtype).copy_(own).view(torch.uint8)
    codes = data if bits == 8 else split_nibbles(data) if bits == 4 else split_bits(data, bits)
    return codes[:, skipped : skipped + len(wanted)]


def split_nibbles(data: Tensor) -> Tensor:
    pairs = data.to(torch.int16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(torch.uint8)


def split_bits(data: Tensor, bits: int) -> Tensor:
    """Eight codes take `bits` bytes, and so fit one integer."""
    runs = F.pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))
    numbers = F.pad(runs, (0, 8 - bits)).view(torch.int64)
    spread = torch.zeros_like(numbers)
    for place in range(8):
        spread |= (numbers >> place * bits & (1 << bits) - 1) << place * 8
    return spread.view(torch.uint8).flatten(1)


def unpack_awq(words: Tensor, wanted: range) -> Tensor:
    """Unpack words [inputs, outputs / 8] into codes [wanted outputs, inputs]."""
    own = words[:, wanted.start // 8 : -(-wanted.stop // 8)].T.contiguous()
    codes = torch.empty(len(own), 8, own.shape[1], dtype=torch.uint8)
    for place, output in enumerate(AWQ_ORDER):
        codes[:, output] = own >> 4 * place
    codes &= 15
    skipped = wanted.start % 8
    return codes.flatten(0, 1)[skipped : skipped + len(wanted)]
