"""A stage's first rank: it takes what the stage before has sent, and has its own stage's ranks do their part."""

from typing import NoReturn

import torch
from torch import Tensor

from latentserve.kernels.transfer import upload
from latentserve.workers.kv_cache.page_bytes import join_buffers, split_buffers, stage_buffers
from latentserve.workers.distributed.broadcast import StepBroadcast
from latentserve.workers.executor.metadata import Operation
from latentserve.workers.executor.runner import Runner
from latentserve.workers.executor.ring import Message, Ring


class Stage:
    def __init__(self, ring: Ring, runner: Runner, broadcast: StepBroadcast) -> None:
        self.ring = ring
        self.runner = runner
        self.broadcast = broadcast
        self.decoder = runner.decoder
        self.device = runner.kernels.device
        # Two CPU hosts may have settled on different kernels.
        self.row_dtype = torch.float32 if self.device.type == "cpu" else runner.kernels.activations

    def serve(self) -> NoReturn:
        """For any stage but the last, which the engine drives."""
        while True:
            self.pass_on(self.ring.receive())

    @torch.inference_mode()
    def pass_on(self, message: Message) -> None:
        layout = message.layout
        if not layout.tokens:
            self.ring.send(layout, self.transfer(message))
            return
        self.compute(message)
        assert self.decoder.states is not None
        self.ring.send(layout, self.decoder.states[: layout.tokens].to(self.row_dtype, copy=True))

    def compute(self, message: Message) -> Tensor | None:
        """Returns the logits, in the last stage."""
        layout, payload = message
        self.broadcast.send(layout)
        if self.decoder.received is None:
            return self.runner.run(layout, upload(payload.view(torch.int64), self.device))
        rows = payload.view(self.row_dtype).view(layout.tokens, -1)
        self.decoder.received[: layout.tokens] = upload(rows, self.device)
        return self.runner.run(layout)

    def transfer(self, message: Message) -> Tensor:
        """Whole pages go round the ring, and each stage reads or fills in its own layers."""
        layout, payload = message
        cache = self.runner.cache
        count = len(layout.operations) // 3
        shape = count, cache.whole_spec.page_bytes
        pages = payload.view(shape) if len(payload) else torch.zeros(shape, dtype=torch.uint8)
        own = stage_buffers(self.decoder.model, cache.whole_spec, pages)
        self.broadcast.send(layout)
        if layout.first_operation == Operation.IMPORT:
            cache.apply(layout.operations, join_buffers(own.values()))
            return pages
        exported = cache.apply(layout.operations)
        assert exported is not None
        for name, rows in split_buffers(cache.spec, exported.cpu()).items():
            own[name].copy_(rows)
        return pages
