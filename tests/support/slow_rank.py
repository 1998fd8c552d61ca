"""Run by test_slow_start.py as one of two ranks. Rank 1 stops, wherever it might compile, for over the deadline."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.workers import rank
from latentserve.workers.executor import context as seats
from latentserve.workers.executor import progress, startup
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.runner import Runner
from latentserve.workers.executor.warmup import warm_up
from latentserve.workers.protocol.startup import Options

DEADLINE = 4.0


def compiling(function):
    """The first call waits for a compiler that works for a moment, and then for the deadline to pass."""
    calls = []

    def slowly(*arguments):
        if not calls:
            subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"], check=True)
            time.sleep(DEADLINE)
        calls.append(arguments)
        return function(*arguments)

    return slowly


def warming_as_a_gpu_does(cache_size):
    def warm(decoder, *rest):
        warm_up(Runner(decoder, 1), 2, 16)
        return cache_size(decoder, *rest)

    return warm


def start(store, number, options):
    news = []
    seat = rank.RankContext(store, number, 2, deadline=DEADLINE)
    return rank.Rank.load(seat, options, lambda **fields: news.append(fields)), news


def step_alone(started):
    """Rank 1 never joins this decode."""
    try:
        started.runner.run(BatchMetadata.of([Span([0], 0, 1)]), torch.tensor([5]))
    except RuntimeError as error:
        return str(error)


if __name__ == "__main__":
    model, folder, number = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    store, results = dist.FileStore(str(folder / "store"), 2), {}
    progress.INTERVAL = 0.1
    cache_size = startup.cache_size
    for kernels in ("cpu", "reference"):
        startup.cache_size = cache_size if kernels == "cpu" else warming_as_a_gpu_does(cache_size)
        if number and kernels == "cpu":
            seats.choose = compiling(seats.choose)
            CpuKernels.record = compiling(CpuKernels.record)
        elif number:
            seats.Kernels.norm = compiling(seats.Kernels.norm)
        options = Options(model, kernels=kernels, max_context=32, max_num_seqs=2)
        started, news = start(dist.PrefixStore(kernels, store), number, options)
        results[kernels] = {"news": news, "late": None if number else step_alone(started)}
        seats.Rendezvous(store, number, 2).barrier(kernels)
        started.close()
    (folder / f"{number}.json").write_text(json.dumps(results))
