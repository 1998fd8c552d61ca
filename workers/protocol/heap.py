"""Giving memory back to the system. Python and the C library would each keep what they have once used."""

import ctypes
import gc


def trim_memory() -> None:
    gc.collect()
    release_free_memory()


def release_free_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)
