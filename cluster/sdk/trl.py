"""Lets TRL's trainers use this server. TRL's own transport for weights needs vLLM's package and a GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trl.generation import vllm_client, vllm_generation

from latentserve.cluster.sdk.training import WeightSender


def patch_trl(api_key: str | None = None, host: str | None = None) -> type:
    """Call this before a trainer is made. Returns the class that TRL now uses in place of its `VLLMClient`."""

    class Client(vllm_client.VLLMClient):
        """TRL's client, with torch.distributed as its transport."""

        def check_server(self, *arguments: Any, **options: Any) -> None:
            """TRL calls this before its first request, and has no option for a key."""
            self.sender = WeightSender(self.base_url, api_key, host)
            self.session.headers.update(self.sender.client.headers)
            super().check_server(*arguments, **options)

        def init_communicator(self, device: Any = None) -> None:
            self.sender.connect()

        def close_communicator(self) -> None:
            self.sender.close()

        @contextlib.contextmanager
        def weight_update(self) -> Iterator[None]:
            """Unlike TRL's own, this does not finish an update that the trainer has broken off."""
            self.sender.start()
            self._updating_weights = True
            try:
                yield
            finally:
                self._updating_weights = False
            self.sender.finish()

        def update_named_params(self, metadata: list[tuple[str, str, list[int]]], named_params: Iterator[Any]) -> None:
            with contextlib.nullcontext() if self._updating_weights else self.weight_update():
                self.sender.stream(metadata, (tensor for _, tensor in named_params))

    def is_vllm_available(min_version: str | None = None) -> bool:
        """With any recent version, TRL would go around its client and use vLLM's classes."""
        return min_version is None

    vllm_client.is_vllm_available = is_vllm_available
    vllm_client._HAS_GENERATE_LOGPROBS = True
    vllm_generation.is_vllm_available = is_vllm_available
    vllm_generation.VLLMClient = Client
    return Client
