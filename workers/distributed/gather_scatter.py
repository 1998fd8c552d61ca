"""Data-parallel attention: each rank keeps its own tokens' rows, and the ranks pool them for the MLP alone."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from latentserve.workers.distributed.collectives import Collectives


class GatherScatter:
    """Converts between a rank's own rows and the whole step's rows, in the step's order. Both may end with padding."""

    def __init__(self, ranks: Collectives, words: Tensor, padded: int, own: int) -> None:
        """`words` is `exchange_words`' result, on the device. Each rank exchanges `padded` rows; this one has `own`."""
        self.ranks = ranks
        self.padded = padded
        self.sources = words[: ranks.size * padded]
        self.places, self.own_places = words[ranks.size * padded :].chunk(2)
        self.own_sources = self.sources[ranks.rank * padded :][:own]
        # When one rank has most of the tokens, as in a long prefill, an all-reduce moves less than the padding.
        self.is_lopsided = len(self.sources) > 2 * len(self.places)

    def own_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.own_sources)

    def all_gather(self, x: Tensor) -> Tensor:
        """Gather the whole step's rows, given this rank's."""
        if self.is_lopsided:
            return self.ranks.all_reduce(pad_rows(x, self.padded + 1).index_select(0, self.own_places))
        return self.ranks.all_gather(pad_rows(x, self.padded)).flatten(0, 1).index_select(0, self.places)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sum the ranks' contributions to the step's rows, and return this rank's own rows."""
        if self.is_lopsided or not self.ranks.scatters:
            return self.own_rows(self.ranks.all_reduce(x))
        by_rank = x.index_select(0, self.sources).unflatten(0, (self.ranks.size, -1))
        return self.ranks.reduce_scatter(by_rank)[: len(self.own_sources)]


def exchange_words(owners: np.ndarray, ranks: Collectives, padded: int, tokens: int) -> np.ndarray:
    """Build the indices for `GatherScatter`. `owners` has each real token's rank, and `tokens` counts padding too.

    Padding repeats the first token, so that it is finite and is routed to no other experts.
    """
    offsets = np.zeros(len(owners), np.int64)  # Each token's index among its rank's tokens.
    for rank in range(ranks.size):
        is_own = owners == rank
        offsets[is_own] = np.arange(is_own.sum())
    places = owners * padded + offsets
    own_places = np.where(owners == ranks.rank, offsets, padded)  # The row after the last is zeros.
    sources = np.zeros(ranks.size * padded, np.int64)
    sources[places] = np.arange(len(owners))
    return np.concatenate([sources, pad_with_first(places, tokens), pad_with_first(own_places, tokens)])


def pad_with_first(values: np.ndarray, length: int) -> np.ndarray:
    return np.concatenate([values, np.full(length - len(values), values[0] if len(values) else 0)])


def pad_rows(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else F.pad(x, (0, 0, 0, rows - len(x)))
