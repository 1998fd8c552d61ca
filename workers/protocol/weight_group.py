"""The process group over which a trainer, as its rank 0, broadcasts weights to a server's ranks."""

import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

BACKENDS = ("gloo", "nccl")
ARRIVED = "arrived"


class WeightGroup:
    """It is apart from torch's default group, so either side may have one of its own."""

    def __init__(
        self, host: str, port: int, rank: int, size: int, backend: str, timeout: float, local_host: str,
        is_called_off: Callable[[], bool] = bool,
    ) -> None:  # fmt: skip
        """`host` and `port` are the trainer's. gloo listens on `local_host`. `timeout` bounds each wait, in seconds.

        The trainer stops waiting for the ranks once `is_called_off` says that they will not come.
        """
        self.timeout = timedelta(seconds=timeout)
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = None if rank else socket.create_server((host, port), family=family).detach()
        self.store = dist.TCPStore(
            host, port, size, rank == 0, self.timeout, wait_for_workers=False, master_listen_fd=listener
        )
        store = dist.PrefixStore("weights", self.store)
        store.add(ARRIVED, 1)
        deadline = time.monotonic() + timeout
        while rank == 0 and store.add(ARRIVED, 0) < size:
            if is_called_off() or time.monotonic() > deadline:
                raise TimeoutError(f"The server's ranks have not connected to {host}:{port}.")
            time.sleep(0.01)
        self.group: Any
        if backend == "nccl":
            self.device = torch.device("cuda", torch.cuda.current_device())
            nccl: Any = dist.ProcessGroupNCCL.Options()
            nccl._timeout = self.timeout
            self.group = dist.ProcessGroupNCCL(store, rank, size, nccl)
        else:
            self.device = torch.device("cpu")
            gloo = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            gloo._devices = [dist.ProcessGroupGloo.create_device(hostname=local_host)]
            gloo._timeout = self.timeout
            self.group = dist.ProcessGroupGloo(store, rank, size, gloo)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Rank 0 sends a contiguous tensor that is on `device`, and the others' are filled with it."""
        self.group.broadcast([tensor.view(-1).view(torch.uint8)]).wait(self.timeout)

    def close(self) -> None:
        """Leave without waiting for the others, which may be gone."""
        self.group.abort()
        del self.group, self.store
