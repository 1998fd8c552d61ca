"""The interface for collectives, and its implementation with torch.distributed."""

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from latentserve.kernels.fast_paths import Operation
from latentserve.kernels.reference import Kernels
from latentserve.workers.distributed import fused_norm
from latentserve.workers.distributed.sockets import START_TIMEOUT
from latentserve.workers.distributed.symmetric import GROUP_SIZES, SymmetricMemory

TIMED_BYTES = 1 << 20
GATHERED_BYTES = 1 << 16  # An ordered all-reduce of up to this size takes one round, and a larger one saves traffic.


class Collectives:
    """The interface for collectives, which is also the implementation for a single rank."""

    name = "none"
    capturable = True  # Whether a captured graph can hold these calls.
    scatters = False  # Whether `reduce_scatter` moves less than an all-reduce.

    def __init__(self, rank: int = 0, size: int = 1, deadline: float = 0.0) -> None:
        self.rank = rank
        self.size = size
        self.deadline = deadline  # Seconds that a collective waits for a peer.

    @contextlib.contextmanager
    def without_deadline(self) -> Iterator[None]:
        """Lift the timeout for the steps of a start, during which a peer may stop for minutes to compile."""
        self._set_timeout(START_TIMEOUT.total_seconds())
        try:
            yield
        finally:
            self._set_timeout(self.deadline)

    def close(self) -> None:
        """Every rank calls this, after it has freed the graphs that hold its collectives."""

    def operations(self, hidden: int, dtype: torch.dtype, device: torch.device) -> list[Operation]:
        """Return the collectives that may have fast paths. The ranks autotune each of them together."""
        return []

    def _set_timeout(self, seconds: float) -> None:
        pass

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum over the ranks. The result may reuse `x`."""
        return x

    def reduce_and_norm(self, kernels: Kernels, rows: Tensor, weight: Tensor, epsilon: float, term: Tensor) -> Tensor:
        """Add every rank's `term` to `rows` in place, and return their RMS norm."""
        return kernels.norm(rows, weight, epsilon, self.all_reduce(term))

    def all_gather(self, x: Tensor) -> Tensor:
        """Stack every rank's `x` [...] into [ranks, ...]."""
        return x[None]

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sum `x` [ranks, ...] over the ranks, and return this rank's part."""
        return self.all_reduce(x)[self.rank]

    def gather(self, x: Tensor) -> Tensor | None:
        """Work like `all_gather`, but give the result only to rank 0."""
        return x[None]

    def broadcast(self, x: Tensor) -> Tensor:
        """Return rank 0's `x`. The result may reuse `x`."""
        return self.all_gather(x)[0]


class Distributed(Collectives):
    def __init__(
        self, store: dist.Store, rank: int, size: int, backend: str, deadline: float, one_node: bool = False
    ) -> None:
        super().__init__(rank, size, deadline)
        self.name = backend
        self.capturable = backend == "nccl"
        self.scatters = True
        self.shares_memory = backend == "nccl" and one_node and size in GROUP_SIZES
        self.symmetric: SymmetricMemory | None = None
        self.fused: fused_norm.FusedNorm | None = None
        self.norming: Kernels | None = None  # Set once the model has followed an all-reduce with a norm.
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=deadline))

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def _set_timeout(self, seconds: float) -> None:
        assert dist.group.WORLD
        dist.group.WORLD.set_timeout(timedelta(seconds=seconds))

    def operations(self, hidden: int, dtype: torch.dtype, device: torch.device) -> list[Operation]:
        if not (self.shares_memory and dtype == torch.bfloat16):
            return [Operation("all-reduce", self.name, [])]
        self.symmetric = SymmetricMemory(hidden, device)
        found = self.symmetric.operations(self.plain_all_reduce)
        if self.norming and fused_norm.is_offered(self.norming, hidden):
            self.fused = fused_norm.FusedNorm(hidden, device)
            found += self.fused.operations(functools.partial(super().reduce_and_norm, self.norming))
        return found

    def reduce_and_norm(self, kernels: Kernels, rows: Tensor, weight: Tensor, epsilon: float, term: Tensor) -> Tensor:
        self.norming = kernels
        if self.fused and self.fused.serves(term):
            return self.fused(rows, weight, epsilon, term)
        return super().reduce_and_norm(kernels, rows, weight, epsilon, term)

    def all_reduce(self, x: Tensor) -> Tensor:
        kernel = self.symmetric and self.symmetric.kernel_for(x)
        return kernel(x) if kernel else self.plain_all_reduce(x)

    def plain_all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size * x.numel())
        dist.all_gather_into_tensor(out, x.flatten())
        return out.view(self.size, *x.shape)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[1:])
        dist.reduce_scatter_tensor(out.view(-1), x.flatten())
        return out

    def gather(self, x: Tensor) -> Tensor | None:
        out = None if self.rank else x.new_empty(self.size, *x.shape)
        dist.gather(x.contiguous(), None if out is None else list(out), dst=0)
        return out

    def broadcast(self, x: Tensor) -> Tensor:
        dist.broadcast(x, src=0)
        return x


class InRankOrder(Distributed):
    """Adds the ranks' terms in one order. A ring's order for a number depends on its place in the batch."""

    def operations(self, hidden: int, dtype: torch.dtype, device: torch.device) -> list[Operation]:
        return []

    def all_reduce(self, x: Tensor) -> Tensor:
        if not x.is_cpu or self.size == 2 or x.nbytes <= GATHERED_BYTES:
            return x.copy_(functools.reduce(torch.add, self.all_gather(x).float()))
        parts = torch.nn.functional.pad(x.flatten(), (0, -x.numel() % self.size)).view(self.size, -1)
        return self.all_gather(self.reduce_scatter(parts)).flatten()[: x.numel()].view_as(x)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return self.all_reduce(x)[self.rank]
        terms = x.new_empty(x.shape)
        dist.all_to_all_single(terms, x.contiguous())
        return functools.reduce(torch.add, terms.float()).to(x.dtype)


def time_all_reduce(ranks: Collectives, device: torch.device, size: int = TIMED_BYTES) -> float:
    """Return the milliseconds of an all-reduce of `size` bytes. This also tests the network before the weights load."""
    x = torch.zeros(size // 4, device=device)
    times = []
    for _ in range(7):
        start = time.perf_counter()
        ranks.all_reduce(x)[0].item()
        times.append(time.perf_counter() - start)
    return round(1e3 * statistics.median(times), 3)
