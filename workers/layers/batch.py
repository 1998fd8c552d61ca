"""A step as the layers see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from latentserve.workers.distributed.gather_scatter import GatherScatter

Attend = Callable[..., Tensor]  # Maps a `Batch` and tensors [tokens, ...] to [tokens, width].


class ImageRows(NamedTuple):
    """The vision tower's rows, which take the place of some tokens' embeddings."""

    tokens: Tensor  # Their indices in the whole step.
    rows: Tensor | None  # [image tokens, hidden], on one rank only.


@dataclass(frozen=True, slots=True)
class Batch:
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    logit_rows: Tensor | None  # The tokens that need logits; None for all.
    plans: list[Any]  # One `Plan` for each kind of mixer, already planned for this step.
    # With data-parallel attention, `logit_rows` counts the whole step's tokens, and all else is about this rank's.
    data_parallel: GatherScatter | None = field(default=None, kw_only=True)
    images: ImageRows | None = field(default=None, kw_only=True)
    # What a layer hands to later layers of any kind, such as its indexer's choice. Use it only within `attend`.
    shared: dict[str, Any] = field(default_factory=dict, kw_only=True)

    def attend(self, work: Attend, width: int, *inputs: Tensor) -> Tensor:
        """Run all work that depends on sequence boundaries. Prefill graphs capture everything except this."""
        return work(self, *inputs)
