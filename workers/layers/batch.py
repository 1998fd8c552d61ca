"""A step as the model sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from latentserve.kernels.types import Attention, PrefillAttention
from latentserve.workers.distributed.gather_scatter import GatherScatter

Attend = Callable[..., Tensor]  # From a `Batch` and tensors [tokens, ...] to [tokens, width].


class LayerCache(NamedTuple):
    """One layer's pages, each [pages, page_size, width]."""

    rows: Tensor
    index_keys: Tensor | None = None


class Keys(NamedTuple):
    """As many as are expanded at once."""

    rows: Callable[[Tensor], Tensor]  # From a layer's cache to their rows.
    attention: PrefillAttention  # Already planned.


class Expanded(NamedTuple):
    """Prefill that attends to expanded keys and values: whole sequences together, or a long one's keys in parts."""

    tokens: slice
    parts: list[Keys]


@dataclass(frozen=True, slots=True)
class Batch:
    """The first `absorbed` tokens go through `attention`, which is already planned; `expanded` covers the rest."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    logit_rows: Tensor | None  # The tokens that need logits; None for all.
    attention: Attention
    absorbed: int
    expanded: list[Expanded]
    # With it, only `logit_rows` counts the whole step's tokens, and all else is about this rank's.
    spread: GatherScatter | None = field(default=None, kw_only=True)

    def attend(self, work: Attend, width: int, *inputs: Tensor) -> Tensor:
        """All that depends on which tokens are whose goes through here. A recorded step leaves just this out."""
        return work(self, *inputs)
