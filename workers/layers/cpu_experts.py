"""Routed experts that stay in host memory, and the transfers of a step's tokens to them and back."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.transfer import Fence
from latentserve.workers.layers.offload.expert_cache import ExpertCache
from latentserve.workers.layers.offload.streaming import ExpertStream
from latentserve.workers.layers.offload.upload import Gated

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

    def __init__(self, kernels: CpuKernels, device: torch.device, layers: Collection[int]) -> None:
        self.kernels = kernels
        self.device = device
        self.layers = layers
        self.buffers: Buffers | None = None
        self.arrived: Fence | None = None
        self.wanted: int | None = None
        self.may_stream = True
        self.stream: ExpertStream | None = None
        self.cache: ExpertCache | None = None
        self.call: Callable[[HostCall], None] = call_now  # Work that cannot be captured goes through this.

    def start(self, x: Tensor, experts: Tensor, weights: Tensor, layer: Gated) -> Callable[[], Tensor]:
        """Begin `Kernels.moe`, and return the call that gives its result on the device, in float32.

        Work that is queued on the device between the two runs while the host computes or copies.
        """
        if self.stream and self.may_stream and len(x) >= self.stream.threshold:
            return functools.partial(self.stream.moe, x, experts, weights, layer, warming_up=self.wanted == 0)
        buffers = self._send(x, experts, weights)
        cached = self.cache.moe(x, experts, weights, layer) if self.cache else None

        def finish() -> Tensor:
            self.call(lambda: self._compute(buffers, layer))
            out = buffers.out.to(self.device, non_blocking=True)
            return out if cached is None else out + cached

        return finish

    def begin_step(self) -> None:
        for part in (self.stream, self.cache):
            if part:
                part.begin_step()

    def drop_copies(self) -> list[Tensor]:
        """Forget the experts that are on the device, and return the memory that held them."""
        if self.cache:
            self.cache.clear()
        buffers = [buffer.memory for buffer in self.stream.buffers] if self.stream else []
        return buffers + (self.cache.tensors() if self.cache else [])

    @contextlib.contextmanager
    def only_first(self, tokens: int, may_stream: bool) -> Iterator[None]:
        """Compute only these tokens, and zero the rest. Padding is costly here, as each token reads its own experts."""
        before = self.wanted, self.may_stream
        self.wanted, self.may_stream = tokens, may_stream
        try:
            yield
        finally:
            self.wanted, self.may_stream = before

    def _send(self, x: Tensor, experts: Tensor, weights: Tensor) -> Buffers:
        if not self.buffers or len(self.buffers.x) < len(x):  # A graph keeps the smaller buffers that it captured.
            self.buffers = Buffers.of(len(x), x.shape[1], experts.shape[1], pinned=self.device.type == "cuda")
        buffers = self.buffers.first(len(x))
        buffers.x.copy_(x.float(), non_blocking=True)
        buffers.experts.copy_(experts, non_blocking=True)
        buffers.weights.copy_(weights, non_blocking=True)
        self.call(self._mark_arrival)
        return buffers

    def _mark_arrival(self) -> None:
        self.arrived = Fence(self.device)

    def _compute(self, buffers: Buffers, layer: Gated) -> None:
        assert self.arrived
        self.arrived.wait()
        own = buffers
        if self.wanted is not None and self.wanted < len(buffers.x):
            own = buffers.first(self.wanted)
            buffers.out[self.wanted :].zero_()
        if len(own.x):
            if self.cache:
                self.cache.leave_to_host(own.experts, layer)
            own.out.copy_(self.kernels.moe(own.x, own.experts, own.weights, *layer))


def call_now(call: HostCall) -> None:
    call()
