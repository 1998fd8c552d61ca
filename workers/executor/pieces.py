"""Piecewise CUDA graphs: a step as several graphs, cut wherever there is work that cannot be captured."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import torch

from latentserve.workers.layers.cpu_experts import HostCall, call_now


class Cutter(Protocol):
    call: Callable[[HostCall], None]  # Work that cannot be captured goes through this.


def record_in_pieces(forward: Callable[[], None], cutter: Cutter, pool: Any) -> Callable[[], None]:
    """Capture as `Kernels.record` does. The graphs share `pool` and replay in order, so tensors last between them."""
    forward()  # Compiling kernels, pinning memory and opening NCCL's connections cannot be captured.
    pieces: list[Callable[[], None]] = []
    capture = contextlib.ExitStack()

    def begin_graph() -> None:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog and Ray have threads of their own, whose CUDA calls must not spoil the capture.
        capture.enter_context(torch.cuda.graph(graph, pool, capture_error_mode="thread_local"))
        pieces.append(graph.replay)

    def cut(call: HostCall) -> None:
        capture.close()
        pieces.append(call)
        begin_graph()

    def replay() -> None:
        for piece in pieces:
            piece()

    cutter.call = cut
    try:
        with capture:
            begin_graph()
            forward()
    finally:
        cutter.call = call_now
    return replay
