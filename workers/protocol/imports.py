"""Importing large libraries at less cost."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector off the imported objects. It finds nothing there, and takes a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_transformers_without_torch() -> None:
    """Import transformers without torch, which saves 2 s and 200 MB where only configs and tokenizers are needed.

    transformers imports torch if it can find it, has no switch for that, and looks only once.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # transformers would warn that torch is missing.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with importing():
            import transformers

            transformers.is_torch_available()
    finally:
        del sys.modules["torch"]
