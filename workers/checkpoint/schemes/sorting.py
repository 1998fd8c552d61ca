"""Sorts the columns of a matrix that was quantized in the order of its activations, so that blocks share a scale."""

from typing import NamedTuple

import torch
from torch import Tensor


class SortedColumns(NamedTuple):
    order: Tensor  # The column that is held in each place. Padding repeats a column of its group.
    is_padding: Tensor


def sort_columns(groups: Tensor, block: int) -> SortedColumns:
    """Sort by each column's group, and pad every group but the last to whole blocks."""
    counts = groups.bincount()
    padded = torch.cat([-(-counts[:-1] // block) * block, counts[-1:]])
    group = torch.repeat_interleave(padded)
    place = torch.arange(len(group)) - (padded.cumsum(0) - padded)[group]
    sorted_place = (counts.cumsum(0) - counts)[group] + place.minimum(counts[group] - 1)
    return SortedColumns(groups.argsort(stable=True)[sorted_place], place >= counts[group])
