"""A step as several CUDA graphs, cut wherever there is work that no graph can hold."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import torch

from latentserve.workers.layers.cpu_experts import HostCall, call_now


class Cutter(Protocol):
    call: Callable[[HostCall], None]  # What a graph cannot hold goes through this.


def record_in_pieces(forward: Callable[[], None], cutter: Cutter, pool: Any) -> Callable[[], None]:
    """Like `Kernels.record`. The graphs share `pool` and replay in order, so a tensor lasts from one to the next."""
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
