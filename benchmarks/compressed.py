"""How a decode slows with its context, in two layers of DeepSeek V4-Flash with random weights and a random cache."""

import os
from collections.abc import Callable

import shapes
import torch
from sparse import milliseconds

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.workers.check.random_weights import FORMATS
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.runner import Runner
from latentserve.workers.kv_cache.pages import pages_for

SHORT, LONG = 4096, 131072
# transformers' defaults are V4-Flash's. Without a head, and in 4 bits, attention has its greatest share of the time.
CONFIG = {
    "model_type": "deepseek_v4", "num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 0,
    "n_routed_experts": 8, "vocab_size": 16, "num_nextn_predict_layers": 0, "dtype": "bfloat16",
}  # fmt: skip


@torch.inference_mode()
def by_context() -> dict[str, float]:
    kernels = CpuKernels(torch.bfloat16, len(os.sched_getaffinity(0)))
    source = shapes.RandomWeights(CONFIG, kernels.device, {"layers": FORMATS["Q4_K"]})
    runner = Runner(shapes.loaded_decoder(source, kernels, Collectives(), LONG), pages_for(LONG))
    for store in runner.stores.values():
        for buffer in store.buffers.values():
            buffer.rows.normal_()
    torch.set_num_threads(1)
    runner.capture(max_sequences=1)
    short, long = milliseconds(decode(runner, SHORT), decode(runner, LONG))
    return {f"decode at {SHORT:,}, ms": short, f"decode at {LONG:,}, ms": long, "ratio": long / short}


def decode(runner: Runner, context: int) -> Callable[[], object]:
    metadata = BatchMetadata.of([Span(torch.randperm(pages_for(LONG)).tolist(), context - 1, 1, state=0)])
    return lambda: runner.run(metadata, torch.zeros(1, dtype=torch.int64))
