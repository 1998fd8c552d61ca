"""FlashInfer's all-reduce that also adds the sum to the residual stream and norms it, all in one launch.

Every rank adds the terms in the order of the ranks, so all get the same bits.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from latentserve.kernels.fast_paths import Case, FastPath, Operation
from latentserve.kernels.reference import Kernels

# Each pair is a range's largest token count and the count that is timed. A rank sends all its rows to every other.
TOKEN_RANGES = ((16, 1), (128, 64))

ReduceAndNorm = Callable[[Tensor, Tensor, float, Tensor], Tensor]  # Takes what `Kernels.norm` does.


def is_offered(kernels: Kernels, hidden: int) -> bool:
    """FlashInfer builds it from compute capability 9.0, and a token's values must fill whole blocks of threads."""
    fits = hidden % 512 == 0 and hidden <= 8192
    return kernels.name == "flashinfer" and fits and torch.cuda.get_device_capability(kernels.device) >= (9, 0)


class FusedNorm:
    def __init__(self, hidden: int, device: torch.device) -> None:
        self.hidden = hidden
        self.device = device
        self.chosen = {most: False for most, _ in TOKEN_RANGES}
        self.narrowed = functools.cache(Tensor.bfloat16)  # The kernel reads a norm's weight in the dtype of the rows.

    def serves(self, term: Tensor) -> bool:
        if term.dtype != torch.bfloat16 or term.shape[1] != self.hidden or not len(term):
            return False
        return next((chosen for most, chosen in self.chosen.items() if len(term) <= most), False)

    def operations(self, plain: ReduceAndNorm) -> list[Operation]:
        return [
            Operation(f"all-reduce and norm, up to {most} tokens", "one by one", [self._path(plain, most, tokens)])
            for most, tokens in TOKEN_RANGES
        ]

    def __call__(self, rows: Tensor, weight: Tensor, epsilon: float, term: Tensor) -> Tensor:
        from flashinfer import comm

        return comm.allreduce_fusion(
            term.contiguous(), self.workspace, comm.AllReduceFusionPattern.kARResidualRMSNorm,
            residual_in=rows, residual_out=rows, norm_out=torch.empty_like(rows),
            rms_gamma=self.narrowed(weight), rms_eps=epsilon, use_oneshot=True, fp32_acc=True, launch_with_pdl=True,
        )  # fmt: skip

    @functools.cached_property
    def workspace(self) -> Any:
        """Creating it is a collective, so all ranks first use it together, during autotuning."""
        from flashinfer import comm

        most = TOKEN_RANGES[-1][0]
        return comm.create_allreduce_fusion_workspace(
            "trtllm", dist.get_world_size(), dist.get_rank(), most, self.hidden, torch.bfloat16
        )

    def _path(self, plain: ReduceAndNorm, most: int, tokens: int) -> FastPath:
        def normal(count: int, seed: int) -> Tensor:
            generator = torch.Generator(self.device).manual_seed(seed)
            return torch.randn(count, self.hidden, generator=generator, device=self.device, dtype=torch.bfloat16)

        def cases() -> Iterator[Case]:
            weight, rows, term = normal(1, 0)[0].float(), normal(tokens, 1), normal(tokens, 2 + dist.get_rank())

            def run(kernel: ReduceAndNorm) -> Tensor:
                own = rows.clone()
                return torch.cat([kernel(own, weight, 1e-6, term.clone()), own])

            yield Case(functools.partial(run, self), functools.partial(run, plain))

        adopt = functools.partial(self.chosen.__setitem__, most, True)
        return FastPath("flashinfer", f"{tokens} {self.hidden} {dist.get_world_size()}", cases, adopt, collective=True)
