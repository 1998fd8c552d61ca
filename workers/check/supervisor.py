"""Runs the parts of a check in child processes, within a time limit. It imports only the standard library.

One CUDA fault spoils all that follows it in a process. So a process that dies is replaced, and the new one goes on
with the part's next case.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from latentserve.workers.check.privacy import without_secrets

Result = dict[str, Any]  # A `state`, and perhaps `why`, `seconds`, `figures` and the states of its `cases`.
KILL_SECONDS = 3  # For a process that ignores the request to stop.
TIMED_OUT = 124  # The exit status of `timeout`.
MORE_TIME = "name this part to run it alone, or raise --seconds."
CORES = len(os.sched_getaffinity(0))


class Part(NamedTuple):
    name: str
    function: str  # As `module:name`. `cases.py` says what it takes and returns.
    processes: int = 1  # The most that share its cases, given four cores for each.
    builds: bool = False  # Whether a library may compile for longer than the check lasts, which is no failure.


class Round(NamedTuple):
    """Parts that run side by side, and the seconds that are set aside for them."""

    parts: list[Part]
    seconds: int


def run_rounds(
    rounds: Sequence[Round], device: str, total: float, environment: Mapping[str, str]
) -> Iterator[tuple[str, Result]]:
    """A round gets its own time, and whatever the later rounds have no claim to."""
    deadline = time.monotonic() + total
    for number, (parts, own) in enumerate(rounds):
        left = deadline - time.monotonic()
        seconds = max(min(own, left), left - sum(later.seconds for later in rounds[number + 1 :]))
        yield from run_parts(parts, device, seconds, environment)


def run_parts(
    parts: list[Part], device: str, seconds: float, environment: Mapping[str, str]
) -> Iterator[tuple[str, Result]]:
    with contextlib.ExitStack() as stack:
        running = []
        for part in parts:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            running.append(PartRun(part, device, seconds, folder, environment))
            stack.callback(running[-1].stop)
            for _ in range(min(part.processes, max(1, CORES // 4))):
                running[-1].launch()
        while running:
            time.sleep(0.05)
            for run in [each for each in running if each.has_ended()]:
                running.remove(run)
                yield run.part.name, run.result()


class PartRun:
    def __init__(self, part: Part, device: str, seconds: float, folder: Path, environment: Mapping[str, str]) -> None:
        self.part = part
        self.device = device
        self.folder = folder
        self.start = time.monotonic()
        self.deadline = self.start + seconds
        self.environment = without_secrets(os.environ) | {"TRITON_INTERPRET": "0", **environment}
        self.environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        # An autotuning result from a shared GPU, or from a part that is cut off, must bind no server.
        self.environment |= {"XDG_CACHE_HOME": str(folder / "cache"), "TMPDIR": str(folder)}
        self.launched = 0
        self.processes: dict[int, subprocess.Popen] = {}
        self.last_words: dict[int, str] = {}  # Of the processes that died, by their numbers.
        (folder / "events").touch()

    def launch(self) -> None:
        if (seconds := self.deadline - time.monotonic()) < 0.5:
            return
        number = self.launched
        self.launched += 1
        # `timeout` ends the process's children with it, even if this process has been killed.
        command = ["timeout", f"-k{KILL_SECONDS}", f"{seconds:.2f}", sys.executable, "-X", "faulthandler"]
        command += ["-m", "latentserve.workers.check.cases", self.part.function, self.device, str(number)]
        with (self.folder / f"output-{number}").open("w") as output:
            self.processes[number] = subprocess.Popen(
                command, env=self.environment, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    def has_ended(self) -> bool:
        """Also replaces each process that died in a case, if other cases are waiting."""
        for number, process in list(self.processes.items()):
            if (status := process.poll()) is None:
                continue
            del self.processes[number]
            if status and status != TIMED_OUT and time.monotonic() < self.deadline:
                output = (self.folder / f"output-{number}").read_text(errors="replace")
                output = output.partition("\nExtension modules:")[0].strip()  # faulthandler lists hundreds.
                self.last_words[number] = f"{output[-3000:]}\nThe process ended with status {status}.".strip()
                takers = {case.get("process") for case in self.cases().values()}
                if number in takers and None in takers:
                    self.launch()
        return not self.processes

    def stop(self) -> None:
        for process in self.processes.values():
            process.terminate()
            process.wait()

    def cases(self) -> dict[str, Result]:
        cases: dict[str, Result] = {}
        for line in (self.folder / "events").read_text().split("\n")[:-1]:
            event = json.loads(line)
            cases.setdefault(event.pop("case"), {"state": "not run"}).update(event)
        for case in cases.values():
            if case["state"] == "cut off" and case["process"] in self.last_words:
                case.update(state="failed", why=self.last_words[case["process"]])
        return cases

    def result(self) -> Result:
        cases, seconds = self.cases(), round(time.monotonic() - self.start)
        states = {case["state"] for case in cases.values()}
        failures = [
            f"{name}: {case['why']}".removeprefix(": ") for name, case in cases.items() if case["state"] == "failed"
        ]
        if not cases:
            failures = list(self.last_words.values())[:1]
        unfinished = not (cases or failures) or not states <= {"passed", "failed", "skipped"}
        notes = failures + ([self.why_unfinished(seconds)] if unfinished else [])
        notes = notes or list(dict.fromkeys(case["why"] for case in cases.values() if "why" in case))
        if failures or (unfinished and not self.part.builds):
            state = "failed"
        else:
            state = "passed" if "passed" in states and not unfinished else "skipped"
        figures = {name: value for case in cases.values() for name, value in case.get("figures", {}).items()}
        named = {name: case["state"] for name, case in cases.items() if name}
        details = {"why": "\n\n".join(notes), "figures": figures, "cases": named}
        return {"state": state, "seconds": seconds} | {key: each for key, each in details.items() if each}

    def why_unfinished(self, seconds: int) -> str:
        if not self.launched:
            return f"The check's time ran out before it began; {MORE_TIME}"
        cause = ", probably while compiling, which can take an hour" if self.part.builds else ""
        return f"It was cut off after {seconds} s{cause}; {MORE_TIME}"
