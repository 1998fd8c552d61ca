"""Keeps copies of the most used experts on the device. Slots and tables never move, so graphs serve any contents."""

import itertools

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import Fence
from latentserve.workers.layers.offload.upload import Gated, Uploader

ABSENT = -1
HALF_LIFE = 2048  # After this many tokens, a pick counts half.
LEAD = 1.25  # A newcomer needs this many times the picks of the expert that it replaces, so that equals never swap.
PICKS_PER_SWAP = 128  # A copy costs several times what the host takes to read an expert, so copies must be rare.
MOST_SWAPS = 8  # This bounds the delay of one step.


class CachedLayer:
    """The tables have one more entry, which is always `ABSENT`, for the experts of other ranks."""

    def __init__(self, uploader: Uploader, layer: Gated, slots: int) -> None:
        self.uploader = uploader
        self.layer = layer
        self.count = layer[1].count
        device = uploader.device
        self.stacks = uploader.new_stacks(layer, slots, lambda shape, to: torch.empty(shape, dtype=to, device=device))
        self.table = torch.full((self.count + 1,), ABSENT, dtype=torch.int32, device=device)  # Each expert's slot.
        self.slot_of = np.full(self.count + 1, ABSENT)  # The host's copy of it.
        self.picks = np.zeros(self.count)

    def leave_to_host(self, experts: np.ndarray) -> None:
        """Count the picks [tokens, chosen], and strike out those that the device serves."""
        own = experts.clip(ABSENT, self.count) % (self.count + 1)
        self.picks *= 0.5 ** (len(experts) / HALF_LIFE)
        self.picks += np.bincount(own.ravel(), minlength=self.count)[: self.count]
        experts[self.slot_of[own] != ABSENT] = ABSENT

    def swap(self) -> None:
        """Bring in the most used expert that is absent, if a slot is free or another expert is clearly less used."""
        is_held = self.slot_of[:-1] != ABSENT
        best = int(np.where(is_held, -1, self.picks).argmax())
        worst = int(np.where(is_held, self.picks, np.inf).argmin())
        slot = int(is_held.sum())
        is_full = slot == self.stacks[1].count
        if is_held[best] or self.picks[best] <= (LEAD * self.picks[worst] + 1 if is_full else 0):
            return
        if is_full:
            slot = int(self.slot_of[worst])
            self._assign(worst, ABSENT)
        self.uploader.copy(self.layer, range(best, best + 1), self.stacks, slot, Fence(self.uploader.device))
        self._assign(best, slot)

    def _assign(self, expert: int, slot: int) -> None:
        self.slot_of[expert] = slot
        self.table[expert].fill_(slot)


class ExpertCache:
    def __init__(self, kernels: Kernels, uploader: Uploader, layers: list[Gated], slots: int) -> None:
        """Each layer gets this many slots."""
        self.kernels = kernels
        self.layers = {id(layer[1]): CachedLayer(uploader, layer, min(slots, layer[1].count)) for layer in layers}
        self.turns = itertools.cycle(self.layers.values())
        self.new_picks = 0

    def moe(self, x: Tensor, experts: Tensor, weights: Tensor, layer: Gated) -> Tensor:
        """Return the sum over the experts that are on the device."""
        own = self.layers[id(layer[1])]
        return self.kernels.plain_moe(x, own.table[experts.clamp(ABSENT, own.count)], weights, *own.stacks)

    def leave_to_host(self, experts: Tensor, layer: Gated) -> None:
        self.new_picks += experts.numel()
        self.layers[id(layer[1])].leave_to_host(experts.numpy())

    def begin_step(self) -> None:
        """Let a few layers, in turn, swap one expert each."""
        swaps, self.new_picks = divmod(self.new_picks, PICKS_PER_SWAP)
        for layer in itertools.islice(self.turns, min(swaps, MOST_SWAPS)):
            layer.swap()

    @torch.inference_mode()
    def clear(self) -> None:
        """Drop the copies. The counts stay, so the same experts come back first."""
        for layer in self.layers.values():
            layer.slot_of.fill(ABSENT)
            layer.table.fill_(ABSENT)

    def tensors(self) -> list[Tensor]:
        """The slots' memory."""
        stacks = [stack for layer in self.layers.values() for stack in layer.stacks]
        parts = [part for stack in stacks for name, part in stack.parts.items() if name != "codebook"]
        return [stack.data for stack in stacks] + parts
