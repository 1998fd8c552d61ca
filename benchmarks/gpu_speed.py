"""The parts of the GPU check that time whole models. Each takes the device's name."""

import dataclasses
import os
import random
import time
from pathlib import Path

import shapes
import torch
import torch.distributed as dist
import transformers

from latentserve.kernels.choose import choose
from latentserve.workers.check.cases import require
from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.engine.engine import Engine
from latentserve.workers.executor.autotuning.autotuner import Autotuner
from latentserve.workers.executor.autotuning.results import TrialResults
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.runner import Runner
from latentserve.workers.executor.startup import choose_kernels
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.planning.capacity import Footprint
from latentserve.workers.protocol.messages import KernelChoice, Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options
from latentserve.workers.rank import Rank, RankContext

PROMPT, STEPS, BATCHES = 128, 32, (1, 64)
V2_LITE_BYTES = 4.9e9  # Of weights that one token reads.
H100_FP8_TFLOPS = 1979  # NVIDIA's figure for the SXM part, without sparsity.


def v2_lite(device: str) -> dict[str, float]:
    figures = decode_rates(shapes.RandomWeights(shapes.V2_LITE, require(device, gpu=True)), device)
    return figures | {"V2-Lite GB/s": figures["tokens/s, batch 1"] * V2_LITE_BYTES / 1e9}


def v2_lite_in_4_bits(device: str) -> dict[str, float]:
    source = shapes.RandomWeights(shapes.V2_LITE, require(device, gpu=True), shapes.FOUR_BITS)
    return {f"4-bit {name}": rate for name, rate in decode_rates(source, device).items()}


def decode_rates(source: shapes.RandomWeights, device: str) -> dict[str, float]:
    options = Options(device=device, cache_tokens=1 << 15, max_context=4096, max_num_seqs=64)
    engine = Rank(RankContext(dist.HashStore(), device=device), options, source.model, lambda: source).engine
    return {f"tokens/s, batch {batch}": decode_rate(engine, batch) for batch in BATCHES}


def cpu_experts(device: str) -> dict[str, float]:
    """Two MoE layers on the host. Random tokens pick all experts alike, which is the cache's worst case."""
    require(device, gpu=True)
    config = shapes.V2_LITE | {"num_hidden_layers": 3, "vocab_size": 8192}
    source = shapes.RandomWeights(config, torch.device("cpu"), shapes.FOUR_BITS)
    options = Options(device=device, kernels="triton", cpu_experts="all", cache_tokens=4096, max_num_seqs=1)
    options = dataclasses.replace(options, max_context=4096, max_num_batched_tokens=4096, speculate="off")
    tenth = Footprint.of(source.model, options, 0, 1).host_bytes / 10
    context = RankContext(dist.HashStore(), device=device, cores=len(os.sched_getaffinity(0)))
    rank = Rank(context, dataclasses.replace(options, expert_cache_gb=tenth / 1e9), source.model, lambda: source)
    runner, cpu = rank.runner, rank.runner.decoder.cpu_experts
    runner.decoder.keeps_every_state = True  # Otherwise the last layer would compute one token of a prompt.
    prefill, decode = (BatchMetadata.of([Span(range(256), *span)]) for span in [(0, 4096), (PROMPT, 1)])
    steps_a_second(runner, decode, 8 * STEPS)  # This fills the cache.
    figures = {"cached decode steps/s": steps_a_second(runner, decode, 8 * STEPS)}
    if cpu.stream:  # Otherwise the start found the CPU faster.
        figures["streaming threshold"] = cpu.stream.threshold
        figures["streamed prefill tokens/s"] = prefill.tokens * steps_a_second(runner, prefill, 2)
    runner.free_graphs()
    cpu.stream = cpu.cache = None
    runner.capture(1)
    figures["CPU decode steps/s"] = steps_a_second(runner, decode, 8 * STEPS)
    return figures | {"CPU prefill tokens/s": prefill.tokens * steps_a_second(runner, prefill, 1)}


def r1_share(device: str) -> dict[str, float]:
    """The first of 16 ranks' share in FP8, with no other rank to wait for."""
    gpu = require(device, gpu=True)
    source, options = shapes.RandomWeights(shapes.V3 | shapes.FP8, gpu), Options(device=device)
    decoder, choices = proven_decoder(source, 16)
    runner = Runner(decoder, 512)
    runner.capture(1)
    footprint = Footprint.of(source.model, options, 0, 16)
    rate = steps_a_second(runner, BatchMetadata.of([Span(range(256), PROMPT, 1)]), STEPS)
    prefill = BatchMetadata.of([Span(range(first, first + 256), 0, 4096) for first in (0, 256)])
    tokens = prefill.tokens * steps_a_second(runner, prefill, 3)
    # Only the weights' products count. The embedding does none, and the head only a prompt's last token's.
    parameters = footprint.active_parameters - 2 * source.model.vocabulary.size * source.model.hidden / 16
    return {
        "R1 rank steps/s": rate,
        "R1 rank GB/s": rate * footprint.active_bytes / 1e9,
        "R1 rank prefill tokens/s": tokens,
        "R1 rank prefill TFLOP/s": 2 * parameters * tokens / 1e12,
        "an H100's FP8 TFLOP/s": H100_FP8_TFLOPS,
    } | {f"{choice.operation}: {choice.kernel}": 1 for choice in choices}


def proven_decoder(source: shapes.RandomWeights, ranks: int) -> tuple[Decoder, list[KernelChoice]]:
    """The first rank's, once its fast paths have been tried."""
    gpu = source.device
    kernels = choose("auto", gpu, torch.bfloat16, 1)
    decoder = shapes.loaded_decoder(source, kernels, shapes.OneOfMany(0, ranks), 4096)
    tuner = Autotuner(Rendezvous(dist.HashStore(), 0, 1), gpu, TrialResults(Path("results"), ""))
    choose_kernels(tuner, Options(device=gpu.type), decoder, None)
    return decoder, tuner.choices


def steps_a_second(runner: Runner, layout: BatchMetadata, steps: int) -> float:
    ids = torch.randint(8000, (steps, layout.tokens), device=runner.kernels.device)  # Among this rank's rows.
    for timed in (ids[:2], ids):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for own in timed:
            runner.run(layout, own)
        torch.cuda.synchronize()
    return steps / (time.perf_counter() - start)


def decode_rate(engine: Engine, batch: int) -> float:
    prompts = [random.choices(range(30000), k=PROMPT) for _ in range(batch)]
    engine.handle([Submit(Key(str(n), 0, 0), prompt, Sampling(n, 2 * STEPS)) for n, prompt in enumerate(prompts)])
    for _ in range(8):
        engine.step()
    start = time.perf_counter()
    tokens = sum(len(engine.step()) for _ in range(STEPS))
    elapsed = time.perf_counter() - start
    while engine.busy:
        engine.step()
    return tokens / elapsed


def v2_lite_in_transformers(device: str) -> dict[str, float]:
    with require(device, gpu=True):
        config = transformers.DeepseekV2Config.from_dict(shapes.V2_LITE)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.get_input_embeddings().weight.data.normal_()

    def rate(batch: int) -> float:
        times: list[float] = []

        def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            torch.cuda.synchronize()
            times.append(time.perf_counter())
            return scores

        ids, lengths = torch.randint(30000, (batch, PROMPT), device=device), {"min_new_tokens": STEPS}
        model.generate(ids, do_sample=True, top_k=0, logits_processor=[note], max_new_tokens=STEPS, **lengths)
        return batch * (len(times) - 9) / (times[-1] - times[8])

    return {f"transformers tokens/s, batch {batch}": rate(batch) for batch in BATCHES}
