"""All-reduces through memory that every GPU of a node maps, which torch offers beside NCCL.

Both kinds give every rank the same bits. torch's one-shot kind may not, and ranks would then choose different experts.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from latentserve.kernels.fast_paths import Case, FastPath, Operation

GROUP_SIZES = (2, 4, 8)
# Each pair is a range's largest token count and the count that is timed. Larger messages are as fast with NCCL.
TOKEN_RANGES = ((16, 1), (512, 128))

AllReduce = Callable[[Tensor], Tensor]


class SymmetricMemory:
    def __init__(self, hidden: int, device: torch.device) -> None:
        self.hidden = hidden
        self.device = device
        self.chosen: dict[int, AllReduce | None] = {most: None for most, _ in TOKEN_RANGES}

    def kernel_for(self, x: Tensor) -> AllReduce | None:
        if x.dtype != torch.bfloat16 or x.ndim != 2 or x.shape[1] != self.hidden or not len(x):
            return None
        return next((kernel for most, kernel in self.chosen.items() if len(x) <= most), None)

    def operations(self, plain: AllReduce) -> list[Operation]:
        kernels = {"multimem": self.multimem, "two-shot": self.two_shot}
        return [
            Operation(
                f"all-reduce, up to {most} tokens",
                "NCCL",
                [self._path(name, kernel, plain, most, tokens) for name, kernel in kernels.items()],
            )
            for most, tokens in TOKEN_RANGES
        ]

    def multimem(self, x: Tensor) -> Tensor:
        """All-reduce with NVSwitch computing the sums."""
        shared = self.buffer[: len(x)].copy_(x)
        return x.copy_(torch.ops.symm_mem.multimem_all_reduce_(shared, "sum", group_name()))

    def two_shot(self, x: Tensor) -> Tensor:
        """Each rank sums a share, and then fetches the others'."""
        shared = self.buffer[: len(x)].copy_(x)
        return torch.ops.symm_mem.two_shot_all_reduce_out(shared, "sum", group_name(), torch.empty_like(shared))

    @functools.cached_property
    def buffer(self) -> Tensor:
        """The shared buffer. Creating it is a collective, so all ranks first use it together, during autotuning."""
        from torch.distributed import _symmetric_memory

        most = TOKEN_RANGES[-1][0]
        buffer = _symmetric_memory.empty(most, self.hidden, dtype=torch.bfloat16, device=self.device)
        _symmetric_memory.rendezvous(buffer, group_name())
        return buffer

    def _path(self, name: str, kernel: AllReduce, plain: AllReduce, most: int, tokens: int) -> FastPath:
        def cases() -> Iterator[Case]:
            generator = torch.Generator(self.device).manual_seed(dist.get_rank())
            x = torch.randn(tokens, self.hidden, generator=generator, device=self.device, dtype=torch.bfloat16)
            yield Case(lambda: kernel(x.clone()), lambda: plain(x.clone()))

        adopt = functools.partial(self.chosen.__setitem__, most, kernel)
        return FastPath(name, f"{tokens} {self.hidden} {dist.get_world_size()}", cases, adopt, collective=True)


def group_name() -> Any:
    assert dist.group.WORLD
    return dist.group.WORLD.group_name
