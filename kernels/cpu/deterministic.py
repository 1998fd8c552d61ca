"""The CPU kernels for --deterministic. Those that it inherits never depend on the batch."""

from torch import Tensor

from latentserve.kernels.cpu.attention import CpuAttention
from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.types import AttentionShape, Capacity, PagedAttention


class DeterministicCpuKernels(CpuKernels):
    deterministic = True
    max_expanded_keys = 0  # Expanded keys give other bits than the absorbed form, which a decode takes.

    def sigmoid(self, x: Tensor) -> Tensor:
        """torch's own computes the elements after the last whole vector in another way, and its exp does not."""
        return x.neg_().exp_().add_(1).reciprocal_()

    def plain_attention(self, shape: AttentionShape, fixed: Capacity | None = None) -> PagedAttention:
        return CpuAttention(self.native, self.pool, self.bf16_attention, shape, fixed, deterministic=True)
