"""The parts of the GPU check for fast paths, their trials, and drafts. Each takes the device's name."""

import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import score_on_ranks
import shapes
import speculating
import tiny
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from engines import generate, set_draft_lengths

from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.fast_paths import Case, FastPath, Operation
from latentserve.workers.check import kernel_checks
from latentserve.workers.check.cases import Figures, Skipped, require
from latentserve.workers.check.results import WIDE, largest_error, open_rank, served_by
from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.executor.autotuning.autotuner import Autotuner, compare
from latentserve.workers.executor.autotuning.results import TrialResults
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.layers.mla import expansion
from latentserve.workers.protocol.messages import KernelChoice, Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.rank import Rank, RankContext

# R1's widths, with few layers, heads and experts.
NARROW_R1 = shapes.V3 | shapes.FP8 | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "vocab_size": 4096}
NARROW_R1 |= {"num_attention_heads": 16, "num_key_value_heads": 16, "n_routed_experts": 32}
NARROW_R1 |= {"moe_intermediate_size": 256, "intermediate_size": 2304}


def fp8_activations(device: str) -> Figures:
    """Triton's FP8 products and experts, through the trial that a start gives them."""
    gpu = require(device)
    chip = Chip.of(gpu) if device == "cuda" else Chip(2, 227 << 10, 90)
    if chip.capability < 89:
        raise Skipped("This GPU has no FP8 tensor cores.")
    kernels = TritonKernels(gpu, torch.bfloat16 if device == "cuda" else torch.float16, chip)
    gate_up, down = (kernel_checks.fp8_weights(kernels, 2, *shape)[0] for shape in [(256, 256), (256, 128)])
    x = kernel_checks.values(kernels, 1, 256)[0]
    picks, shares = kernel_checks.on(kernels, torch.tensor([[1]], dtype=torch.int32), torch.ones(1, 1))
    kernels.linear(x, kernel_checks.fp8_weights(kernels, 1, 200, 256)[0])
    kernels.moe(x, picks, shares, kernels.arrange_gated(gate_up), down)
    verdicts = {each.name: compare(*each.paths, gpu) for each in kernels.operations(8192 if device == "cuda" else 16)}
    assert verdicts and not any(verdict.fault for verdict in verdicts.values()), verdicts
    return {f"error, {name}": verdict.error for name, verdict in verdicts.items()}


def trials(device: str) -> Figures:
    """A whole start at R1's widths, with sparse attention and without. A path may be slower, and nothing worse."""
    gpu = require(device, gpu=True)
    options = Options(device=device, cache_tokens=4096, max_context=4096, max_num_seqs=4, speculate="off")
    figures = {}
    for config in (NARROW_R1, NARROW_R1 | shapes.INDEXED):
        source = shapes.RandomWeights(config, gpu)
        rank = Rank(RankContext(dist.HashStore(), device=device), options, source.model, lambda source=source: source)
        figures |= served_by(rank.facts.operations)
        rank.close()
    return figures


@triton.jit
def write_astray(x: tl.tensor) -> None:
    tl.store(x + (1 << 44), 1.0)


def start_with_a_wild_path(device: str, folder: str) -> str:
    gpu = torch.device(device)
    x = torch.ones(1, 1, device=gpu)
    path = FastPath("wild", "", lambda: [Case(lambda: write_astray[(1,)](x) and x, x.clone)], print, recorded=False)
    tuner = Autotuner(Rendezvous(dist.HashStore(), 0, 1), gpu, TrialResults(Path(folder), ""))
    try:
        tuner.choose([Operation("nothing", "plain", [path])])
    except StartupError as error:
        return str(error)
    return tuner.choices[0].kernel


def faulting_path(device: str) -> None:
    """A kernel that writes outside its memory ends one start. What is kept spares the next.

    Each start has its own process, since every call to the GPU fails after a fault, the one that ends a case too.
    """
    require(device, gpu=True)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        outcomes = [processes.submit(start_with_a_wild_path, device, scratch).result() for _ in range(2)]
    assert "faulted the GPU" in outcomes[0] and outcomes[1] == "plain", outcomes


def prefill_graphs(device: str) -> Figures:
    """Whatever their trial made of their speed."""
    require(device)
    errors = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in ["v3", "v3-fp8", "glm5", "qwen3"] if device == "cuda" else ["v3"]:
            folder = tiny.write(name, Path(scratch, name))
            rank = open_rank(folder, device, kernels="triton" if device == "cuda" else "reference")
            rank.runner.kernels.prefill_graph_sizes = TritonKernels.prefill_graph_sizes
            with torch.inference_mode():
                rank.runner.prefill_graphs = PrefillGraphs(rank.runner.decoder, rank.runner.cache, 256)
                rank.runner.prefill_graphs.capture()
            errors[name] = largest_error(rank, tiny.oracle(folder))
            assert errors[name] < 1e-3, errors
    return errors


def keys_in_parts(device: str) -> Figures:
    """A chunk whose context is expanded a part at a time."""
    require(device)
    tokens = random.Random(0).choices(range(tiny.VOCABULARY), k=250)
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(expansion, "MAX_EXPANDED_KEYS", 40):
        folder = tiny.write("v3", Path(scratch))
        runner = open_rank(folder, device, kernels="triton" if device == "cuda" else "reference").runner
        for start, end in [(0, 100), (100, 250)]:
            layout = BatchMetadata.of([Span(range(16), start, end - start)])
            found = runner.run(layout, torch.tensor(tokens[start:end], device=runner.kernels.device))
        assert len(runner.prepare_batch(layout).plans[0].expanded[0].parts) == 4
        with torch.inference_mode():
            error = float((found.cpu() - tiny.oracle(folder)(torch.tensor([tokens])).logits[0, -1:]).abs().max())
    assert error < 1e-3, error
    return {"largest error": error}


def speculation(device: str) -> Figures:
    """In float32, each drafter leaves the tokens as they are without it."""
    require(device)
    fields = [{"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}, {"frequency_penalty": 0.1}]
    likely = tuple((token, 6.0) for token in (20, 21, 22))  # So that n-grams have something to find.
    samplings = [Sampling(seed, 40, logit_bias=likely, **own) for seed, own in enumerate(fields)]
    submits = [Submit(Key(str(each.seed), 0, 0), [9, 8, 7, each.seed], each) for each in samplings]
    accepted = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = speculating.write_predicting("v3", Path(scratch, "served"))
        smaller = speculating.write_draft_model(folder, Path(scratch, "draft"))
        kernels = "triton" if device == "cuda" else "reference"
        expected = generate(open_rank(folder, device, kernels=kernels, speculate="off").engine, submits)
        for name, drafter in {"ngram": "ngram", "mtp": "mtp", "a draft model": str(smaller)}.items():
            engine = set_draft_lengths(open_rank(folder, device, kernels=kernels, speculate=drafter).engine)
            assert generate(engine, submits) == expected, name
            accepted[f"drafts that stood, {name}"] = engine.load().accepted_tokens
    assert all(accepted.values()), accepted
    return accepted


def memory_share(device: str) -> Figures:
    """With --gpu-memory-utilization 0.5, a rank takes nearly half of the GPU, and no more."""
    require(device, gpu=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny.write("v3", Path(scratch), **WIDE)
        limits = {"max_context": 256, "max_num_seqs": 8, "max_num_batched_tokens": 256}
        options = Options(str(folder), device=device, kernels="triton", gpu_memory_utilization=0.5, **limits)
        rank = Rank.load(RankContext(dist.HashStore(), device=device), options)
        share = torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1]
        rank.close()
    assert 0.4 < share <= 0.5, share
    return {"share of the GPU's memory": share}


def all_reduce(device: str) -> Figures:
    """Two ranks in bf16, where symmetric memory is tried beside NCCL."""
    require(device, gpu=True)
    if torch.cuda.device_count() < 2:
        raise Skipped("It needs two GPUs.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny.write("v3", Path(scratch, "model"), **WIDE)
        case = {"model": str(folder), "device": device, "dtype": "bfloat16", "script": "operations"}
        choices = score_on_ranks.run({"case": case}, 2, Path(scratch))["case"]
    return served_by(tuple(KernelChoice(*each) for each in choices if "all-reduce" in each[0]))
