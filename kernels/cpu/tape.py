"""What a CUDA graph is to a GPU. A step's calls are noted once, and then repeated without the Python between them."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from latentserve.kernels.cpu.build import SIGNATURES

ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like)


class Tape(TorchDispatchMode):
    def __init__(self, native: ctypes.CDLL, forward: Callable[[], None]) -> None:
        """`forward` must take all its inputs from tensors that never move, and never branch on their values."""
        super().__init__()
        self.calls: list[tuple[Callable[..., Any], tuple]] = []
        self.kept: list[Any] = []  # The calls hold these by address.
        functions = {name: getattr(native, name) for name in SIGNATURES}
        try:
            for name, function in functions.items():
                setattr(native, name, self._noting(function))
            with self:
                forward()
        finally:
            vars(native).update(functions)

    def replay(self) -> None:
        for function, arguments in self.calls:
            function(*arguments)

    def _noting(self, function: Any) -> Callable[..., Any]:
        def note(*arguments: Any) -> Any:
            self.calls.append((function, tuple(kind(x) for kind, x in zip(function.argtypes, arguments, strict=True))))
            return function(*arguments)

        return note

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: tuple = (), options: Any = None) -> Any:
        self.kept.append(result := operation(*arguments, **(options or {})))
        is_view = storages(result) <= storages([arguments, options])
        if operation._schema.is_mutable:
            self.calls.append((lambda: operation(*arguments, **(options or {})), ()))
        elif not is_view and operation.overloadpacket not in ALLOCATIONS:
            self.calls.append((repeat, (operation, arguments, options or {}, result)))
        return result


def storages(values: Any) -> set[int]:
    return {value.untyped_storage().data_ptr() for value in tree_leaves(values) if isinstance(value, Tensor)}


def repeat(operation: Any, arguments: tuple, options: dict[str, Any], result: Any) -> None:
    found = operation(*arguments, **options)
    for old, new in [(result, found)] if isinstance(result, Tensor) else zip(result, found, strict=True):
        old.copy_(new)
