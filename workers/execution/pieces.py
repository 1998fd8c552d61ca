"""A step as several CUDA graphs, cut wherever the host has work to do."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from latentserve.workers.model.host import Host, HostCall, call_now


def record_in_pieces(forward: Callable[[], None], host: Host, pool: Any) -> Callable[[], None]:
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

    host.call = cut
    try:
        with capture:
            begin_graph()
            forward()
    finally:
        host.call = call_now
    return replay
