"""Routed experts that stay in host memory, and the transfers of a step's tokens to them and back."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.kernels.fast_paths import host_seconds
from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import Fence
from latentserve.kernels.types import Matrices

HostCall = Callable[[], None]


@dataclass(frozen=True, slots=True)
class Buffers:
    """Buffers in pinned memory, which a GPU reads and writes without the host's help."""

    x: Tensor  # [tokens, hidden]
    experts: Tensor  # [tokens, chosen]
    weights: Tensor  # [tokens, chosen]
    out: Tensor  # [tokens, hidden]

    @classmethod
    def of(cls, tokens: int, hidden: int, chosen: int, pinned: bool) -> "Buffers":
        def zeros(width: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(tokens, width, dtype=dtype, pin_memory=pinned)

        return cls(zeros(hidden), zeros(chosen, torch.int32), zeros(chosen), zeros(hidden))

    def first(self, tokens: int) -> "Buffers":
        return Buffers(self.x[:tokens], self.experts[:tokens], self.weights[:tokens], self.out[:tokens])


class CpuExperts:
    """All layers share the buffers. That is safe: a layer's wait also proves that the previous result was fetched."""

    def __init__(self, kernels: Kernels, device: torch.device, layers: Collection[int]) -> None:
        self.kernels = kernels
        self.device = device
        self.layers = layers
        self.buffers: Buffers | None = None
        self.arrived: Fence | None = None
        self.wanted: int | None = None
        self.matrices: dict[int, tuple[Matrices, Matrices]] = {}  # Those of each layer that has run, by identity.
        self.call: Callable[[HostCall], None] = call_now  # Work that cannot be captured goes through this.

    def send(self, x: Tensor, experts: Tensor, weights: Tensor) -> Buffers:
        """Queue the copies to the host. Work that is queued on the device next runs while the host computes."""
        if not self.buffers or len(self.buffers.x) < len(x):  # A graph keeps the smaller buffers that it captured.
            self.buffers = Buffers.of(len(x), x.shape[1], experts.shape[1], pinned=self.device.type == "cuda")
        buffers = self.buffers.first(len(x))
        buffers.x.copy_(x.float(), non_blocking=True)
        buffers.experts.copy_(experts, non_blocking=True)
        buffers.weights.copy_(weights, non_blocking=True)
        self.call(self._mark_arrival)
        return buffers

    def moe(self, buffers: Buffers, gate_up: Matrices, down: Matrices) -> Tensor:
        """Run `Kernels.moe` on what was sent, and return the result on the device, in float32."""
        self.matrices[id(down)] = gate_up, down
        self.call(lambda: self._compute(buffers, gate_up, down))
        return buffers.out.to(self.device, non_blocking=True)

    def step_seconds(self, tokens: int) -> float:
        """Estimate a step's time in all layers, from one layer's time for random tokens that pick only its experts."""
        if not self.buffers:
            return 0.0
        gate_up, down = next(iter(self.matrices.values()))
        x, weights = torch.randn(tokens, gate_up.inputs), torch.ones(tokens, self.buffers.experts.shape[1])
        experts = torch.rand(tokens, max(down.count, weights.shape[1])).topk(weights.shape[1]).indices.int()
        # The first run may have to read the weights from disk.
        seconds = min(host_seconds(lambda: self.kernels.moe(x, experts, weights, gate_up, down)) for _ in range(2))
        return seconds * len(self.matrices)

    @contextlib.contextmanager
    def only_first(self, tokens: int) -> Iterator[None]:
        """Compute only these tokens, and zero the rest. Padding is costly here, as each token reads its own experts."""
        before = self.wanted
        self.wanted = tokens
        try:
            yield
        finally:
            self.wanted = before

    def _mark_arrival(self) -> None:
        self.arrived = Fence(self.device)

    def _compute(self, buffers: Buffers, gate_up: Matrices, down: Matrices) -> None:
        assert self.arrived
        self.arrived.wait()
        own = buffers
        if self.wanted is not None and self.wanted < len(buffers.x):
            own = buffers.first(self.wanted)
            buffers.out[self.wanted :].zero_()
        if len(own.x):
            own.out.copy_(self.kernels.moe(own.x, own.experts, own.weights, gate_up, down))


def call_now(call: HostCall) -> None:
    call()
