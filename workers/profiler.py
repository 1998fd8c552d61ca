"""Records a torch profile of one rank. It runs beside the engine's thread, so the engine knows nothing of it."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


class Profiler:
    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "profiler")  # torch stops a profile only in the thread that started it.
        self.running: tuple[Any, Path] | None = None

    def start(self, folder: str, name: str, use_gzip: bool = True, **options: bool) -> None:
        """`options` are those of `torch.profiler.profile`. A profile that is already running goes on."""
        path = Path(folder, f"{name}.{time.time_ns()}.pt.trace.json{'.gz' if use_gzip else ''}")
        self.thread.submit(self._start, path, options).result()

    def stop(self) -> str | None:
        """Write the trace and return its path, if a profile is running. The engine pauses while torch collects it."""
        return self.thread.submit(self._stop).result()

    def _start(self, path: Path, options: dict[str, Any]) -> None:
        from torch._C._profiler import _ExperimentalConfig
        from torch.profiler import profile

        if self.running:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()  # A folder that cannot be written fails now, before anything is recorded.
        path.unlink()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Kineto would announce each start and stop on stderr.
        profiler = profile(experimental_config=_ExperimentalConfig(profile_all_threads=True), **options)
        profiler.start()
        self.running = profiler, path

    def _stop(self) -> str | None:
        if not self.running:
            return None
        profiler, path = self.running
        self.running = None
        profiler.stop()
        profiler.export_chrome_trace(str(path))
        return str(path)
