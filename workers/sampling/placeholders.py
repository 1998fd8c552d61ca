"""Token IDs that stand for sampled tokens which the host has not seen yet."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.transfer import beside


def placeholder(row: int) -> int:
    """Return the placeholder for the token that is sampled in this row."""
    return -1 - row


def fill_in(tokens: Iterable[int], sampled: list[int]) -> list[int]:
    """Replace the placeholders on the host, once the sampled tokens have arrived."""
    return [sampled[placeholder(token)] if token < 0 else token for token in tokens]


def resolve(tokens: list[int], sampled: Tensor) -> Tensor:
    """Upload tokens, and replace the placeholders on the device."""
    ids = beside(sampled, np.array(tokens, np.int64))
    if not len(sampled):
        return ids
    rows = (-1 - ids).clamp_(min=0)
    return torch.where(ids < 0, sampled[rows], ids)
