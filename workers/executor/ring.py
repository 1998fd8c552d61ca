"""The connections between the stages' first ranks.

Rank 0 is in the last stage, so that logits cross no slow link. A step goes from it to the first stage, and through
the others back to it. A thread for each direction lets a stage compute while its rows travel.
"""

import threading
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import PrefixStore

from latentserve.kernels.transfer import Download
from latentserve.workers.distributed.broadcast import GroupError, StepBroadcast
from latentserve.workers.executor.context import RankContext
from latentserve.workers.executor.metadata import BatchMetadata

PREFIX_BYTES = 16  # The prefix gives the metadata's length, and keeps what follows aligned.
FAREWELL_SECONDS = 1.0


class Message(NamedTuple):
    metadata: BatchMetadata
    payload: Tensor  # As bytes: token IDs, rows or pages.


class Ring:
    def __init__(self, context: RankContext, stage_size: int) -> None:
        """`context` is that of a stage's first rank, in the whole group."""

        def connect(sender: int, receiver: int) -> StepBroadcast:
            store = PrefixStore(f"ring/{sender}", context.store)
            return StepBroadcast(
                store, int(context.rank == receiver), 2, context.host, context.deadline, (sender, receiver)
            )

        before = (context.rank + stage_size) % context.size
        after = (context.rank - stage_size) % context.size
        if context.rank == 0:  # A sender blocks until it is dialled, so one rank must start as a sender.
            self.outbound = connect(context.rank, after)
            self.inbound = connect(before, context.rank)
        else:
            self.inbound = connect(before, context.rank)
            self.outbound = connect(context.rank, after)
        self.unsent: SimpleQueue[tuple[BatchMetadata, Download] | str] = SimpleQueue()  # A string is a reason to stop.
        self.arrived: SimpleQueue[bytearray | Exception] = SimpleQueue()
        self.sender = threading.Thread(target=self._keep_sending, name="ring sender", daemon=True)
        self.sender.start()
        threading.Thread(target=self._keep_receiving, name="ring receiver", daemon=True).start()

    def send(self, metadata: BatchMetadata, payload: Tensor) -> None:
        """Queue a message without waiting, even for the device. The payload must not be written to afterwards."""
        self.unsent.put((metadata, Download(payload.contiguous())))

    def receive(self, timeout: float | None = None) -> Message:
        try:
            data = self.arrived.get(timeout=timeout)
        except Empty:
            raise GroupError(f"No step has come through the earlier stages for {timeout:g} s.") from None
        if isinstance(data, Exception):
            raise data
        whole = torch.frombuffer(data, dtype=torch.uint8)
        end = PREFIX_BYTES + int.from_bytes(data[:PREFIX_BYTES], "little")
        return Message(BatchMetadata(whole[PREFIX_BYTES:end].view(torch.int32)), whole[end:])

    def close(self, reason: str) -> None:
        """Send the reason for stopping to the next stage, which passes it on."""
        self.unsent.put(reason)
        self.sender.join(FAREWELL_SECONDS)
        self.inbound.close(reason)

    def _keep_sending(self) -> None:
        try:
            while not isinstance(item := self.unsent.get(), str):
                metadata, payload = item
                prefix = memoryview(metadata.words.nbytes.to_bytes(PREFIX_BYTES, "little"))
                self.outbound.send_bytes(prefix, metadata.words.numpy().data, as_bytes(payload.wait()).data)
            self.outbound.close(item)
        except Exception as error:
            self.arrived.put(error)

    def _keep_receiving(self) -> None:
        try:
            while True:
                self.arrived.put(self.inbound.receive_bytes())
        except Exception as error:
            self.arrived.put(error)


def as_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.flatten().view(torch.uint8).numpy()
