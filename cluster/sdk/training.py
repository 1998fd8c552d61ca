"""Sends a trainer's weights to a server that runs with --training-api. docs/training.md describes these names."""

import socket
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import torch

from latentserve.cluster.client import Client
from latentserve.workers.protocol.weight_group import WeightGroup


class WeightSender:
    """Rank 0 of a torch.distributed group with all of the server's ranks. It leaves the default group alone."""

    def __init__(self, url: str, api_key: str | None = None, host: str | None = None, timeout: float = 300) -> None:
        """The ranks reach this process at `host`, which by default is its address on the route to the server."""
        self.client = Client(url, api_key)
        self.host = host or address_towards(self.client.url)
        self.timeout = timeout
        self.group: WeightGroup | None = None

    def send(self, tensors: Mapping[str, torch.Tensor], version: str | None = None) -> None:
        """Replaces these tensors, which have transformers' names, as one update."""
        self.start()
        metadata = [(name, str(each.dtype).removeprefix("torch."), list(each.shape)) for name, each in tensors.items()]
        self.stream(metadata, tensors.values())
        self.finish(version)

    def start(self) -> None:
        """Starts an update. It first makes a new process group, if any of the server's groups is missing from it."""
        if not (self.group and self.client.json("/weight_info")["joined"]):
            self.connect()
        self.client.json("/start_weight_update", {})

    def stream(self, metadata: list[tuple[str, str, list[int]]], tensors: Iterable[torch.Tensor]) -> None:
        """Sends tensors as they are yielded. `metadata` has the name, the type's name and the shape of each."""
        assert self.group
        if not metadata:
            return
        info = dict(zip(("names", "dtype_names", "shapes"), zip(*metadata, strict=True), strict=True))
        with ThreadPoolExecutor(1) as thread:
            receiving = thread.submit(self.client.json, "/update_weights", {"update_info": info})
            try:
                for (_, dtype, _), tensor in zip(metadata, tensors, strict=True):
                    self.group.broadcast(tensor.detach().to(self.group.device, getattr(torch, dtype)).contiguous())
            except BaseException as error:
                self.close()  # The ranks then stop waiting.
                if refusal := receiving.exception():
                    error.add_note(f"The server answered: {refusal}")
                raise
            receiving.result()

    def finish(self, version: str | None = None) -> None:
        self.client.json("/finish_weight_update", {"weight_version": version})

    def connect(self) -> None:
        self.close()
        backend = self.client.json("/server_info")["vllm_config"]["weight_transfer_config"]["backend"]
        size = self.client.json("/get_world_size")["world_size"] + 1
        port = free_port(self.host)
        info: dict[str, Any] = {"master_address": self.host, "master_port": port, "rank_offset": 1, "world_size": size}
        with ThreadPoolExecutor(1) as thread:
            body = {"init_info": info | {"backend": backend, "packed": False}}
            joining = thread.submit(self.client.json, "/init_weight_transfer_engine", body)

            def is_refused() -> bool:
                return joining.done() and joining.exception() is not None

            try:
                self.group = WeightGroup(self.host, port, 0, size, backend, self.timeout, self.host, is_refused)
            finally:
                joining.result()  # The server's reason says more than a timeout here.

    def close(self) -> None:
        if self.group:
            self.group.close()
        self.group = None


def address_towards(url: str) -> str:
    parts = urlsplit(url)
    family, kind, _, _, address = socket.getaddrinfo(parts.hostname, parts.port or 80, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # This only picks a route, and sends nothing.
        return probe.getsockname()[0]


def free_port(host: str) -> int:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return probe.getsockname()[1]
