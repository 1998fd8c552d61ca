"""Send a launch through Triton's real launcher into a stub of libcuda, and read it as the kernel's PTX would."""

import ctypes
import itertools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from compiled_code import aim_at
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

ON_LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
PTX_TYPES = {"u8": ctypes.c_int8, "u32": ctypes.c_int32, "u64": ctypes.c_int64, "f32": ctypes.c_float}
SCRATCH = [("global scratch", 0), ("profile scratch", 0)]  # Triton adds these two to every kernel.
LARGEST_GRID = 2**31 - 1, 65535, 65535


@dataclass(frozen=True)
class Pointer:
    """Stands for a tensor on `meta`, which has no address of its own."""

    dtype: torch.dtype
    address: int

    def data_ptr(self):
        return self.address


class StubDriver:
    """It stays loaded as libcuda.so.1, so it belongs in a process of its own."""

    def __init__(self):
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("stub_libcuda.c"), f"{folder}/libcuda.so.1"
            subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
            self.library = ctypes.CDLL(library)
            triton.knobs.nvidia.libcuda_path = folder
            self.utils = CudaUtils()

    def faults_of(self, launch):
        """Each way in which what the driver gets differs from what the caller gave."""
        kernel, numbers = launch.compile(), itertools.count(1)
        named = {name: with_addresses(value, numbers) for name, value in launch.named.items()}
        given = [
            (name + "".join(f"[{index}]" for index in path[1:]), value)
            for number, name in enumerate(launch.kernel.arg_names)
            if name in named and not launch.kernel.params[number].is_constexpr
            for path, value in leaves(named[name], (number,))
            if path not in kernel.src.constants
        ] + SCRATCH
        entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
        types = [PTX_TYPES[name] for name in re.findall(r"\.param \.(\w+)", entry)]
        if len(types) != len(given):
            return [f"{launch.name} takes {len(types)} parameters and is given {len(given)}"]
        arrived = self._send(launch, named, types)
        return [
            f"{launch.name}: {name} is {value} and arrives as {found}"
            for (name, value), found in zip(given, arrived, strict=False)
            if found != as_sent(value)
        ] + [f"{launch.name} never reaches the driver"] * (not arrived)

    def _send(self, launch, named, types):
        arrived = []

        @ON_LAUNCH
        def receive(parameters):
            arrived.extend(type.from_address(parameters[number]).value for number, type in enumerate(types))
            return 0

        ctypes.c_void_p.in_dll(self.library, "on_launch").value = ctypes.cast(receive, ctypes.c_void_p).value
        aim_at(launch.chip, utils=self.utils, launcher_cls=CudaLauncher)
        launch.kernel[(1,)](**named)  # The launcher skips an empty grid, and `grid_faults` checks the real one.
        return arrived


def grid_faults(launch):
    fits = all(0 <= size <= most for size, most in zip(launch.grid, LARGEST_GRID, strict=False))
    return [] if fits else [f"{launch.name}: CUDA refuses the grid {launch.grid}"]


def largest_integer(launch):
    values = tuple(launch.named.get(parameter.name) for parameter in launch.kernel.params if not parameter.is_constexpr)
    return max((abs(value) for _, value in leaves(values, ()) if isinstance(value, int)), default=0)


def with_addresses(value, numbers):
    """Give each tensor an address that no other has, with its alignment."""
    if isinstance(value, tuple):
        parts = [with_addresses(part, numbers) for part in value]
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    return Pointer(value.dtype, (next(numbers) << 40) + value.data_ptr() % 16) if torch.is_tensor(value) else value


def leaves(value, path):
    if not isinstance(value, tuple):
        return [(path, value)]
    return [leaf for index, part in enumerate(value) for leaf in leaves(part, (*path, index))]


def as_sent(value):
    if isinstance(value, Pointer):
        return value.address
    return ctypes.c_float(value).value if isinstance(value, float) else value
