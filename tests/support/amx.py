"""Builds the C kernels with their AMX code, for the emulator in amx_emulator.c."""

import contextlib
import ctypes
import os
import shlex
from pathlib import Path

import pytest

from latentserve.kernels.cpu import build

EMULATOR = Path(__file__).with_name("amx_emulator.c")


def emulating_compiler(refused=False):
    """Return a value for CC, or skip the test. A test in which the tiles are `refused` runs on real AMX too."""
    flags = Path("/proc/cpuinfo").read_text().split()
    if "avx512_bf16" not in flags or ("amx_tile" in flags and not refused):
        pytest.skip("The emulator needs a processor with AVX-512 BF16 and without AMX.")
    emulator = build.build([EMULATOR], [])  # The kernels and every codec share it.
    linking = f"-Wl,--wrap=syscall,--no-as-needed,{emulator}"
    return f"{os.environ.get('CC', 'cc')} -mamx-tile -mamx-bf16 -mamx-int8 {shlex.quote(linking)}"


def emulated_products(kernels):
    """Count the tile multiplications that the emulator has run."""
    return ctypes.c_long.in_dll(kernels.native, "emulated_products").value


@contextlib.contextmanager
def refusing(kernels):
    """Meanwhile, Linux seems to deny the use of the tiles."""
    refuses = ctypes.c_int.in_dll(kernels.native, "refuses")
    refuses.value = 1
    try:
        yield
    finally:
        refuses.value = 0
