"""The CPU's counterpart of a CUDA graph. A step's calls are recorded once, and replayed without the Python between."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from latentserve.kernels.cpu.arena import Arena
from latentserve.kernels.cpu.build import SIGNATURES

ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like)


class Tape(TorchDispatchMode):
    def __init__(self, native: ctypes.CDLL, forward: Callable[[], None]) -> None:
        """`forward` must take all its inputs from tensors that never move, and never branch on their values.

        What it computes must end in such tensors too: the memory of all others is used again.
        """
        super().__init__()
        self.calls: list[tuple[Callable[..., Any], tuple]] = []
        self.arena = Arena()
        self.kept: dict[int, Tensor] = {}  # One tensor on each piece of memory that the calls may hold by address.
        functions = {name: getattr(native, name) for name in SIGNATURES}
        try:
            for name, function in functions.items():
                setattr(native, name, self._noting(function))
            with self:
                forward()
        finally:
            vars(native).update(functions)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled, and torch would spend seconds of each start importing Dynamo.

    def replay(self) -> None:
        for function, arguments in self.calls:
            function(*arguments)

    def _noting(self, function: Any) -> Callable[..., Any]:
        def note(*arguments: Any) -> Any:
            pairs = zip(function.argtypes, arguments, strict=True)
            self.calls.append((function, tuple(x if isinstance(x, kind) else kind(x) for kind, x in pairs)))
            return function(*arguments)

        return note

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: tuple = (), options: Any = None) -> Any:
        result = operation(*arguments, **(options or {}))
        is_view = storages(result) <= storages([arguments, options])
        # The tape keeps only aliases, so that it does not stop the arena from reusing a block.
        arguments, options = map_tensors(self._keep, (arguments, options or {}))
        if operation._schema.is_mutable:
            self.calls.append((lambda: operation(*arguments, **options), ()))
        elif not is_view:
            computed = result
            result = map_tensors(self.arena.lend, computed)
            if operation.overloadpacket not in ALLOCATIONS:
                copy(result, computed)
                self.calls.append((repeat, (operation, arguments, options, map_tensors(self._keep, result))))
        return result

    def _keep(self, tensor: Tensor) -> Tensor:
        alias = self.arena.alias(tensor)
        self.kept.setdefault(alias.untyped_storage().data_ptr(), alias)
        return alias


def map_tensors(function: Callable[[Tensor], Any], values: Any) -> Any:
    """An operator's values nest only in these ways. torch's general `tree_map_only` slows every recording."""
    if isinstance(values, list | tuple):
        return type(values)([map_tensors(function, value) for value in values])
    if isinstance(values, dict):
        return {name: map_tensors(function, value) for name, value in values.items()}
    return function(values) if isinstance(values, Tensor) else values


def storages(values: Any) -> set[int]:
    found: set[int] = set()
    map_tensors(lambda tensor: found.add(tensor.untyped_storage().data_ptr()), values)
    return found


def repeat(operation: Any, arguments: tuple, options: dict[str, Any], result: Any) -> None:
    copy(result, operation(*arguments, **options))


def copy(target: Any, source: Any) -> None:
    """Copy a tensor, or each of several tensors."""
    for old, new in [(target, source)] if isinstance(target, Tensor) else zip(target, source, strict=True):
        old.copy_(new)
