"""Checks and times each fast path against the plain kernel. The ranks try it together, and all or none use it."""

import dataclasses
import itertools
import json
import logging
import statistics
from typing import Any

import torch
from torch.distributed import DistStoreError

from latentserve.kernels.cuda.needs import summary
from latentserve.kernels.fast_paths import FastPath, Operation, relative_error, timed
from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.executor.autotuning.results import TrialResult, TrialResults
from latentserve.workers.protocol.messages import KernelChoice
from latentserve.workers.protocol.startup import StartupError

UNCONTESTED = "no other kernel takes these shapes on this GPU"
PEER_SECONDS = 30.0  # How long a rank that failed among collectives waits for the others to fail too.
log = logging.getLogger(__name__)


class Autotuner:
    def __init__(self, rendezvous: Rendezvous, device: torch.device, results: TrialResults) -> None:
        self.rendezvous = rendezvous
        self.device = device
        self.results = results
        self.topics = itertools.count()
        self.choices: list[KernelChoice] = []

    def choose(self, operations: list[Operation]) -> None:
        """Adopt each operation's fastest correct path. Every rank calls this, even if it lacks some of them."""
        own = {(operation.name, path.kernel): path for operation in operations for path in operation.paths}
        lists = self._from_all([(each.name, each.plain, [path.kernel for path in each.paths]) for each in operations])
        plain = {name: kernel for rank in lists for name, kernel, _ in rank}
        offered = dict.fromkeys((name, kernel) for rank in lists for name, _, kernels in rank for kernel in kernels)
        for name in plain:
            results = {
                kernel: self._evaluate(name, own.get((name, kernel))) for each, kernel in offered if each == name
            }
            choice = self._decide(name, plain[name], results)
            if path := own.get((name, choice.kernel)):
                path.adopt()
            self.choices.append(choice)

    def _evaluate(self, operation: str, path: FastPath | None) -> TrialResult:
        """Return the worst of the ranks' results. A path that passed before is run once, in case it no longer loads."""
        subject = f"{operation} {path.kernel} {path.shapes} {path.tolerance} {self.rendezvous.rank}" if path else ""
        own = self.results.find(subject) if path else TrialResult()
        known = self._results_of_all(own)
        if refusals := [result for result in known if result and not result.passes]:
            return worst(refusals)
        if path:
            with self.results.trying(subject):
                own = self._try(operation, path, subject, None if None in known else own)
        if path and path.collective and own and own.fault:
            return self._fail_together(operation, path, subject, own)
        return worst([result for result in self._results_of_all(own) if result])

    def _fail_together(self, operation: str, path: FastPath, subject: str, own: TrialResult) -> TrialResult:
        """Go on if every rank leaves the trial. One that does not is in a collective that this rank will never join."""
        try:
            return worst([result for result in self._results_of_all(own, PEER_SECONDS) if result])
        except DistStoreError:
            self.results.keep(subject, own)
            raise StartupError(
                f"Rank {self.rendezvous.first + self.rendezvous.rank} left the others waiting in the trial of the "
                f"{path.kernel} kernel for {operation}: {own.fault}. It is set aside from now on; start again."
            ) from None

    def _try(self, operation: str, path: FastPath, subject: str, earlier: TrialResult | None) -> TrialResult:
        stream = current_stream(self.device)
        try:
            with torch.inference_mode():
                result = run_once(path, earlier) if earlier else compare(path, self.device)
                if result.passes:
                    path.prepare()
                synchronize(self.device)
        except Exception as error:
            # After an invalidated capture, torch stays on the capture's stream and keeps allocating from its pool.
            if is_usable(self.device) and current_stream(self.device) == stream:
                # A missing tool or a lack of memory may get fixed, so this result is not saved.
                return TrialResult(f"it failed ({summary(error) or type(error).__name__})")
            self.results.keep(subject, TrialResult(f"it faulted the GPU ({summary(error)})"))
            raise StartupError(
                f"The {path.kernel} kernel for {operation} faulted the GPU. It is set aside from now on; start again."
            ) from error
        self.results.keep(subject, result)
        return result

    def _decide(self, operation: str, plain: str, results: dict[str, TrialResult]) -> KernelChoice:
        reasons = []
        for kernel, result in results.items():
            reason = result.fault or f"it takes {result.time_ratio:.2f} of {plain}'s time"
            reasons.append(f"{kernel}: {reason}" + ("" if result.fault else f", and differs by {result.error:.1%}"))
            if not result.passes and self.rendezvous.rank == 0:
                log.warning("The %s kernel for %s is set aside: %s.", kernel, operation, reason)
        passed = [kernel for kernel, result in results.items() if result.passes]
        best = min(passed, key=lambda kernel: results[kernel].time_ratio, default=plain)
        return KernelChoice(operation, best, "; ".join(reasons) or UNCONTESTED)

    def _results_of_all(self, own: TrialResult | None, timeout: float | None = None) -> list[TrialResult | None]:
        return [each and TrialResult(**each) for each in self._from_all(own and dataclasses.asdict(own), timeout)]

    def _from_all(self, value: Any, timeout: float | None = None) -> list[Any]:
        topic = f"autotuning {next(self.topics)}"
        return list(map(json.loads, self.rendezvous.all_gather(topic, json.dumps(value), timeout)))


def compare(path: FastPath, device: torch.device) -> TrialResult:
    """Check and time a path. Every case runs even after a failure, since another rank may wait in a collective."""
    errors = []
    ratios = []
    for case in path.cases():
        expected, plain_seconds = timed(case.plain, device, path.recorded, path.collective)
        found, seconds = timed(case.fast, device, path.recorded, path.collective)
        errors.append(relative_error(found, expected))
        ratios.append(seconds / plain_seconds)
    if max(errors) > path.tolerance:
        return TrialResult(f"its results differ by {max(errors):.1%}, and {path.tolerance:.1%} is allowed")
    return TrialResult("", statistics.geometric_mean(ratios), max(errors))


def run_once(path: FastPath, earlier: TrialResult) -> TrialResult:
    for case in path.cases():
        case.fast()
    return earlier


def worst(results: list[TrialResult]) -> TrialResult:
    return max(results, key=lambda result: (bool(result.fault), result.time_ratio))


def current_stream(device: torch.device) -> object:
    return torch.get_device_module(device).current_stream(device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_usable(device: torch.device) -> bool:
    """Whether the device still works. After an illegal access, every later call on a GPU fails too."""
    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False
