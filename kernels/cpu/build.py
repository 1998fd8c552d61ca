"""Compile the C kernels for this processor, once, and load them."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from latentserve.kernels.folders import cache_folder
from latentserve.kernels.types import KernelsUnavailable

FOLDER = Path(__file__).parent
OPTIONS = ["-O3", "-std=gnu11", "-ffp-contract=fast"]
# Result, then arguments: p is a pointer, i a 64-bit integer, d a double and v nothing.
SIGNATURES = {
    "pool_open": "p i",
    "pool_close": "v p",
    "pool_tuning": "p p",
    "panel_width": "i",
    "linear": "v p pip iii idd piii p",
    "route": "v p pii ppii iiiiiid pppp",
    "moe": "v p pip pip iii idd pi ppi pp",
    "expert_linear": "v p pip iii pii pi p",
    "activate_rows": "v p idd pii p",
    "mix_experts": "v p ppp iiii p",
    "add_low_rank": "v p pii pii pii pii ppp iiiiiii",
    "reorder": "v p piiii ppii p",
    "fill_panels": "v p ppi ii p",
    "packed_bytes": "i pi",
    "pack": "v pp pppppp ii p",
    "lookup": "v pp pii pi p",
    "attend": "v p piii piii i p iiiii ippppp iiiid pp",
    "attends_in_bf16": "i",
    "attend_expanded": "v p piii piii piii piii i ippp iid pp",
    "norm": "v p piii pp d p",
    "attend_over_depth": "v p piiii ppp d p",
    "rotate_and_store": "v p piiii piii pd ppp ii",
    "choose_rows": "v p piii pi iiiii pii ppp i p",
    "kda": "v p pi pi pi pi pi pi pppp ppp ippp iiii idd p",
    "pool_rows": "v p pii pp pii p pp",
    "norm_and_rotate": "v p piii ii pd pi",
    "copy_rows": "v p pp pp ii",
    "merge_heads": "v p pp pp pp iiii",
    "read_streams": "v p piii ppp ppp ddi pp",
    "threshold": "v p pp ii p",
    "draw": "v p pii pp",
    "exchange_bytes": "i i",
    "exchange": "i pii piip d",
}
TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double, "v": None}


def load() -> ctypes.CDLL:
    library = open_library(sorted(FOLDER.glob("*.c")), [])
    for name, signature in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, *arguments = (TYPES[letter] for letter in signature.replace(" ", ""))
        function.argtypes = arguments
    return library


def open_library(units: list[Path], flags: list[str]) -> ctypes.CDLL:
    try:
        library = build(units, flags)
    except subprocess.CalledProcessError as error:
        reason = next(iter(error.stderr.decode(errors="replace").splitlines()), f"exit status {error.returncode}")
        raise KernelsUnavailable(f"The C compiler could not build the CPU kernels ({reason}).") from error
    except OSError as error:
        raise KernelsUnavailable(f"The CPU kernels need a C compiler; install one or set CC ({error}).") from error
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        remedy = "set XDG_CACHE_HOME to a folder that is not mounted noexec"
        raise KernelsUnavailable(f"The CPU kernels could not be loaded ({error}); {remedy}.") from error


def build(units: list[Path], flags: list[str]) -> Path:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not any(word.startswith(("-march=", "-mcpu=")) for word in compiler):
        compiler.append("-march=native" if platform.machine() == "x86_64" else "-mcpu=native")
    compiler += [*OPTIONS, *flags]
    sources = [*units, *sorted(FOLDER.rglob("*.h"))]
    # The predefined macros name the compiler and the processor's features, so machines can share one cache folder.
    macros = subprocess.run([*compiler, "-dM", "-E", "-xc", os.devnull], capture_output=True, check=True).stdout
    digest = hashlib.sha256(b"".join([str(compiler).encode(), macros, *(path.read_bytes() for path in sources)]))
    try:
        return compile_once(compiler, units, cache_folder() / f"kernels-{digest.hexdigest()[:16]}.so")
    except OSError as error:
        remedy = "set XDG_CACHE_HOME to a folder that can be written"
        raise KernelsUnavailable(f"The CPU kernels could not be saved ({error}); {remedy}.") from error


def compile_once(compiler: list[str], units: list[Path], target: Path) -> Path:
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            built = Path(scratch, target.name)
            command = [*compiler, "-shared", "-fPIC", "-pthread", *map(str, units), "-lm", "-o", str(built)]
            subprocess.run(command, capture_output=True, check=True)
            built.replace(target)
    return target
