"""Which part of each weight a rank holds."""

from dataclasses import dataclass

from latentserve.workers.model.architecture import Architecture

BLOCK = 16  # Columns are dealt out in blocks, which keeps every shard's rows aligned for vector loads.


@dataclass(frozen=True, slots=True)
class Shard:
    """Any of these ranges may be empty."""

    vocabulary: range
    heads: range
    mlp: range
    shared: range
    experts: range
    expert_columns: range

    @classmethod
    def of(cls, model: Architecture, rank: int, size: int) -> "Shard":
        by_columns = model.expert_width >= BLOCK * size
        return cls(
            vocabulary=split(model.vocabulary, rank, size, BLOCK),
            heads=split(model.heads, rank, size),
            mlp=split(model.mlp_width, rank, size, BLOCK),
            shared=split(model.shared_width, rank, size, BLOCK),
            experts=range(model.experts) if by_columns else split(model.experts, rank, size),
            expert_columns=split(model.expert_width, rank, size, BLOCK) if by_columns else range(model.expert_width),
        )


def split(count: int, rank: int, size: int, block: int = 1) -> range:
    """A rank's share of `count`, in whole blocks but for the last. Rank 0 also samples, so it gets the least."""
    blocks = -(-count // block)
    return range(min(count, blocks * rank // size * block), min(count, blocks * (rank + 1) // size * block))


def widen(heads: range, width: int) -> range:
    """The rows of a projection that belong to these heads."""
    return range(heads.start * width, heads.stop * width)
