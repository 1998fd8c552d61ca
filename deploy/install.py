"""Check this machine, then install the checkout into a virtual environment, at the versions of constraints.txt.

It needs only the standard library, and keeps to the syntax of Python 3.6 so that an old Python reaches the next check.
"""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(
        f"latentserve needs Python 3.11 or newer, and {sys.executable} is {sys.version.split()[0]}. "
        "Install a newer one and name it, as in `make serve PYTHON=python3.12`."
    )

import argparse
import ast
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
MIB = 1 << 20
GIB = 1 << 30
OLDEST_GLIBC = (2, 31)  # The wheels of llguidance need it.
OLDEST_DRIVER = 580  # PyPI's torch is built for CUDA 13.
UV_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
}


@dataclass(frozen=True)
class Uv:
    """The uv inside a virtual environment, and the settings that it runs with."""

    python: Path
    environment: dict[str, str]
    no_index: bool

    def install(self, requirements: list[str], *options: str) -> None:
        command = self._command(*options)
        subprocess.run(command, input="\n".join(requirements), env=self.environment, text=True, check=True)

    def plan(self, requirements: list[str], *options: str, **variables: str) -> subprocess.CompletedProcess[str]:
        """Reports what `install` would do, and installs nothing."""
        command = self._command("--dry-run", "--color=never", *options)
        environment = self.environment | variables
        return subprocess.run(command, input="\n".join(requirements), env=environment, text=True, capture_output=True)

    def _command(self, *options: str) -> list[str]:
        command = [str(self.python), "-m", "uv", "pip", "install", f"--python={self.python}", "--compile-bytecode"]
        # A folder that is named on the command line is built again each time, even when nothing has changed.
        command.append("--requirements=-")
        # These paths are relative because uv splits them at spaces.
        command += [f"--directory={ROOT}", "--constraints=constraints.txt", "--build-constraints=constraints.txt"]
        if self.no_index:
            command.append("--no-index")
        return [*command, *options]


def main() -> None:
    options = parse_arguments()
    drivers = gpu_drivers()
    gpus = len(drivers) if options.gpus is None else options.gpus
    if options.count_gpus:
        print(gpus)
        return

    venv = options.venv.absolute()
    default_extras = "cuda" if gpus else ""
    extras = (default_extras if options.extras is None else options.extras).replace(",", " ").split()
    if options.dev:
        extras.append("dev")
    cuda = gpus > 0 or options.torch == "cuda"
    report([*check_machine(gpus, drivers), *check_venv(venv), *check_disk(venv, extras, cuda)])

    uv = configure_uv(prepare(venv))
    requirements = [f"-e .[{','.join(extras)}]" if extras else "-e ."]
    if cuda:
        # A CPU build would satisfy the pin alone, whether it is installed or among the user's wheels.
        requirements.append(f"torch!={pinned('torch')}+cpu")
    elif installed_version(venv, "torch").partition("+")[0] != pinned("torch"):
        try_cpu_torch(uv)
        if "+ nvidia-cublas" in uv.plan(requirements).stderr:
            say("That index has torch with CUDA, which is a download of about 3 GB.")
            report(check_disk(venv, extras, cuda=True))

    say(f"Installing latentserve into {venv}, with extras: {', '.join(extras) or 'none'}.")
    uv.install(requirements)
    if "dev" in extras and "cuda" not in extras:
        uv.install(["flashinfer-python"], "--no-deps")  # The tests import it, and need none of its CUDA libraries.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Check this machine, then install latentserve at its pinned versions.")
    parser.add_argument("venv", nargs="?", type=Path, default=ROOT / ".venv", help="made if it does not exist")
    parser.add_argument("--extras", help="separated by commas; by default cuda with a GPU, and else none")
    parser.add_argument("--dev", action="store_true", help="add the tools for tests and lint")
    parser.add_argument("--gpus", type=int, help="assume this many GPUs; 0 ignores the machine's")
    parser.add_argument("--torch", choices=["auto", "cuda"], default="auto", help="cuda: that build, even with no GPU")
    parser.add_argument("--count-gpus", action="store_true", help="print the number of GPUs, and install nothing")
    return parser.parse_args()


def gpu_drivers() -> list[str]:
    """Returns the driver's version once for each working GPU that CUDA_VISIBLE_DEVICES does not hide."""
    listing = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    drivers = re.findall(r"^\d+\.[\d.]+", listing or "", re.MULTILINE)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return drivers
    named = [name for name in visible.split(",") if re.match(r"\s*(\d|GPU-|MIG-)", name)]
    return drivers[: len(named)]


def check_machine(gpus: int, drivers: list[str]) -> Iterator[str]:
    """Each check yields a line for each problem. A line that starts with `Error` stops the install."""
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < OLDEST_GLIBC:
        message = "The pinned wheels are for Linux with glibc {}.{} or newer".format(*OLDEST_GLIBC)
        yield f"Error: {message}, and this is {platform.platform()}. Use a newer Linux, or a container."
    yield from check_compiler(gpus)
    yield from check_shared_memory(gpus)
    if gpus:
        yield from check_gpu_software(drivers)


def check_venv(venv: Path) -> Iterator[str]:
    if not has_pip(venv) and not all(importlib.util.find_spec(name) for name in ("venv", "ensurepip")):
        yield f"Error: This Python cannot make a virtual environment. {apt(f'{PYTHON}-venv')}"


def check_compiler(gpus: int) -> Iterator[str]:
    compiler = os.environ.get("CC") or "cc"
    # A compiler can be installed without the C library's headers.
    if output_of(*shlex.split(compiler), "-fsyntax-only", "-include", "stdio.h", "-xc", os.devnull) is None:
        level, effect = ("Error", "Triton needs one") if gpus else ("Warning", "the server will use its slow kernels")
        message = f"There is no working C compiler (`{compiler}`; CC names another), and {effect}."
        yield f"{level}: {message} {apt('build-essential')}"


def check_gpu_software(drivers: list[str]) -> Iterator[str]:
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.exists():
        yield f"Error: Triton needs {header}, which is missing. {apt(f'{PYTHON}-dev')}"
    if drivers and int(drivers[0].split(".")[0]) < OLDEST_DRIVER:
        message = f"The NVIDIA driver is {drivers[0]}, and torch needs {OLDEST_DRIVER} or newer."
        yield f"Error: {message} Upgrade it, or do without the GPUs: `make serve GPUS=0`."
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    if not shutil.which("nvcc") and not (toolkit / "bin" / "nvcc").exists():
        message = "There is no nvcc, which FlashInfer compiles with. Install the CUDA 13 toolkit, or set CUDA_HOME."
        yield f"Warning: {message} `--kernels triton` needs none."


def check_shared_memory(gpus: int, folder: Path = Path("/dev/shm")) -> Iterator[str]:
    needed = GIB if gpus > 1 else 512 * MIB
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    if free < needed:
        users = "Ray's object store and NCCL need" if gpus > 1 else "Ray's object store needs"
        message = f"{folder} has {free // MIB} MiB free, and {users} {needed // MIB}."
        remedy = f"Start a container with `--shm-size=2g`; elsewhere, `sudo mount -o remount,size=2G {folder}`."
        yield f"{'Error' if gpus else 'Warning'}: {message} {remedy}"


def check_disk(venv: Path, extras: list[str], cuda: bool) -> Iterator[str]:
    """uv unpacks into its cache and links from there, so a disk that holds both needs the room once."""
    gib_by_package = {  # Each package stands for the part of the install that brings it.
        "ray": 3,
        "pytest": 2 if "dev" in extras else 0,
        "nvidia_cublas": 5 if cuda else 0,
        "nvidia_cutlass_dsl": 2 if "cuda" in extras else 0,
    }
    needed = sum(gib for package, gib in gib_by_package.items() if not installed_version(venv, package))
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache = Path(os.environ.get("UV_CACHE_DIR") or Path(cache_home, "uv")).absolute()
    for folder, remedy in ((venv, "use another disk"), (cache, "point UV_CACHE_DIR at another disk")):
        existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        free = shutil.disk_usage(existing).free / GIB
        if free < needed:
            message = f"The disk of {folder} has {free:.1f} GiB free, and the install needs about {needed}."
            yield f"Error: {message} Make room, or {remedy}."
            return


def report(problems: Iterable[str]) -> None:
    lines = list(problems)
    for line in lines:
        say(line)
    if any(line.startswith("Error") for line in lines):
        sys.exit(1)


def prepare(venv: Path) -> Path:
    """Creates the environment if necessary, installs the pinned uv in it, and returns its interpreter."""
    python = venv / "bin" / "python"
    if not python.exists():
        say(f"Making {venv}.")
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    elif not has_pip(venv):  # A failed `python -m venv` leaves this state.
        subprocess.run([python, "-m", "ensurepip"], check=True, stdout=subprocess.DEVNULL)
    if installed_version(venv, "uv") != pinned("uv"):
        say(f"Fetching uv {pinned('uv')}.")
        pip = [str(python), "-m", "pip", "--disable-pip-version-check"]
        subprocess.run([*pip, "install", "--quiet", "--quiet", f"uv=={pinned('uv')}"], check=True)
    return python


def configure_uv(python: Path) -> Uv:
    """uv reads none of pip's settings. They are passed as variables, because an index's URL may hold a password."""
    settings = pip_settings(python)
    sources = {}
    for name, variable in UV_VARIABLES.items():
        values = settings.get(name, "").split()
        if name in ("find-links", "extra-index-url"):
            values = [os.path.expanduser(value) for value in values if not is_missing_folder(value)]
        if values:
            sources[variable] = ("," if name == "find-links" else " ").join(values)
    if "UV_INDEX" in sources and "UV_INDEX" not in os.environ:
        # By default uv takes a package only from the first index that knows its name, though that one may lack the
        # pinned version. pip, for which these indexes were set, looks in all. The pins still fix every version.
        sources["UV_INDEX_STRATEGY"] = "unsafe-first-match"
    no_index = settings.get("no-index", "").lower() in ("1", "true", "yes", "on")
    return Uv(python, sources | connection_environment(settings), no_index)


def connection_environment(settings: dict[str, str]) -> dict[str, str]:
    """Returns this process's environment, with pip's timeout, certificate and proxy added for uv."""
    environment = dict(os.environ)
    timeout = settings.get("timeout") or settings.get("default-timeout")
    if timeout:
        environment.setdefault("UV_HTTP_TIMEOUT", str(round(float(timeout))))
    if settings.get("cert"):
        environment["SSL_CERT_FILE"] = os.path.expanduser(settings["cert"])
    if settings.get("proxy"):
        environment["HTTP_PROXY"] = environment["HTTPS_PROXY"] = settings["proxy"]
    return environment


def pip_settings(python: Path) -> dict[str, str]:
    """Returns the settings of `pip install`: a variable overrides [install], which overrides [global]."""
    listing = subprocess.run([python, "-m", "pip", "config", "list"], check=True, stdout=subprocess.PIPE, text=True)
    settings = {}
    for section in ("global", "install", ":env:"):
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listing.stdout, re.MULTILINE):
            settings[name] = ast.literal_eval(value)
    return settings


def is_missing_folder(location: str) -> bool:
    """pip skips a missing folder, but uv fails on it."""
    is_local = location.startswith("file://") or "://" not in location
    return is_local and not os.path.exists(os.path.expanduser(unquote(location.removeprefix("file://"))))


def try_cpu_torch(uv: Uv) -> None:
    """Only torch comes from PyTorch's index, so that Triton and the rest are the builds that all users get."""
    if uv.no_index:
        return
    options = ("--no-deps", "--torch-backend=cpu")
    probe = uv.plan(["torch"], *options, UV_HTTP_RETRIES="0", UV_HTTP_CONNECT_TIMEOUT="5", UV_HTTP_TIMEOUT="10")
    if probe.returncode:
        say("PyTorch's index of CPU builds cannot be reached, so torch comes from the configured index.")
        return
    say("Installing PyTorch's CPU build.")
    uv.install(["torch"], *options)


def has_pip(venv: Path) -> bool:
    return output_of(str(venv / "bin" / "python"), "-c", "import pip") is not None


def installed_version(venv: Path, package: str) -> str:
    """Returns an empty string if the package is not installed."""
    records = venv.glob(f"lib/python*/site-packages/{package}-*.dist-info")
    return next((record.stem.partition("-")[2] for record in records), "")


def pinned(package: str) -> str:
    pin = re.search(rf"^{package}==(\S+)", CONSTRAINTS.read_text(), re.MULTILINE)
    if not pin:
        sys.exit(f"{CONSTRAINTS} does not pin {package}. Restore it with `git checkout constraints.txt`.")
    return pin[1]


def output_of(*command: str) -> str | None:
    """Returns None if the command is missing, fails or hangs."""
    try:
        return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def apt(package: str) -> str:
    return f"On Debian or Ubuntu: `sudo apt install {package}`."


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError:
        sys.exit("The install failed for the reason above. Run it again to go on from there; see docs/install.md.")
    except KeyboardInterrupt:
        sys.exit(130)
