"""Adds and removes one rank's LoRA adapters. These calls run outside the engine's thread.

An adapter is added to every rank before rank 0 offers it, and rank 0 withdraws it before any rank removes it.
"""

import itertools
import tempfile
from pathlib import Path

from latentserve.workers.checkpoint.adapter_files import AdapterFiles
from latentserve.workers.engine.adapter_turns import AdapterTurns
from latentserve.workers.executor.adapters import Adapters
from latentserve.workers.protocol.startup import StartupError


class AdapterLoader:
    def __init__(self, adapters: Adapters, turns: AdapterTurns) -> None:
        self.adapters = adapters
        self.turns = turns
        self.numbers = itertools.count(1)

    def add(self, number: int, files: AdapterFiles) -> str | None:
        """Return the reason if the adapter cannot be applied. Ray would log an error that was raised."""
        with tempfile.TemporaryDirectory(prefix="latentserve-adapter-") as folder:
            try:
                files.write(Path(folder))
                self.adapters.add(number, Path(folder))
            except (StartupError, OSError) as error:
                return str(error).replace(f"{folder}/", "").replace(folder, "The adapter's folder")
        return None

    def remove(self, number: int) -> None:
        self.adapters.remove(number)

    def new_number(self) -> int:
        return next(self.numbers)

    def offered(self) -> set[str]:
        return set(self.turns.numbers)

    def offer(self, digest: str, number: int) -> None:
        self.turns.numbers[digest] = number

    def withdraw(self, digest: str) -> int | None:
        return self.turns.withdraw(digest)
