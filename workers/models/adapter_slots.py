"""Which adapter is in each of a rank's slots, and which slot each of a step's tokens uses."""

from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.transfer import beside
from latentserve.kernels.types import NO_SLOT
from latentserve.workers.layers.lora import Site, Stacked

Prepared = list[Stacked | None]  # An adapter's factors for each site, in host memory.


class AdapterSlots:
    """Every rank sees the same steps in the same order, so each fills its own slots, and no message is needed."""

    def __init__(self, count: int, max_tokens: int, device: torch.device) -> None:
        self.count = count
        self.sites: list[Site] = []
        self.prepared: dict[int, Prepared] = {}  # By the adapter's number. Any thread may add or remove one.
        self.resident: OrderedDict[int, int] = OrderedDict()  # Each adapter's slot, the least recently used first.
        self.contents: list[Prepared | None] = [None] * count
        self.table = torch.full((4, -(-max_tokens // 16) * 16), NO_SLOT, dtype=torch.int32, device=device)
        # The slots of the step's tokens, of those that this rank attends for, of those that need logits, and of those
        # that reach the last MLP. A graph's padding keeps the slots of an earlier step, and its results are unused.
        self.step, self.mixers, self.logits, self.last_mlp = self.table
        self.is_blank = True

    def select(self, numbers: Tensor, query_starts: Tensor, logit_rows: Tensor, is_own: np.ndarray | None) -> None:
        """Prepare a step. `numbers` has each sequence's adapter, and `is_own` marks a data-parallel rank's tokens."""
        if not len(numbers):
            if not self.is_blank:
                self.table.fill_(NO_SLOT)
            self.is_blank = True
            return
        by_sequence = numbers.tolist()
        self._make_resident([number for number in dict.fromkeys(by_sequence) if number])
        slots = np.repeat([self.resident.get(number, NO_SLOT) for number in by_sequence], np.diff(query_starts.numpy()))
        table = np.full((3, len(slots)), NO_SLOT, np.int32)
        for row, own in zip(
            table, [slots, slots if is_own is None else slots[is_own], slots[logit_rows.numpy()]], strict=True
        ):
            row[: len(own)] = own
        self.table[:3, : len(slots)] = beside(self.table, table)
        self.is_blank = False

    def enter_last_mlp(self, only_logit_rows: bool) -> None:
        self.last_mlp.copy_(self.logits if only_logit_rows else self.step)

    def _make_resident(self, wanted: list[int]) -> None:
        """A slot is overwritten in the device's order, so the steps that are still queued read what it held."""
        assert len(wanted) <= self.count, f"A step names {len(wanted)} adapters, and there are {self.count} slots."
        for number in wanted:
            if number in self.resident:
                self.resident.move_to_end(number)
        for number in wanted:
            if number not in self.resident:
                is_full = len(self.resident) == self.count
                self.resident[number] = self.resident.popitem(last=False)[1] if is_full else len(self.resident)
            slot, prepared = self.resident[number], self.prepared[number]
            if self.contents[slot] is not prepared:
                for site, factors in zip(self.sites, prepared, strict=True):
                    site.fill(slot, factors)
                self.contents[slot] = prepared
