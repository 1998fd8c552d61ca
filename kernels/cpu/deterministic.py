"""The CPU kernels, unless --no-deterministic is given. Those that this inherits never depend on the batch."""

from torch import Tensor

from latentserve.kernels.cpu.backend import CpuKernels


class DeterministicCpuKernels(CpuKernels):
    deterministic = True
    max_expanded_keys = 0  # Expanded keys give other bits than the absorbed form, which a decode takes.

    def sigmoid(self, x: Tensor) -> Tensor:
        """torch's own computes the elements after the last whole vector in another way, and its exp does not."""
        return x.neg_().exp_().add_(1).reciprocal_()
