"""What the host does for a step, which a GPU would have to wait for."""

import gc
import random
import statistics
import time
from unittest import mock

import msgspec
import shapes
import torch
import torch.distributed as dist

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.workers.engine.engine import Engine
from latentserve.workers.protocol.messages import Key, Report, Sampling, Submit
from latentserve.workers.protocol.startup import Options
from latentserve.workers.rank import Rank, RankContext, tune_collector

SEQUENCES = 256
PROMPT = 500
# So small that what a device would do takes next to no time.
SPECK = {"num_hidden_layers": 1, "vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "kv_lora_rank": 16}
SPECK |= {"num_attention_heads": 1, "num_key_value_heads": 1}
SAMPLINGS = {"greedy": {"temperature": 0}, "with top-p": {"temperature": 0.7, "top_p": 0.95}}


def decode_step() -> dict[str, float]:
    """From planning a step of 256 decodes to its encoded report, with a graph whose replay does nothing."""
    engines = {name: busy_engine(fields) for name, fields in SAMPLINGS.items()}
    thresholds = gc.get_threshold()
    tune_collector()  # As a rank does when it begins to serve.
    rounds = [{name: milliseconds(engine) for name, engine in engines.items()} for _ in range(30)]  # The host drifts.
    gc.unfreeze()
    gc.set_threshold(*thresholds)
    return {f"ms, {name}": statistics.median(each[name] for each in rounds) for name in engines}


def busy_engine(fields: dict[str, float]) -> Engine:
    """As a GPU has it by default: steps overlap, and n-grams would draft if there were room."""
    source = shapes.RandomWeights(shapes.V2_LITE | SPECK, torch.device("cpu"))
    options = Options(cache_tokens=1 << 19, max_context=2048, max_num_batched_tokens=8192, speculate="ngram")
    with (
        mock.patch.object(CpuKernels, "graph_sizes", (SEQUENCES,)),
        mock.patch.object(CpuKernels, "record", lambda kernels, forward: lambda: None),
    ):
        engine = Rank(RankContext(dist.HashStore()), options, source.model, lambda: source).engine
    engine.overlap = True
    engine.executor.runner.kernels.threshold = lambda merit, weights, mass: merit[:, :1]  # This search is the device's.
    engine.executor.runner.graphs.logits = torch.randn_like(engine.executor.runner.graphs.logits)
    engine.scheduler.max_mixed_prefill = 8192
    prompts = [random.choices(range(8), k=PROMPT) for _ in range(SEQUENCES)]
    samplings = [Sampling(random.getrandbits(63), 1500, **fields) for _ in prompts]
    engine.handle([Submit(Key(f"{n:024}", 0, 0), prompts[n], samplings[n]) for n in range(SEQUENCES)])
    while len(engine.turn()) < SEQUENCES:
        continue
    return engine


def milliseconds(engine: Engine, steps: int = 32) -> float:
    """The mean, so that the steps that fill a page count."""
    start = time.perf_counter()
    for _ in range(steps):
        report = Report(engine.turn(), engine.load())
        msgspec.msgpack.encode(report)
    assert len(report.outputs) == SEQUENCES
    return 1e3 * (time.perf_counter() - start) / steps
