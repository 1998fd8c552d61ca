"""A step token by token, for the plans that list rows on the host."""

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.transfer import upload
from latentserve.kernels.types import NO_SLOT, PageTable


class Tokens:
    """Each array has an entry for each of the step's tokens."""

    def __init__(self, table: PageTable) -> None:
        assert table.states is not None
        starts, lengths = table.query_starts.numpy(), table.lengths.numpy()
        queries = starts[1:] - starts[:-1]
        self.table = table
        self.count = int(starts[-1])
        self.sequence = np.arange(len(lengths)).repeat(queries)
        self.state = table.states.numpy()[self.sequence]
        self.length = lengths[self.sequence]  # Of its sequence, after the step.
        self.first = (lengths - queries)[self.sequence]  # The position at which its sequence starts the step.
        self.position = np.arange(self.count) + (lengths - starts[1:])[self.sequence]
        self.page_start = table.page_starts.numpy()[self.sequence]

    def ring_slots(self, ring: int) -> np.ndarray:
        """The row of the sequences' rings that keeps each token, or `NO_SLOT` if a later token takes that row."""
        is_kept = (self.state != NO_SLOT) & (self.length - self.position <= ring)
        return np.where(is_kept, self.state * ring + self.position % ring, NO_SLOT)


class Indices:
    """Uploads a plan's arrays in one copy. For a graph, they have the same shapes in every step and never move."""

    def __init__(self, device: torch.device, is_fixed: bool) -> None:
        self.device = device
        self.is_fixed = is_fixed
        self.parts: list[Tensor] = []

    def upload(self, *arrays: np.ndarray) -> list[Tensor]:
        """Return the arrays on the device, in int32."""
        words = upload(torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int32)), self.device)
        if self.is_fixed and self.parts:
            self.words.copy_(words)
        else:
            self.words: Tensor = words
            parts = words.split([each.size for each in arrays])
            self.parts = [part.view(each.shape) for part, each in zip(parts, arrays, strict=True)]
        return self.parts
