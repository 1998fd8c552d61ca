"""How the ranks of one stage divide a layer's heads and columns."""

import math
from dataclasses import dataclass, replace

ALIGNMENT = 16  # Columns are split in multiples of this, which keeps every rank's rows aligned for vector loads.


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's share. The default is the whole model. Any share may be empty, but rank 0 always has a head."""

    rank: int = 0
    size: int = 1
    data_parallel: bool = False  # Whether each rank has all the heads, and only some of the sequences.
    block: int | None = None  # The columns that share a scale, if the weights are quantized.

    def of_every_rank(self) -> list["Shard"]:
        """The shards of all the stage's ranks, in their order."""
        return [replace(self, rank=rank) for rank in range(self.size)]

    def split(self, count: int, block: int = 1) -> range:
        return split(count, self.rank, self.size, block)

    def columns(self, width: int) -> range:
        return self.split(width, self.block or ALIGNMENT)

    def heads(self, heads: int, groups: int, value: int) -> tuple[range, range]:
        """This rank's query heads, and the key-value groups that they read. `value` is the width of a head's output.

        Ranks take whole groups where there are enough. Otherwise several ranks hold a group, and split its heads.
        """
        if self.data_parallel:
            return range(heads), range(groups)
        per_group = heads // groups
        if self.size <= groups:
            own_groups = self.split(groups)
            return rows_of(own_groups, per_group), own_groups
        group = next(group for group in range(groups) if self.rank in split(self.size, group, groups))
        ranks = split(self.size, group, groups)
        columns = self.block or 1
        block = columns // math.gcd(columns, value)  # The fewest heads whose values fill whole blocks.
        own = split(per_group, self.rank - ranks.start, min(len(ranks), -(-per_group // block)), block)
        first = group * per_group
        return range(first + own.start, first + own.stop), range(group, group + 1) if own else range(0)


WHOLE = Shard()


def split(count: int, rank: int, size: int, block: int = 1) -> range:
    """A rank's share of `count`, in whole blocks but for the last. Rank 0 also samples, so it gets the least."""
    blocks = -(-count // block)
    return range(min(count, blocks * rank // size * block), min(count, blocks * (rank + 1) // size * block))


def rows_of(heads: range, width: int) -> range:
    """The rows of a projection that belong to these heads."""
    return range(heads.start * width, heads.stop * width)
