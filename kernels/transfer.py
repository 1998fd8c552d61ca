"""Moving tensors between the host and a GPU without making either wait."""

import contextlib

import numpy as np
import torch
from torch import Tensor


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Pin a tensor for a GPU, since a copy from pageable memory may wait for the step that is still running."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def host_empty(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Allocate bytes that `upload` need not copy again. Any thread may call this."""
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        return torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if device.type == "cpu" else pinned(tensor, device).to(device, non_blocking=True)


def beside(tensor: Tensor, values: np.ndarray) -> Tensor:
    """Upload the values to that tensor's device."""
    return upload(torch.from_numpy(values), tensor.device)


class Fence:
    """A point in the device's queue. Waiting for it does not wait for work queued after it."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.event = None if self.stream is None else self.stream.record_event()

    def wait(self) -> None:
        if self.stream is not None and self.event is not None:
            torch.cuda.set_device(self.stream.device)  # A new thread would otherwise open a context on GPU 0.
            self.event.synchronize()

    def hold_stream(self) -> None:
        """Make the current stream wait for this point. The host goes on."""
        if self.stream is not None and self.event is not None:
            torch.cuda.current_stream(self.stream.device).wait_event(self.event)


class SideStream:
    """A queue of the device whose work runs beside the steps'."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream)


class Download:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self.host = tensor.to("cpu", non_blocking=True)
        self.copied = Fence(tensor.device)

    def wait(self) -> Tensor:
        self.copied.wait()
        return self.host


class BulkDownload:
    """A large tensor, which the thread that waits for it copies on another stream. No step queues behind that copy."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.written = Fence(tensor.device)

    def wait(self) -> Tensor:
        self.written.wait()
        with SideStream(self.tensor.device).current():
            return Download(self.tensor).wait()
