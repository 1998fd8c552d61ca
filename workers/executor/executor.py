"""The interface through which rank 0 makes its group run a step or move pages."""

from collections import deque
from typing import Protocol

import torch
from torch import Tensor

from latentserve.kernels.transfer import BulkDownload
from latentserve.workers.distributed.broadcast import GroupError, StepBroadcast
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.executor.runner import Runner


class Transferred(Protocol):
    def wait(self) -> Tensor:
        """Wait for a transfer, from any thread but the engine's. An export gives [pages, page_bytes], on the host."""


class Executor(Protocol):
    """Every rank takes steps and transfers in the order in which they were submitted."""

    runner: Runner  # Rank 0's runner.
    ids_device: torch.device  # The device on which `submit` expects the token IDs.

    @property
    def busy(self) -> bool:
        """Whether a step or a transfer is yet to be finished."""

    def submit(self, metadata: BatchMetadata, ids: Tensor) -> None: ...

    def finish_step(self) -> Tensor | None:
        """Do rank 0's part of the oldest step, and return the logits that it asks for. The GPU may still be busy."""

    def transfer(self, metadata: BatchMetadata, given: Tensor | None) -> Transferred:
        """Submit a step that only exports pages, or only imports the `given` ones."""

    def finish_transfers(self) -> None:
        """Do rank 0's part of the transfers that are not queued behind a step."""

    def summon(self) -> None:
        """Send an empty step, at which every other rank answers a trainer's call."""

    def close(self, reason: str) -> None:
        """Tell the other ranks why this one is stopping."""


class LocalExecutor:
    """All the ranks are one stage, and compute each step together."""

    def __init__(self, runner: Runner, broadcast: StepBroadcast) -> None:
        self.runner = runner
        self.broadcast = broadcast
        self.ids_device = runner.kernels.device
        self.submitted: deque[tuple[BatchMetadata, Tensor]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.submitted)

    def submit(self, metadata: BatchMetadata, ids: Tensor) -> None:
        self.submitted.append((metadata, ids))

    def finish_step(self) -> Tensor | None:
        return self.run(*self.submitted.popleft())

    def run(self, metadata: BatchMetadata, ids: Tensor | None) -> Tensor | None:
        """Start a step on every rank of this stage, ahead of any that are submitted."""
        self.broadcast.send(metadata.words)
        return self.runner.run(metadata, ids)

    def transfer(self, metadata: BatchMetadata, given: Tensor | None) -> Transferred:
        """Move pages. A failure affects only the caller, unless it leaves other ranks waiting in a collective."""
        first = metadata.operations[0]
        self.broadcast.send(metadata.words)
        try:
            exported = self.runner.apply(metadata.operations, given)
        except Exception as error:
            if self.runner.stores[first.store].involves_other_ranks(first.kind):
                raise GroupError(f"A transfer of pages between the ranks failed ({error}).") from error
            raise
        return BulkDownload(torch.empty(0) if exported is None else exported)

    def finish_transfers(self) -> None:
        """Do nothing, since each transfer was finished as it was submitted."""

    def summon(self) -> None:
        self.broadcast.send(BatchMetadata.of([]).words)

    def close(self, reason: str) -> None:
        self.broadcast.close(reason)
