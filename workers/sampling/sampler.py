"""Samples tokens on the device. A draw is a function of (seed, choice, position) and the logits."""

import hashlib
import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import beside
from latentserve.workers.protocol.messages import Sampling
from latentserve.workers.sampling.filters import FILTERS

GREEDY_BELOW = 1e-4  # Dividing by less could overflow, and would pick the same token.
SETTINGS = attrgetter("temperature", *(keep.__name__ for keep in FILTERS))


class Draw(NamedTuple):
    sampling: Sampling
    choice: int
    position: int  # It counts the prompt too, so a reply that is sent back as a prompt goes on as it would have.


DrawFields = tuple[Sampling, int, int]  # A plain tuple takes a tenth of the time to make.


def sample(kernels: Kernels, logits: Tensor, draws: Sequence[DrawFields]) -> Tensor:
    """logits: [draws, vocabulary] in float32. Returns [draws]."""
    samplings = [sampling for sampling, _, _ in draws]
    greedy = [sampling.temperature < GREEDY_BELOW for sampling in samplings]
    if all(greedy):
        return logits.argmax(-1)
    drawn = kernels.draw(apply_filters(kernels, logits, samplings), beside(logits, noise_keys(draws)))
    if not any(greedy):
        return drawn
    return torch.where(beside(logits, np.array(greedy)), logits.argmax(-1), drawn)


def apply_filters(kernels: Kernels, logits: Tensor, samplings: list[Sampling]) -> Tensor:
    """Apply each row's temperature and filters. A filter costs nothing to the rows that do not use it."""
    temperatures, *columns = zip(*map(SETTINGS, samplings), strict=True)
    if temperatures.count(1) < len(temperatures):
        logits = logits / beside(logits, np.array([[max(each, GREEDY_BELOW)] for each in temperatures], np.float32))
    for (keep, off), column in zip(FILTERS.items(), columns, strict=True):
        if column.count(off) == len(column):
            continue
        values = np.array(column)
        [rows] = ((values != off) & (np.array(temperatures) >= GREEDY_BELOW)).nonzero()
        own = beside(logits, values[rows, None].astype(np.float32))
        if len(rows) == len(logits):
            logits = logits.where(keep(kernels, logits, own), -math.inf)
        elif len(rows):
            index = beside(logits, rows)
            part = logits[index]
            logits = logits.index_copy(0, index, part.where(keep(kernels, part, own), -math.inf))
    return logits


def noise_keys(draws: Sequence[DrawFields]) -> np.ndarray:
    """Return each draw's key for the noise, as [draws, 2] 32-bit words."""
    names = [b"%d %d %d" % (sampling.seed, choice, position) for sampling, choice, position in draws]
    digests = b"".join([hashlib.blake2b(name, digest_size=8).digest() for name in names])
    return np.frombuffer(digests, "<u4").reshape(-1, 2).astype(np.int64)
