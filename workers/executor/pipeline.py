"""Pipeline stages. Each stage's first rank takes what the previous stage has sent, and leads its own stage's ranks."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn

import torch
from torch import Tensor

from latentserve.kernels.transfer import upload
from latentserve.workers.distributed.broadcast import GroupError
from latentserve.workers.executor.executor import LocalExecutor, Transferred
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.executor.ring import Message, Ring
from latentserve.workers.kv_cache.cache import PageOp
from latentserve.workers.kv_cache.page_bytes import join_buffers, split_buffers, stage_buffers


class PagesInFlight(Future[Tensor]):
    def wait(self) -> Tensor:
        return self.result()


class PipelineExecutor:
    """Rank 0 is in the last stage. It sends each step to the first, and finishes it when it has come round the ring."""

    def __init__(self, ring: Ring, stage: LocalExecutor) -> None:
        self.ring = ring
        self.stage = stage
        self.runner = stage.runner
        self.ids_device = torch.device("cpu")
        self.sent: deque[PagesInFlight | None] = deque()  # None stands for a step. Entries return in this order.
        kernels = self.runner.kernels
        # Two CPU hosts may have chosen different kernels.
        self.row_dtype = torch.float32 if kernels.device.type == "cpu" else kernels.activations

    @property
    def busy(self) -> bool:
        return bool(self.sent)

    def submit(self, metadata: BatchMetadata, ids: Tensor) -> None:
        self.sent.append(None)
        if metadata.image_rows is not None:
            ids = torch.cat([ids.view(torch.uint8), metadata.image_rows.to(self.row_dtype).view(torch.uint8).flatten()])
        self.ring.send(metadata, ids)

    def finish_step(self) -> Tensor | None:
        self.finish_transfers()
        logits = self._compute(self.ring.receive(self.stage.broadcast.deadline))
        self.sent.popleft()
        return logits

    def transfer(self, metadata: BatchMetadata, given: Tensor | None) -> Transferred:
        self.sent.append(pages := PagesInFlight())
        self.ring.send(metadata, torch.empty(0, dtype=torch.uint8) if given is None else given)
        return pages

    def finish_transfers(self) -> None:
        while self.sent and (pages := self.sent[0]):
            pages.set_result(self._move_pages(self.ring.receive(self.stage.broadcast.deadline)))
            self.sent.popleft()

    def summon(self) -> None:
        self.transfer(BatchMetadata.of([]), None)
        self.stage.summon()

    def close(self, reason: str) -> None:
        """Stop the pipeline, and wake the threads that wait for pages."""
        self.stage.close(reason)
        self.ring.close(reason)
        while self.sent:
            if pages := self.sent.popleft():
                pages.set_exception(GroupError(reason))

    @torch.inference_mode()
    def pass_on(self, answer: Callable[[], None]) -> NoReturn:
        """Compute each message and pass it on. This is the loop of every stage but the last.

        `answer` is called when rank 0 summons the ranks.
        """
        states = self.runner.decoder.states
        assert states is not None
        while True:
            message = self.ring.receive()
            if tokens := message.metadata.tokens:
                self._compute(message)
                rows = states[:tokens].to(self.row_dtype).view(torch.uint8).flatten()
                ids = upload(message.payload[: tokens * torch.int64.itemsize], rows.device)
                self.ring.send(message.metadata, torch.cat([ids, rows]))
            else:
                self.ring.send(message.metadata, self._move_pages(message))
                if not message.metadata.operations:
                    self.stage.summon()
                    answer()

    def _compute(self, message: Message) -> Tensor | None:
        """A step's payload is its token IDs, and then the previous stage's hidden states, or else its images' rows."""
        metadata, payload = message
        device = self.runner.kernels.device
        ids, rows = payload.tensor_split([metadata.tokens * torch.int64.itemsize])
        received = self.runner.decoder.received
        if received is not None:
            received[: metadata.tokens] = upload(rows.view(self.row_dtype).view(metadata.tokens, -1), device)
        elif len(rows):
            metadata.image_rows = rows.view(self.row_dtype).view(len(metadata.image_tokens), -1)
        return self.stage.run(metadata, upload(ids.view(torch.int64), device))

    def _move_pages(self, message: Message) -> Tensor:
        """Whole pages go round the ring, and each stage reads or fills in its own layers."""
        metadata, payload = message
        if not metadata.operations:
            return payload
        first = metadata.operations[0]
        spec = self.runner.stores[first.store].spec
        whole = self.runner.whole_specs[first.store]
        shape = len(metadata.operations), whole.page_bytes
        pages = payload.view(shape) if len(payload) else torch.zeros(shape, dtype=torch.uint8)
        own = stage_buffers(spec, whole, pages)
        if not own:  # None of this stage's layers keeps pages.
            return pages
        if first.kind == PageOp.IMPORT:
            self.stage.transfer(metadata, join_buffers(own.values()))
        else:
            for name, rows in split_buffers(spec, self.stage.transfer(metadata, None).wait()).items():
                own[name].copy_(rows)
        return pages
