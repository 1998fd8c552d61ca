"""Moving small tensors between the host and a GPU without making either wait."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    # From ordinary memory, the copy may wait for the step that is still running.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Download:
    """A tensor on its way to the host. Waiting for it does not wait for work queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self.host = tensor.to("cpu", non_blocking=True)
        self.copied = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def tolist(self) -> list:
        if self.copied:
            self.copied.synchronize()
        return self.host.tolist()
