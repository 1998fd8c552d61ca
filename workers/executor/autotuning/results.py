"""Saves each fast path's autotuning result, so that a restart is quick and does not repeat a crash."""

import contextlib
import dataclasses
import fcntl
import hashlib
import importlib.metadata
import json
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from latentserve.kernels import fast_paths
from latentserve.kernels.folders import cache_folder

MOST_DEATHS = 2  # A single death may be just a Ctrl-C during a long build.
LIBRARIES = ("torch", "triton", "flashinfer-python", "fla-core")


@dataclass(frozen=True, slots=True)
class TrialResult:
    fault: str = ""  # Why the path cannot be used, however fast it is.
    time_ratio: float = 0.0  # The path's time divided by the plain kernel's.
    error: float = 0.0

    @property
    def passes(self) -> bool:
        return not self.fault and self.time_ratio < 1


class TrialResults:
    """Keeps each result in a file. Any change to the GPU, the libraries or our kernels changes the files' names."""

    def __init__(self, folder: Path, machine: str, gpu: str = "0") -> None:
        """Deaths are counted for each `gpu` separately, since one Ctrl-C ends the trials on all of a node's GPUs."""
        self.folder = folder
        self.machine = machine
        self.gpu = gpu

    def find(self, subject: str) -> TrialResult | None:
        path = self._path(subject)
        abandoned = filter(is_abandoned, self.folder.glob(f"{path.stem}.*.trying"))
        deaths = Counter(marker.name.split(".")[1] for marker in abandoned)
        if max(deaths.values(), default=0) >= MOST_DEATHS:
            return TrialResult(
                f"it was being tried when {MOST_DEATHS} starts ended; delete {self.folder} to try it again"
            )
        try:
            return TrialResult(**json.loads(path.read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def keep(self, subject: str, result: TrialResult) -> None:
        self._path(subject).write_text(json.dumps(dataclasses.asdict(result)))

    @contextlib.contextmanager
    def trying(self, subject: str) -> Iterator[None]:
        """Hold a locked marker file during a trial. A process that dies here leaves the marker behind, unlocked."""
        self.folder.mkdir(parents=True, exist_ok=True)
        name = self._path(subject).stem
        with (self.folder / f"{name}.{self.gpu}.{secrets.token_hex(4)}.trying").open("w") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX)
            yield
            for path in self.folder.glob(f"{name}.*.trying"):
                if path == Path(marker.name) or is_abandoned(path):
                    path.unlink(missing_ok=True)

    def _path(self, subject: str) -> Path:
        return self.folder / f"{hashlib.sha256(f'{self.machine} {subject}'.encode()).hexdigest()[:32]}.json"


def is_abandoned(marker: Path) -> bool:
    """Whether the marker's process has died. A locked marker means that another group is running the same trial."""
    try:
        with marker.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def results_for(device: torch.device) -> TrialResults:
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else device.type
    return TrialResults(cache_folder() / "verdicts", describe_machine(device), gpu)


def describe_machine(device: torch.device) -> str:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    sources = sorted(Path(fast_paths.__file__).parent.rglob("*.py"))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return " ".join([gpu, *map(version_of, LIBRARIES), code])


def version_of(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "none"
