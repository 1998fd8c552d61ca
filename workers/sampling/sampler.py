"""Samples tokens on the device. A draw is a function of (seed, choice, position) and the logits."""

import hashlib
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import upload
from latentserve.workers.protocol.messages import Sampling
from latentserve.workers.sampling.filters import FILTERS

GREEDY_BELOW = 1e-4  # Dividing by less could overflow, and would pick the same token.
SETTINGS = attrgetter("temperature", *(keep.__name__ for keep in FILTERS))


class Draw(NamedTuple):
    sampling: Sampling
    choice: int
    position: int  # It counts the prompt too, so a reply that is sent back as a prompt goes on as it would have.


class Filter(NamedTuple):
    keep: Callable[[Kernels, Tensor, Tensor], Tensor]
    values: Tensor  # [rows, 1]
    rows: Tensor | None  # The rows that use it, or None for all.


class Sampler:
    """Holds the settings of some rows on the device, so that steps with the same rows can share them."""

    def __init__(self, kernels: Kernels, samplings: Sequence[Sampling], choices: Sequence[int]) -> None:
        self.kernels = kernels
        greedy = [sampling.temperature < GREEDY_BELOW for sampling in samplings]
        self.is_greedy = all(greedy)
        self.temperatures = None
        self.filters: list[Filter] = []
        if self.is_greedy:
            return
        self.greedy_rows = self._upload(np.array(greedy)) if any(greedy) else None
        self.hashes = [
            hashlib.blake2b(b"%d %d " % (sampling.seed, choice), digest_size=8)
            for sampling, choice in zip(samplings, choices, strict=True)
        ]
        temperatures, *columns = zip(*map(SETTINGS, samplings), strict=True)
        if temperatures.count(1) < len(temperatures):
            divisors = [[1 if each < GREEDY_BELOW else each] for each in temperatures]
            self.temperatures = self._upload(np.array(divisors, np.float32))
        for (keep, off), column in zip(FILTERS.items(), columns, strict=True):
            if column.count(off) == len(column):
                continue
            if rows := [row for row, value in enumerate(column) if value != off and not greedy[row]]:
                values = self._upload(np.array([[column[row]] for row in rows], np.float32))
                index = self._upload(np.array(rows)) if len(rows) < len(column) else None
                self.filters.append(Filter(keep, values, index))

    def __call__(self, logits: Tensor, positions: Sequence[int]) -> Tensor:
        """logits: [rows, vocabulary] in float32. Returns [rows]."""
        if self.is_greedy:
            return logits.argmax(-1)
        drawn = self.kernels.draw(self.apply_filters(logits), self._upload(self.noise_keys(positions)))
        return drawn if self.greedy_rows is None else torch.where(self.greedy_rows, logits.argmax(-1), drawn)

    def apply_filters(self, logits: Tensor) -> Tensor:
        """Apply each row's temperature and filters, except to greedy rows. Only a filter's own rows pay for it."""
        if self.temperatures is not None:
            logits = logits / self.temperatures
        for keep, values, rows in self.filters:
            part = logits if rows is None else logits[rows]
            part = part.where(keep(self.kernels, part, values), -math.inf)
            logits = part if rows is None else logits.index_copy(0, rows, part)
        return logits

    def noise_keys(self, positions: Sequence[int]) -> np.ndarray:
        """Return each row's key for the noise, as [rows, 2] 32-bit words."""
        digests = []
        for start, position in zip(self.hashes, positions, strict=True):
            whole = start.copy()
            whole.update(b"%d" % position)
            digests.append(whole.digest())
        return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2).astype(np.int64)

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values), self.kernels.device)


def sample(kernels: Kernels, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Sample rows that no other step will share."""
    samplings, choices, positions = zip(*draws, strict=True)
    return Sampler(kernels, samplings, choices)(logits, positions)
