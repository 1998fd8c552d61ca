"""What reproducible replies, the default on the CPU kernels, cost against --no-deterministic."""

import random
import time

import torch.distributed as dist
from models import lite4

from latentserve.workers.engine.engine import Engine
from latentserve.workers.executor.cgroups import usable_cores
from latentserve.workers.protocol.messages import Abort, Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options
from latentserve.workers.rank import Rank, RankContext

STEPS = 16
CASES = {"1 stream at 512 tokens": (1, 512), "1 stream at 4,096 tokens": (1, 4096), "16 streams at 64 tokens": (16, 64)}


def against_the_default() -> dict[str, float]:
    """Two engines in this process take turns on `lite4`. Each figure is the default's speed over the other's."""
    engines = [open_engine(deterministic) for deterministic in (False, None)]
    rows = {}
    for case, (streams, length) in CASES.items():
        fastest, default = (seconds_for(engine, streams, length) for engine in engines)
        for phase in default:
            rows[f"{phase}, {case}"] = fastest[phase] / default[phase]
    return rows


def open_engine(deterministic: bool | None) -> Engine:
    options = Options(str(lite4()), speculate="off", cache_tokens=8192, max_num_seqs=16, deterministic=deterministic)
    return Rank.load(RankContext(dist.HashStore(), cores=usable_cores()), options).engine


def seconds_for(engine: Engine, streams: int, length: int) -> dict[str, float]:
    prompts = [random.Random(length + number).choices(range(40000), k=length) for number in range(streams)]
    submits = [Submit(Key(f"{length}-{n}", 0, 0), prompt, Sampling(n, 1000)) for n, prompt in enumerate(prompts)]
    engine.handle(list(submits))
    began = time.perf_counter()
    opened = 0
    while opened < streams:
        opened += sum(output.opening is not None for output in engine.turn())
    prefill = time.perf_counter() - began
    steps = []
    for _ in range(STEPS):
        began = time.perf_counter()
        engine.turn()
        steps.append(time.perf_counter() - began)
    engine.handle([Abort(submit.key) for submit in submits])
    return {"prefill": prefill, "decode": sorted(steps)[STEPS // 2]}
