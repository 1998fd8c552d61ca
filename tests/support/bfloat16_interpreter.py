"""Teach Triton's interpreter bfloat16 arithmetic, and the two PTX instructions that the 4-bit kernels spell out.

Sums and products are taken in float64 and rounded once, to even and with subnormals, as the PTX manual defines them.
"""

import re
import types

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def teach(monkeypatch):
    arithmetic = {"fadd": np.add, "fsub": np.subtract, "fmul": np.multiply, "fma": lambda a, b, c: a * b + c}
    for name, compute in arithmetic.items():
        monkeypatch.setattr(InterpreterBuilder, f"create_{name}", in_bfloat16(f"create_{name}", compute))
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast_impl(self, source, target):
        return narrow(wide(source).data) if target.scalar == tl.bfloat16 else cast(self, wide(source), target)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest))
    monkeypatch.setattr(InterpreterBuilder, "get_bf16", lambda self, value: narrow(np.array([value])), raising=False)
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", run_ptx)


def in_bfloat16(name, compute):
    usual = getattr(InterpreterBuilder, name)

    def operation(self, *operands):
        if operands[0].dtype.scalar != tl.bfloat16:
            return usual(self, *operands)
        return narrow(compute(*(wide(operand).data.astype(np.float64) for operand in operands)))

    return operation


def wide(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def narrow(values):
    values = values.astype(np.float64)
    spacing = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 8, -133))
    rounded = (np.rint(values / spacing) * spacing).astype(np.float32)
    return TensorHandle((rounded.view(np.uint32) >> 16).astype(np.uint16), tl.bfloat16)


def run_ptx(self, text, constraints, operands, types_out, is_pure, pack):
    """Run one instruction. Its operands are numbered as in the text: first the results, then the arguments."""
    opcode, numbers = text.split()[0], [int(number) for number in re.findall(r"\$(\d)", text)]
    registers = [None] * len(types_out) + [operand.data.astype(np.uint32) for operand in operands]
    if opcode == "mov.b32":
        low, high, word = numbers
        for half, shift in [(low, 0), (high, 16)]:
            registers[half] = TensorHandle((registers[word] >> shift).astype(np.uint16), tl.bfloat16)
    else:
        assert opcode == "prmt.b32"
        registers[numbers[0]] = TensorHandle(permute_bytes(*(registers[number] for number in numbers[1:])), tl.uint32)
    return types.SimpleNamespace(get_result=registers.__getitem__)


def permute_bytes(low, high, selectors):
    both, result = high.astype(np.uint64) << 32 | low, 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = both >> 8 * (selector & 7) & 0xFF
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place  # The top bit copies the sign.
    return result.astype(np.uint32)
