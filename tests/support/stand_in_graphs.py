"""CUDA graphs, on any device."""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface


class StandInGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same work on the same memory, and none of the Python around it."""

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        call = functools.partial(operation, *arguments, **(options or {}))
        result = call()
        self.work.append((call, result))
        return result

    def replay(self):
        for call, result in self.work:
            for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def capturing(graph, pool, capture_error_mode):
    launcher = KernelInterface.__getitem__

    def noting(kernel, grid):
        def launch(*arguments, **options):
            call = functools.partial(launcher(kernel, grid), *arguments, **options)
            with _disable_current_modes():
                call()
            graph.work.append((lambda: call() and None, None))

        return launch

    with graph, mock.patch.object(KernelInterface, "__getitem__", noting):
        yield


def stand_in_for_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
