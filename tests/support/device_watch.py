"""With `meta` standing in for a GPU: every mix of devices, and every wait of the host for the device."""

import contextlib
from unittest import mock

import torch
from torch.nn.attention import bias
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

aten = torch.ops.aten
# The host must read the device to know their results, or their results' shapes.
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Fault(AssertionError):
    pass


class Ran(set):
    """The names of operations and kernels."""

    launches = 0  # Of those, the ones that give the device work.


@contextlib.contextmanager
def watched():
    """Raises a `Fault` from the line that commits one. Yields the names of all operations and kernels that ran."""
    ran = Ran()

    def launcher(kernel, grid):
        def launch(*arguments, **options):
            ran.add(kernel.fn.__name__)
            ran.launches += 1
            if any(not tensor.is_meta for tensor in tensors_in(arguments, options)):
                raise Fault(f"mix: the kernel {kernel.fn.__name__} got a tensor on the host")

        return launch

    def causal_mask(queries, keys):
        with _disable_current_modes():  # torch cannot make this subclass under a mode. It holds only the two lengths.
            return bias.CausalBias(bias.CausalVariant.LOWER_RIGHT, queries, keys)

    with (
        mock.patch.object(KernelInterface, "__getitem__", launcher),
        mock.patch.object(bias, "causal_lower_right", causal_mask),
        Literals(),
        Operations(ran),
    ):
        yield ran


class Operations(TorchDispatchMode):
    def __init__(self, ran):
        super().__init__()
        self.ran = ran

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        tensors = tensors_in(arguments, options)
        if any(tensor.is_meta for tensor in tensors) or operation.overloadpacket in (aten.to, aten._to_copy):
            with self:  # Under inference mode, the likes of `to` and `item` arrive whole.
                if (result := operation.decompose(*arguments, **options)) is not NotImplemented:
                    return result
        self.ran.add(operation.overloadpacket.__name__)
        if any(tensor.is_meta for tensor in tensors) and not (operation.is_view or "empty" in str(operation)):
            self.ran.launches += 1
        if operation is aten._to_copy.default:
            source = arguments[0]
            target = options.get("device") or source.device
            check_copy(source.device, target, options.get("non_blocking"))
            if source.is_meta and target.type == "cpu":
                return torch.zeros(source.shape, dtype=options.get("dtype") or source.dtype)
        elif operation is aten.copy_.default:
            check_copy(arguments[1].device, arguments[0].device, any(arguments[2:]))
        elif any(tensor.is_meta for tensor in tensors):
            if any(not tensor.is_meta and tensor.ndim for tensor in tensors):  # A scalar travels with the launch.
                raise Fault(f"mix: {operation} got tensors on the host and on the device")
            if reads_values(operation, arguments):
                raise Fault(f"wait: {operation} reads the device")
        return operation(*arguments, **options)


class Literals(TorchFunctionMode):
    """A Python list reaches a GPU by a blocking copy. For `meta`, torch leaves that copy out."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and arguments[0].is_meta:
            indices = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            if any(isinstance(index, list | tuple | range) for index in indices):
                raise Fault("wait: a list as an index is a blocking copy")
        result = function(*arguments, **(options or {}))
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and result.is_meta:
            raise Fault("wait: a tensor made on the device from values is a blocking copy")
        return result


def check_copy(source, target, non_blocking):
    if source.type != target.type and not non_blocking:
        raise Fault(f"wait: a blocking copy from {source} to {target}")


def reads_values(operation, arguments):
    if operation.overloadpacket in INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(arguments[1]))
    return bool(READS_VALUES & set(operation.tags))


def tensors_in(*values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
