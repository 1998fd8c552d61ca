"""Make Triton's interpreter refuse any access outside the tensor that its pointer came from.

An address has 48 bits. While a kernel runs, the bits above them hold the number of the pointer's tensor.
"""

import contextlib

import numpy as np
import torch
from kernel_list import name_of
from triton.runtime import interpreter

TAG = 48
ADDRESS = np.uint64((1 << TAG) - 1)
launched = set()


def check_every_access():
    tensors = {}
    builder, launch, convert = (
        interpreter.interpreter_builder, interpreter.GridExecutor.__call__, interpreter._implicit_cvt,
    )  # fmt: skip

    def launch_checked(executor, *arguments, **named):
        launched.add(name_of(executor.fn))
        try:
            return launch(executor, *arguments, **named)
        finally:
            tensors.clear()

    def tag(argument):
        converted = convert(argument)
        if torch.is_tensor(argument):
            tensors[len(tensors) + 1] = Extent(argument)
            # An empty tensor is at address 0, and a step back from there would borrow from the tag.
            converted.handle.data[:] = (len(tensors) << TAG) + tensors[len(tensors)].start
        return converted

    def checked(pointers, mask):
        used = pointers.data[np.broadcast_to(mask, pointers.data.shape).astype(bool, copy=False)]
        if used.size:
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            first, last = int(used.min()) >> TAG, int(used.max()) >> TAG
            for number in range(first, last + 1):  # `tl.where` can choose between two tensors' pointers.
                own = used if first == last else used[used >> np.uint64(TAG) == number]
                if own.size:
                    tensors[number].check((own & ADDRESS).astype(np.int64), size)
        return interpreter.TensorHandle(np.asarray(pointers.data & ADDRESS), pointers.dtype)

    load, store = builder.create_masked_load, builder.create_masked_store
    update, swap = builder.create_atomic_rmw, builder.create_atomic_cas
    builder.create_masked_load = lambda at, mask, *rest: load(checked(at, mask.data), mask, *rest)
    builder.create_masked_store = lambda at, value, mask, *rest: store(checked(at, mask.data), value, mask, *rest)
    builder.create_atomic_rmw = lambda op, at, x, mask, *rest: update(op, checked(at, mask.data), x, mask, *rest)
    builder.create_atomic_cas = lambda at, *rest: swap(checked(at, True), *rest)
    interpreter.GridExecutor.__call__, interpreter._implicit_cvt = launch_checked, tag


class Extent:
    """The bytes that a tensor owns. Those between a view's rows are not among them."""

    def __init__(self, tensor):
        self.start = tensor.data_ptr() or 1 << (TAG - 1)
        self.described = f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        self.run = tensor.element_size() if tensor.numel() else 0  # Bytes that follow each other with no gap.
        self.steps = []
        for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            stride *= tensor.element_size()
            if stride <= self.run and not self.steps:
                self.run += stride * max(0, count - 1)
            elif count > 1:
                self.steps.insert(0, (stride, count))

    def check(self, addresses, size):
        offsets = rest = addresses - self.start
        for stride, count in self.steps:
            rest = rest - np.clip(rest // stride, 0, count - 1) * stride
        if rest.min() < 0 or rest.max() + size > self.run:
            outside = offsets[(rest < 0) | (rest + size > self.run)][0]
            raise IndexError(f"Byte {outside} is outside {self.described}.")


@contextlib.contextmanager
def watching():
    """Yield a set that at the end names the kernels launched.

    Meanwhile `torch.empty` gives NaN or the largest integer, so a read of what was never written spoils the result.
    """
    launched.clear()
    names = set()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # The public call takes seconds to import Inductor.
    try:
        yield names
    finally:
        torch._C._set_deterministic_algorithms(False)
    names |= launched
