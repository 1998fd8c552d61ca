"""What a checkpoint of any format offers to a rank."""

from collections.abc import Callable
from typing import Protocol

from latentserve.workers.layers.loading import TensorSource
from latentserve.workers.models.spec import ModelSpec


class Source(TensorSource, Protocol):
    model: ModelSpec  # As the weights show it, which a plan made before they were downloaded may not.

    def has_mtp_layer(self) -> bool:
        """It raises `StartupError` for a layer that is there but faulty."""

    def fingerprint(self, thorough: bool, progress: Callable[[int], object]) -> str: ...
