"""What the kernels need to know of a GPU to size their tiles."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class Chip:
    processors: int
    shared_memory: int  # Bytes that one block may use.
    capability: int
    deterministic: bool = False  # If so, no tile and no split may depend on the batch.

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        if device.type != "cuda":
            return cls(2, 163 << 10, 80)  # The interpreter pays for every program, so it gets few.
        gpu = torch.cuda.get_device_properties(device)
        shared = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(gpu.multi_processor_count, shared, 10 * gpu.major + gpu.minor)


def block(width: int) -> int:
    """The smallest width that Triton can multiply and that holds `width`."""
    return max(16, 1 << (width - 1).bit_length())
