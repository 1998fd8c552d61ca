"""Piecewise graphs for prefill at a few padded sizes. Attention differs in each step, so it is not captured."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from latentserve.kernels.types import NO_SLOT
from latentserve.workers.executor.pieces import record_in_pieces
from latentserve.workers.kv_cache.cache import KvCache
from latentserve.workers.layers.batch import Attend, Batch
from latentserve.workers.layers.cpu_experts import HostCall, call_now
from latentserve.workers.models.decoder import Decoder


@dataclasses.dataclass(frozen=True, slots=True)
class PaddedBatch(Batch):
    """A batch with only positions and slots. Its attention runs between two graphs, for the current real step."""

    graphs: "PrefillGraphs"

    def attend(self, work: Attend, width: int, *inputs: Tensor) -> Tensor:
        return self.graphs.attend_outside(work, width, inputs)


class PrefillGraphs:
    def __init__(self, decoder: Decoder, cache: KvCache, max_tokens: int) -> None:
        self.cache = cache
        self.decoder = decoder
        sizes = decoder.kernels.prefill_graph_sizes
        largest = min(max_tokens, sizes[-1])
        self.sizes = [*(size for size in sizes if size < largest), largest]
        self.ids = torch.zeros(largest, dtype=torch.int64, device=cache.device)
        self.positions = torch.zeros(largest, dtype=torch.int32, device=cache.device)
        self.slots = torch.full_like(self.positions, NO_SLOT)
        self.states = decoder.new_rows(largest, decoder.model.output_width)
        # Attention's inputs and output. All layers share them, or the graphs would hold every layer's for ever.
        self.buffers: dict[tuple[int, tuple[int, ...], torch.dtype], Tensor] = {}
        self.step: Batch | None = None  # This is None while the graphs are captured.
        self.call: Callable[[HostCall], None] = call_now
        self.pool = torch.cuda.graph_pool_handle() if cache.device.type == "cuda" else None
        self.replays: dict[int, Callable[[], None]] = {}

    def capture(self) -> None:
        for size in reversed(self.sizes):  # The smaller graphs then fit in the memory that the largest leaves.
            forward = functools.partial(self.forward, size)
            self.replays[size] = record_in_pieces(forward, self, self.pool) if self.pool else forward

    def run(self, ids: Tensor, batch: Batch) -> Tensor | None:
        size = next(size for size in self.sizes if size >= len(ids))
        self.load(ids, batch)
        self.replays[size]()
        return self.decoder.finish(self.states[: len(ids)], batch.logit_rows)

    def load(self, ids: Tensor, batch: Batch) -> None:
        """Fill the inputs. Padding keeps earlier steps' IDs and positions and writes nothing; its results go unused."""
        tokens = len(ids)
        self.ids[:tokens] = ids
        self.positions[:tokens] = batch.positions
        self.slots[:tokens] = batch.slots
        self.slots[tokens:].fill_(NO_SLOT)
        self.step = batch

    def close(self) -> None:
        self.replays.clear()

    def attend_outside(self, work: Attend, width: int, inputs: tuple[Tensor, ...]) -> Tensor:
        size = len(inputs[0])
        held = [self._buffer(place, each.shape[1:], each.dtype)[:size].copy_(each) for place, each in enumerate(inputs)]
        out = self._buffer(-1, (width,), self.states.dtype)[:size]

        def attend() -> None:
            if self.step:
                tokens = len(self.step.positions)
                out[:tokens] = work(self.step, *(each[:tokens] for each in held))

        self.call(attend)
        return out

    def _buffer(self, place: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a shared buffer. The eager run that precedes each capture allocates it."""
        if (place, shape, dtype) not in self.buffers:
            self.buffers[place, shape, dtype] = self.states.new_zeros(len(self.states), *shape, dtype=dtype)
        return self.buffers[place, shape, dtype]

    def forward(self, size: int) -> None:
        """Run eagerly what the graphs of this size capture."""
        batch = PaddedBatch(self.positions[:size], self.slots[:size], None, [], self)
        self.states[:size] = self.decoder.last_states(self.ids[:size], batch, self.cache.layers, None)
