"""Start one rank. This needs only a torch.distributed store, so it runs under torchrun as it does under Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch
import torch.distributed as dist

from latentserve.kernels.choose import choose
from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.types import KernelsUnavailable
from latentserve.workers.checkpoint.locate import locate
from latentserve.workers.checkpoint.reader import Checkpoint, describe
from latentserve.workers.collectives import connect, poll
from latentserve.workers.control import Control
from latentserve.workers.engine import Engine
from latentserve.workers.grammars import Grammars
from latentserve.workers.memory import cache_pages, memory_for
from latentserve.workers.messages import EngineFacts, Options, Report, StartupError
from latentserve.workers.model.architecture import Architecture
from latentserve.workers.model.decoder import Decoder
from latentserve.workers.model.weights import Source, Weights
from latentserve.workers.pages import PAGE_SIZE, PagePool
from latentserve.workers.runner import Runner
from latentserve.workers.scheduler import Scheduler


@dataclass(frozen=True, slots=True)
class Seat:
    """A rank's place in its group and on its machine."""

    store: dist.Store
    rank: int = 0
    size: int = 1
    host: str = "127.0.0.1"
    device: str = "cpu"
    cores: int = 1  # Of the whole host; its ranks share them.
    deadline: float = 120.0  # For any one collective or handshake.


class Rank:
    def __init__(
        self,
        seat: Seat,
        options: Options,
        model: Architecture,
        source: Source,
        progress: Callable[[float], None],
        grammars: Grammars | None = None,
    ) -> None:
        store, rank, size, device = seat.store, seat.rank, seat.size, torch.device(seat.device)
        if device.type == "cuda":
            device = torch.device("cuda", device.index or 0)  # Ray shows each rank its own GPU alone.
            torch.cuda.set_device(device)
        neighbours = poll(store, "host", rank, size, seat.host).count(seat.host)
        threads = max(1, seat.cores // neighbours)
        dtype = options.dtype
        if dtype == "auto":
            dtype = "float32" if model.stored_dtype == "float32" else "bfloat16"
        try:
            kernels = choose(options.kernels, device, getattr(torch, dtype), threads)
        except KernelsUnavailable as error:
            raise StartupError(f"{error} Leave out --kernels to use what works here.") from error

        torch.set_num_threads(threads)
        self.control = Control(store, rank, size, seat.host, seat.deadline)
        context = model.context_under(options.max_context)
        ranks = connect(store, rank, size, kernels, seat.deadline)
        with memory_for("the weights", "raise --tensor-parallel"):
            decoder = Decoder(model, Weights(source, kernels), ranks, context, progress)
        if isinstance(kernels, CpuKernels):
            torch.set_num_threads(1)  # From here torch's threads would only compete with the kernels' own.

        poll(store, "loaded", rank, size, "yes")  # Free memory means little while a neighbour is still loading.
        memory = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else seat.host
        room = cache_pages(decoder, options, poll(store, "memory", rank, size, memory).count(memory))
        pages = min(map(int, poll(store, "pages", rank, size, room)))
        with memory_for("the cache and the decode graphs", "lower --cache-tokens or --max-num-seqs"):
            self.runner = Runner(decoder, pages)
            self.runner.capture(options.max_num_seqs)
        self.facts = EngineFacts(kernels.name, dtype, pages * PAGE_SIZE)
        scheduler = Scheduler(PagePool(pages), context, options.max_num_seqs, options.step_tokens)
        self.engine = Engine(scheduler, self.runner, self.control, grammars, overlap=device.type == "cuda")

    @classmethod
    def load(cls, seat: Seat, options: Options, progress: Callable[[float], None] = lambda share: None) -> "Rank":
        checkpoint = Checkpoint(locate(options.model))
        facts = describe(checkpoint.folder, options.max_context)
        grammars = None if seat.rank else Grammars(facts)
        return cls(seat, options, checkpoint.model, checkpoint, progress, grammars)

    def serve(self, send: Callable[[Report], None]) -> NoReturn:
        """Lead or follow until something fails, and then tell the other ranks why."""
        try:
            if self.control.rank == 0:
                self.engine.serve(send)
            while True:
                self.runner.run(self.control.hear())
        except Exception as error:
            self.control.close(str(error))
            raise
