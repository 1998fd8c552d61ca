"""The parts of the GPU check that compare results. Each takes the device's name."""

import gc
import importlib.util
import random
import tempfile
from pathlib import Path
from unittest import mock

import score_on_ranks
import tiny
import torch
import torch.distributed as dist

from latentserve.kernels.choose import choose
from latentserve.kernels.types import AttentionShape
from latentserve.workers.check import kernel_checks
from latentserve.workers.check.random_weights import FORMATS
from latentserve.workers.distributed.collectives import Distributed
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.protocol.startup import Options
from latentserve.workers.rank import Rank, RankContext

# As wide as DeepSeek's attention, which FlashInfer takes.
FAMILIES = ["v3", "v2-lite", "v3-fp8", "v32", "glm5", "kimi-linear", "v4", "qwen3", "mistral"]
WIDE = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 8, "num_key_value_heads": 8}
SPLITS = {
    "tensor-parallel": {},
    "stages": {"pipeline_parallel": 2},
    "data-parallel": {"data_parallel_attention": True, "cache_tokens": 512},
}


class Skipped(Exception):
    """The message says what is missing."""


def require(device: str, gpu: bool = False, flashinfer: bool = False) -> torch.device:
    if (gpu or device == "cuda") and (device != "cuda" or not torch.cuda.is_available()):
        raise Skipped("There is no GPU.")
    if flashinfer and not importlib.util.find_spec("flashinfer"):
        raise Skipped("FlashInfer is not installed.")
    torch.manual_seed(0)
    return torch.device(device)


def ragged_batches() -> list[list[tuple[int, int]]]:
    rng = random.Random(0)
    sizes = [(1, 1), (37, 1), (9, 4), (5, 200)]
    return [[(rng.randint(1, most), rng.randint(0, 3000)) for _ in range(count)] for count, most in sizes]


def triton_kernels(device: str) -> None:
    for dtype in (torch.float32, torch.bfloat16) if device == "cuda" else [torch.float32]:
        kernels = choose("triton", require(device), dtype, 1)
        for check in kernel_checks.CHECKS:
            check(kernels)
    for heads, latent, rope in [(16, 512, 64), (9, 192, 192)] if device == "cuda" else []:
        kernel_checks.paged_attention(kernels, AttentionShape(heads, latent, rope, 16, 0.05), ragged_batches())
    for fp8 in (False, True) if device == "cuda" else []:
        shape = AttentionShape(16, 512, 64, 16, 0.05, fp8=fp8)
        kernel_checks.sparse_attention(kernels, shape, 2048, [(1, 9000), (40, 2060), (3, 100)])
    if device == "cuda":
        kernel_checks.delta_attention(kernels, heads=8, width=128, long=700)


def quantized_kernels(device: str) -> None:
    """Each check of each format compiles kernels of its own, so only two formats go through them all."""
    exact = choose("triton", require(device), torch.float32, 1)
    rounded = choose("triton", require(device), torch.bfloat16 if device == "cuda" else torch.float16, 1)
    for format in FORMATS.values():
        kernel_checks.quantized_layers(rounded, format)
        kernel_checks.quantized_lookups(rounded, format)
    for check in kernel_checks.QUANTIZED_CHECKS:
        check(exact, FORMATS["Q4_K"])
        check(rounded, FORMATS["Q4_K"])
        check(rounded, FORMATS["MXFP4"])


def open_rank(folder: Path, device: str, **options: str | int) -> Rank:
    gc.collect()  # Left to itself, it might free the last rank's graphs in the middle of a capture, and spoil that.
    limits = {"cache_tokens": 256, "max_context": 256, "max_num_seqs": 8, "max_num_batched_tokens": 256}
    return Rank.load(
        RankContext(dist.HashStore(), device=device), Options(str(folder), device=device, **limits, **options)
    )


def logits(device: str) -> dict[str, float]:
    """Float32 must match closely. In bf16, the mean error may be twice that of transformers' own bf16."""
    require(device)
    errors = {}
    with tempfile.TemporaryDirectory() as scratch:
        writable = [name for name in FAMILIES if name not in tiny.UNWRITABLE]
        for name in writable if device == "cuda" else ["v3-fp8", "mistral"]:
            folder = tiny.write(name, Path(scratch, name))
            errors[f"{name}, float32"] = largest_error(open_rank(folder, device, kernels="triton"), folder)
            assert errors[f"{name}, float32"] < 1e-3, errors
        if device == "cuda":
            folder = tiny.write("v3", Path(scratch, "wide"), **WIDE)
            rank, expected = open_rank(folder, device, dtype="bfloat16"), score_on_ranks.logits_of(tiny.oracle(folder))
            allowed = 2 * (score_on_ranks.logits_of(tiny.oracle(folder, torch.bfloat16)) - expected).abs().mean()
            for schedule, found in score_on_ranks.score_all(rank).items():
                error = errors[f"bf16 on {rank.facts.kernels}, {schedule}"] = float((found - expected).abs().mean())
                assert error < allowed, (errors, allowed)
    return errors


def largest_error(rank: Rank, folder: Path) -> float:
    expected = score_on_ranks.logits_of(tiny.oracle(folder))
    return max(float((found - expected).abs().max()) for found in score_on_ranks.score_all(rank).values())


def graphs(device: str) -> None:
    require(device)
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny.write("v3", Path(scratch), **WIDE, first_k_dense_replace=3)  # No routing for rounding to flip.
        if device == "cuda":
            same_as_eager(open_rank(folder, device, dtype="bfloat16"))
            same_as_eager(open_rank(tiny.write("glm5", Path(scratch, "sparse")), device, kernels="triton"))
        folder = tiny.write("v3", Path(scratch))
        rank = open_rank(folder, device, kernels="triton")
        same_as_transformers(rank, folder)
        same_as_eager(rank)


def cut_graphs(device: str) -> None:
    """They are cut around the host's work. In 4 bits they also hold a quantized embedding and quantized products."""
    require(device)
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny.write("v3", Path(scratch))
        same_as_transformers(open_rank(folder, device, kernels="triton", cpu_experts="all"), folder)
        same_as_eager(open_rank(folder, device, kernels="triton", cpu_experts=1, quantization="int4"))


def same_as_transformers(rank: Rank, folder: Path) -> None:
    """Three sequences decode their last tokens in the buffers of four."""
    runner = rank.runner
    sequences = [[9, 8, 7], [5], [20, 21]]
    prefill = BatchMetadata.of([Span([2], 0, 1, logit_rows=0), Span([0], 0, 2, logit_rows=0)])
    runner.run(prefill, torch.tensor([20, 9, 8], device=runner.kernels.device))
    decode = BatchMetadata.of([Span([page], len(tokens) - 1, 1) for page, tokens in enumerate(sequences)])
    assert runner.graphs.can_run(decode) and decode.tokens not in runner.graphs.sizes
    found = runner.run(decode, torch.tensor([tokens[-1] for tokens in sequences], device=runner.kernels.device))
    oracle = tiny.oracle(folder)
    with torch.inference_mode():
        expected = torch.stack([oracle(torch.tensor([tokens])).logits[0, -1] for tokens in sequences])
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3, rtol=0)


def same_as_eager(rank: Rank) -> None:
    """Padded decode, with drafts and without, gives eager's logits and cache, and writes only its own rows."""
    runner, spans = rank.runner, [Span([0, 7], 20, 1), Span([3], 0, 1), Span([*range(8, 16), 1, 2], 150, 1)]
    replayed, before = runner.graphs, torch.randn_like(runner.cache.buffers["kv"].rows)
    # The smaller batch comes last, when rows of the larger ones linger in the buffers.
    batches = [[*spans, Span([4], 9, 1), Span([5], 3, 1)], [*spans, Span([4, 5], 14, 4, logit_rows=4)], spans]
    for layout in map(BatchMetadata.of, batches):
        assert replayed.can_run(layout) and layout.tokens not in replayed.sizes
        ids, results = torch.arange(5, 5 + layout.tokens, device=before.device), []
        for runner.graphs in (None, replayed):  # The graphs go back last, for `Rank.close` to find.
            runner.cache.buffers["kv"].rows.copy_(before)
            results.append(
                (runner.run(layout, ids).cpu().clone(), runner.cache.buffers["kv"].rows.cpu().float().clone())
            )
        for expected, found in zip(*results, strict=True):
            kernel_checks.close(runner.kernels, found, expected)
        written = (results[1][1] != before.cpu()).any(0).any(-1).flatten().nonzero().flatten()
        assert written.tolist() == sorted(layout.slots.tolist())


def two_ranks(device: str) -> dict[str, float]:
    """Each way to split, over NCCL with two GPUs. With one, the ranks share it over gloo."""
    require(device)
    backend = "NCCL" if torch.cuda.device_count() > 1 else "gloo"
    errors = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny.write("v3", Path(scratch, "model"))
        expected = score_on_ranks.logits_of(tiny.oracle(folder))
        case = {"model": str(folder), "device": device, "kernels": "triton" if device == "cuda" else "reference"}
        results = score_on_ranks.run({name: case | split for name, split in SPLITS.items()}, 2, Path(scratch))
    for name, found in results.items():
        errors[f"largest error over {backend}, {name}"] = max(float((x - expected).abs().max()) for x in found.values())
    assert max(errors.values()) < 1e-3, errors
    return errors


def nccl_in_a_graph(device: str) -> None:
    """A group of one still goes through NCCL's calls, and through their capture: in whole graphs, then in cut ones."""
    require(device, gpu=True)
    with tempfile.TemporaryDirectory() as scratch, mock.patch("latentserve.workers.rank.connect") as connect:
        connect.side_effect = lambda *_: Distributed(dist.HashStore(), 0, 1, "nccl", 30)
        folder = tiny.write("v3", Path(scratch))
        for cpu_experts in (0, 1):
            rank = open_rank(folder, device, kernels="triton", cpu_experts=cpu_experts)
            same_as_eager(rank)
            rank.close()
