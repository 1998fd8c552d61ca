"""The process that runs a part's cases, and what parts share.

A part is a function of the device's name. It returns its figures, if it has any, or it yields its cases by name, each a
function that does so. Several processes may run one part: a case belongs to the first that creates its file.
"""

import functools
import importlib.util
import inspect
import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

Figures = Mapping[str, float | str]
Case = Callable[[], Figures | None]
Cases = Iterator[tuple[str, Case]]


class Skipped(Exception):
    """The message says what is missing."""


def require(device: str, gpu: bool = False, flashinfer: bool = False) -> "torch.device":
    import torch

    if (gpu or device == "cuda") and (device != "cuda" or not torch.cuda.is_available()):
        raise Skipped("There is no GPU.")
    if flashinfer and not importlib.util.find_spec("flashinfer"):
        raise Skipped("FlashInfer is not installed.")
    return torch.device(device)


def backend_for(device: str) -> str:
    """The baseline kernels of a device. A CPU that stands in for a GPU runs Triton's interpreter."""
    return "triton" if device == "cuda" or os.environ.get("TRITON_INTERPRET") == "1" else "cpu"


def main(function: str, device: str, process: int) -> None:
    part = pkgutil.resolve_name(function)
    try:
        cases = dict(part(device)) if inspect.isgeneratorfunction(part) else {"": functools.partial(part, device)}
    except Skipped as reason:
        record("", state="skipped", why=str(reason))
        return
    for name in cases:
        record(name)
    for number, (name, case) in enumerate(cases.items()):
        try:
            Path(f"case-{number}").touch(exist_ok=False)
        except FileExistsError:
            continue
        record(name, state="cut off", process=process)  # It stays so unless the case ends.
        record(name, **outcome(case))
        synchronize()  # After a fault of the GPU this raises, and a new process takes the other cases.


def outcome(case: Case) -> dict[str, Any]:
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    try:
        figures = case()
        synchronize()
    except Skipped as reason:
        return {"state": "skipped", "why": str(reason)}
    except Exception:
        return {"state": "failed", "why": traceback.format_exc(-8).strip()[-3000:]}
    return {"state": "passed", "figures": figures or {}}


def synchronize() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def record(case: str, **fields: Any) -> None:
    with open("events", "ab", buffering=0) as events:  # One write, so that the processes' lines do not mix.
        events.write(f"{json.dumps({'case': case} | fields)}\n".encode())


if __name__ == "__main__":
    from latentserve.workers.check import cases  # The parts raise that module's `Skipped`, and not this copy's.

    cases.main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
