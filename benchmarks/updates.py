"""How long a weight update from a folder takes, beside the time to read that folder's files."""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist
from models import lite4

from latentserve.workers.executor.cgroups import usable_cores
from latentserve.workers.protocol.startup import Options
from latentserve.workers.rank import Rank, RankContext, tune_collector

ROUNDS = 3
READ_BYTES = 16 << 20


def from_a_folder() -> dict[str, float]:
    """One rank in this process. The read and the update take turns, with the files in the page cache and without."""
    folder = lite4()
    files = sorted(folder.glob("*.safetensors"))
    options = Options(str(folder), speculate="off", cache_tokens=4096, training_api=True)
    rank = Rank.load(RankContext(dist.HashStore(), cores=usable_cores()), options)
    tune_collector()
    works = {"read": lambda: read(files), "update": lambda: update(rank, folder)}
    rows = {}
    for case, is_cold in {"from the page cache": False, "from the disk": True}.items():
        rounds = [{name: timed(work, files if is_cold else []) for name, work in works.items()} for _ in range(ROUNDS)]
        seconds = {name: statistics.median(each[name] for each in rounds) for name in works}
        rows |= {f"{case}: seconds to {name}": median for name, median in seconds.items()}
        rows[f"{case}: update / read"] = seconds["update"] / seconds["read"]
    return rows


def timed(work: Callable[[], None], evicted: list[Path]) -> float:
    for path in evicted:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def read(files: list[Path]) -> None:
    buffer = bytearray(READ_BYTES)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def update(rank: Rank, folder: Path) -> None:
    assert rank.trainer
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(rank.trainer.call, "load", str(folder))
        rank.engine.inbox.get()  # The call wakes the engine.
        rank.engine.move_pages()
    result.result()
