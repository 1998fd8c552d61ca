"""Triton's interpreter works out the same types again for every operation. Here it remembers them, by their names."""

import functools

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def remembered(function, key):
    known = {}

    def recall(*arguments):
        if (name := key(*arguments)) not in known:
            known[name] = function(*arguments)
        return known[name]

    return recall


def attributes_from(kind, initialize, *arguments):
    initialize(blank := object.__new__(kind), *arguments)
    return vars(blank)


def remember_types():
    block = remembered(
        functools.partial(attributes_from, tl.block_type, tl.block_type.__init__),
        lambda element, shape: (element.name, *[getattr(size, "value", size) for size in shape]),
    )
    tensor = remembered(functools.partial(attributes_from, tl.tensor, tl.tensor.__init__, None), lambda type: type.name)
    broadcast = TritonSemantic.broadcast_impl_value

    def initialize_tensor(self, handle, type):
        vars(self).update(tensor(type), handle=handle)

    def broadcast_if_unequal(semantic, left, right):
        alike = left.type.is_block() and right.type.is_block() and left.type.shape.values == right.type.shape.values
        return (left, right) if alike else broadcast(semantic, left, right)

    tl.block_type.__init__ = lambda self, element_ty, shape: vars(self).update(block(element_ty, shape))
    tl.block_type.to_ir = remembered(tl.block_type.to_ir, lambda type, builder: (type.name, builder))
    tl.tensor.__init__ = initialize_tensor
    interpreter._get_np_dtype = remembered(interpreter._get_np_dtype, lambda type: type.name)
    TritonSemantic.broadcast_impl_value = broadcast_if_unequal
    TritonSemantic.computation_type_impl = remembered(
        TritonSemantic.computation_type_impl,
        lambda _, left, left_is_scalar, right, *flags: (left.name, left_is_scalar, right.name, *flags),
    )
