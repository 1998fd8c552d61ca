"""What a checkpoint of any format offers to a rank."""

from collections.abc import Callable
from typing import Protocol

from latentserve.workers.layers.loading import TensorSource
from latentserve.workers.layers.lora import Basis
from latentserve.workers.models.names import Renames
from latentserve.workers.models.spec import ModelSpec


class Source(TensorSource, Protocol):
    model: ModelSpec  # The spec as the weights show it, which may differ from one made before their download.
    renames: Renames  # Its family's.

    def basis(self, name: str) -> Basis:
        """How `read` changes a matrix from what was trained, apart from rounding it. An adapter must change alike."""

    def has_mtp_layer(self) -> bool:
        """Whether the checkpoint has an MTP layer. Raise `StartupError` if it has a faulty one."""

    def fingerprint(self, thorough: bool, progress: Callable[[int], object]) -> str: ...
