"""Spare Triton's interpreter two kinds of work that change no result and take most of its time."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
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
