"""What FlashInfer's attention kernels share on one device."""

import functools

import torch
from torch import Tensor

from latentserve.kernels.cuda.backend import TritonKernels

WORKSPACE_BYTES = 128 << 20


class KernelsWithWorkspace(TritonKernels):
    @property
    def generation(self) -> str:
        """The version of FlashAttention that suits this chip."""
        return "fa3" if self.chip.capability == 90 else "fa2"

    @functools.cached_property
    def workspace(self) -> Tensor:
        return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)
