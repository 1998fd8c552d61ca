"""CUDA graphs on any device, with the rules that a real capture imposes.

A replay repeats the captured work with the captured scalars, and none of the Python around it. A graph keeps no tensor
from outside it alive. What it allocates belongs to its pool, where the graphs captured before it leave garbage.
"""

import contextlib
import functools
import itertools
import weakref
from collections import defaultdict
from unittest import mock

import torch
from device_watch import Fault, reads_values, tensors_in
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import KernelInterface

GARBAGE = 0xFF  # Every float made of this byte is NaN.
READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.Tensor.__array__}


class Address:
    """Where a tensor was during the capture. It does not keep the tensor alive."""

    def __init__(self, tensor):
        self.storage = weakref.ref(tensor.untyped_storage())
        self.dtype, self.device = tensor.dtype, tensor.device
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        if 0 in self.layout[1]:
            return empty.view(self.layout[1])
        if (storage := self.storage()) is None:
            raise Fault(f"stale: a graph uses a tensor of {self.dtype} {list(self.layout[1])} that has been freed")
        return empty.set_(storage, *self.layout)


class StandInGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = []
        self.allocated = []
        self.later = []  # What each graph allocated that was captured into the same pool after this one.

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        with self:  # Under inference mode, the likes of `to` and `item` arrive whole.
            if (result := operation.decompose(*arguments, **options)) is not NotImplemented:
                return result
        if reads_values(operation, arguments):
            raise Fault(f"wait: {operation} reads the device during a capture")
        if operation is torch.ops.aten.lift_fresh.default:
            if arguments[0].ndim:
                raise Fault("wait: a tensor made from the host's values is a blocking copy during a capture")
            self.work.append((lambda scalar=arguments[0]: None, (), {}, []))  # A scalar travels with its launch.
        result = operation(*arguments, **options)
        given = {id(each.untyped_storage()) for each in tensors_in(arguments, options)}
        self.allocated += [each for each in tensors_in(result) if id(each.untyped_storage()) not in given]
        if not (operation.is_view or "empty" in operation.__name__):
            self.note(operation, arguments, options, tensors_in(result))
        return result

    def note(self, function, arguments, options, results):
        self.work.append((function, *tree_map_only(torch.Tensor, Address, (arguments, options, results))))

    @torch.inference_mode()
    def replay(self):
        for tensor in itertools.chain(self.allocated, *self.later):
            tensor.untyped_storage().fill_(GARBAGE)
        for function, *addresses in self.work:
            arguments, options, results = tree_map_only(Address, Address.tensor, addresses)
            for old, new in zip(results, tensors_in(function(*arguments, **options)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class NoReads(TorchFunctionMode):
    """On a CPU, these reads reach no operator."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in READS:
            raise Fault(f"wait: {function.__name__} reads the device during a capture")
        return function(*arguments, **(options or {}))


@contextlib.contextmanager
def capturing(pools, graph, pool=None, capture_error_mode="global"):
    launcher = KernelInterface.__getitem__

    def noting(kernel, grid):
        def launch(*arguments, **options):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                run(*arguments, **options)
                graph.note(run, arguments, options, [])

        def run(*arguments, **options):
            launcher(kernel, grid)(*arguments, **options)

        return launch

    if pool is not None:
        for earlier in pools[pool]:
            earlier.later.append(graph.allocated)
        pools[pool].add(graph)
    with NoReads(), graph, mock.patch.object(KernelInterface, "__getitem__", noting):
        yield


def stand_in_for_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
    monkeypatch.setattr(torch.cuda, "graph", functools.partial(capturing, defaultdict(weakref.WeakSet)))
