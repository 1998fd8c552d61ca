"""Changes to Triton's interpreter, which make it quicker and make it round as a GPU does."""

import dataclasses

import numpy as np
from triton.runtime import interpreter


def speed_up():
    """Spare it two kinds of work that change no result and take most of its time."""
    # It computes an overflow check for each integer operation, and asserts it only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the whole language at each call of a device function. Once for each module in a launch is enough.
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch_afresh(executor, *arguments, **named):
        patched.clear()
        return launch(executor, *arguments, **named)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def sum_dots_in_one_order(monkeypatch):
    """A GPU sums every element of a `tl.dot` in the same order. NumPy's BLAS has several, by the place in the tile."""

    def create_dot(self, a, b, sums, *precision):
        operands = (np.ascontiguousarray(each.data, sums.data.dtype) for each in (a, b))
        return interpreter.TensorHandle(np.einsum("ik,kj->ij", *operands) + sums.data, sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)
