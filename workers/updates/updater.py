"""What each rank does for a trainer's call. All ranks make the same calls, and end each with the same result."""

import itertools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from latentserve.workers.checkpoint.load import is_gguf_model, quantizing
from latentserve.workers.checkpoint.tower_reader import read_tower
from latentserve.workers.executor.context import RankContext
from latentserve.workers.executor.runner import Runner
from latentserve.workers.models.source import Source
from latentserve.workers.protocol.heap import trim_memory
from latentserve.workers.protocol.messages import Refusal
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.updates.in_place import InPlace
from latentserve.workers.updates.receiver import Receiver
from latentserve.workers.updates.sleep import FreedGraphs, Released, cache_tensors
from latentserve.workers.updates.versions import Version

if TYPE_CHECKING:
    from latentserve.workers.vision.tower import Tower

WEIGHTS, CACHE = "weights", "kv_cache"  # vLLM's tags.
T = TypeVar("T")
log = logging.getLogger(__name__)


class Updater:
    """A refusal is "invalid" if the old weights are whole, and "failed" if the group now needs new ones."""

    def __init__(
        self, context: RankContext, options: Options, runner: Runner, weights: InPlace, path: Path, threads: int,
        on_load: Callable[[Source], None], tower: "Tower | None" = None,
    ) -> None:  # fmt: skip
        """`path` is what the rank started with. `on_load` is told of each source that the weights come from."""
        self.ranks = context.rendezvous
        self.options = options
        self.runner = runner
        self.weights = weights
        self.threads = threads
        self.on_load = on_load
        self.tower = tower
        self.first = self.version = None if is_gguf_model(path) else self._open(path)
        self.in_tower = self.first  # The version that the tower holds, or None after a failure.
        self.receiver = Receiver(context, weights.specs, keeps_all=bool(options.quantization), has_tower=bool(tower))
        self.stale: set[int] = set()  # The parts that do not hold `version`.
        self.is_whole = True  # Whether no rank has such a part.
        self.asleep: dict[str, Released | None] = {}  # By tag. The ranks have the same tags, even after a failure.
        self.graphs: FreedGraphs | None = None
        self.meetings = itertools.count()

    @property
    def can_serve(self) -> bool:
        return self.is_whole and not self.asleep and not self.graphs

    def meet(self) -> None:
        """Wait for every rank to begin the call, so that the next one's arguments cannot replace this one's."""
        self._gather("")

    def join(self, info: dict[str, Any]) -> None:
        self._together(lambda: self.receiver.join(info))

    def leave(self) -> None:
        self._together(self.receiver.leave)

    def begin(self) -> None:
        self._together(self.receiver.begin)

    def receive(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> None:
        try:
            self._together(lambda: self.receiver.receive(self.version, names, dtypes, shapes))
            self._current()
        except Refusal:
            self.receiver.tensors, self.receiver.of_tower, self.receiver.is_broken = {}, {}, True
            raise

    def finish(self) -> None:
        if self.receiver.is_broken:
            raise Refusal("A part of this update was refused or lost; start the update again.", "invalid")
        tensors, self.receiver.tensors = self.receiver.tensors, {}
        of_tower, self.receiver.of_tower = self.receiver.of_tower, {}
        self._change_to(self._current().with_tensors(tensors, of_tower), self.weights.parts_with(tensors))

    def load(self, folder: str | None) -> tuple[str, list[int]]:
        """Load a whole checkpoint, or else the first again.

        Return a fingerprint of samples of its files, and their modification times, since samples can miss a change.
        """
        served = self._current()

        def read() -> tuple[Version, str]:
            assert self.first
            version = self._open(Path(folder).expanduser()) if folder else self.first
            if not version.tower_saved:  # A folder with the text model alone leaves the tower as it is.
                version.tower_saved, version.tower_received = served.tower_saved, served.tower_received
            version.check_same_model(served)
            return version, version.fingerprint(False, bool) if folder else ""

        version, fingerprint = self._together(read)
        if len(set(self._gather(fingerprint))) > 1:
            raise Refusal(f"The ranks have read different files in {folder}; give every node the same ones.", "invalid")
        self._change_to(version, self.weights.parts)
        return fingerprint, [mtime for stamps in self._gather(version.stamps) for _, mtime in stamps]

    def sleep(self, level: int) -> None:
        """Free the cache. Level 1 moves the weights to host memory, and level 2 discards them."""
        if level == 2:
            self._current()
            self.stale, self.is_whole = set(self.weights.parts), False
        self._together(lambda: self._release(level), "failed")

    def wake(self, tags: list[str] | None = None) -> None:
        """Once all is awake, the parts that no update has replaced since a sleep at level 2 are loaded again."""
        tags = tags or [WEIGHTS, CACHE]
        if not self.is_whole and self.asleep.keys() <= set(tags):  # A refusal must leave the tags asleep.
            self._together(lambda: self._check(self._current(), self.stale))
        self._restore(tags)
        if self.asleep:
            return
        if not self.is_whole:
            self._change_to(self._current(), set())
        if self.graphs:
            with self.runner.decoder.ranks.without_deadline():
                self._together(self.graphs.restore, "failed")
            self.graphs = None

    def _open(self, folder: Path) -> Version:
        version = Version(folder)
        version.tower_saved = read_tower(folder) if self.tower else {}
        return version

    def _current(self) -> Version:
        if not self.version:
            raise Refusal("The weights of a GGUF file cannot be updated or discarded; serve safetensors.", "invalid")
        return self.version

    def _change_to(self, version: Version, parts: set[int]) -> None:
        """Write these parts and any stale ones. If any rank fails, all go back to the version that served."""
        parts = parts | self.stale
        self._together(lambda: self._check(version, parts))
        self._restore([WEIGHTS])
        self.stale, self.is_whole = parts, False
        try:
            self._together(lambda: self._write(version))
        except Refusal as refusal:
            self._together(lambda: self._write(self._current()), "failed", f"{refusal.args[0]} Going back failed too: ")
            self.stale, self.is_whole = set(), True
            raise
        self.version, self.stale, self.is_whole = version, set(), True
        trim_memory()

    def _check(self, version: Version, parts: set[int]) -> None:
        if self.weights.parts_with(self.weights.specs.keys() - version.received.keys()) & parts:
            version.check_files()

    def _write(self, version: Version) -> None:
        source, serving_threads = quantizing(version, self.options), torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            self._check(version, self.stale)
            self.weights.load(source, self.stale)
            self._write_tower(version)
            self.on_load(source)
            self._check(version, self.stale)  # The files may have been written to meanwhile.
        finally:
            torch.set_num_threads(serving_threads)

    def _write_tower(self, version: Version) -> None:
        held, self.in_tower = self.in_tower, None
        is_held = held and held.tower_saved is version.tower_saved and held.tower_received is version.tower_received
        if self.tower and not is_held:
            self.tower.update(version.tower_saved, version.tower_received)
        self.in_tower = version

    def _release(self, level: int) -> None:
        runners = self.runner.runners
        if self.runner.kernels.device.type != "cpu" and not self.graphs:
            self.graphs = FreedGraphs(runners)
        self.asleep = {CACHE: None, WEIGHTS: None} | self.asleep
        if not self.asleep[CACHE]:
            experts = self.runner.decoder.cpu_experts
            spare = [tensor for runner in runners for tensor in runner.kernels.idle_memory()]
            if experts:
                spare += experts.drop_copies() + experts.kernels.idle_memory()
            self.asleep[CACHE] = Released(cache_tensors(runners) + spare, keep=False)
        if not (weights := self.asleep[WEIGHTS]):
            self.asleep[WEIGHTS] = Released(self.weights.matrices(), keep=level == 1)
        elif level == 2:
            weights.discard()
        trim_memory()

    def _restore(self, tags: list[str]) -> None:
        for tag in tags:
            if tag in self.asleep:
                self._together(released.restore if (released := self.asleep[tag]) else bool)
                del self.asleep[tag]

    def _together(self, work: Callable[[], T], finish: str = "invalid", opening: str = "") -> T:
        """Do the work, and wait until every rank has. If it failed on any, raise the first one's reason on all."""
        problem = ""
        try:
            result = work()
        except StartupError as error:
            problem = str(error)
        except Exception as error:
            log.exception("A trainer's call failed.")
            problem = f"Rank {self.ranks.rank} failed ({type(error).__name__}: {' '.join(str(error).split())[:300]})."
        if problems := list(filter(None, self._gather(problem))):
            raise Refusal(opening + problems[0], finish)
        return result

    def _gather(self, value: T) -> list[T]:
        number = next(self.meetings)
        values = self.ranks.all_gather(f"update {number}", json.dumps(value))
        self.ranks.store.delete_key(f"update {number - 1}/{self.ranks.rank}")  # Every rank has read that by now.
        return list(map(json.loads, values))
