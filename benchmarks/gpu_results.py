"""The parts of the GPU check that compare results. Each takes the device's name."""

import functools
import tempfile
from pathlib import Path
from unittest import mock

import score_on_ranks
import tiny
import torch
import torch.distributed as dist

from latentserve.workers.check import kernel_checks, results
from latentserve.workers.check.cases import Cases, require
from latentserve.workers.check.results import WIDE, open_rank
from latentserve.workers.check.scoring import SCHEDULES, logits_of, score
from latentserve.workers.distributed.collectives import Distributed
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.rank import Rank

MORE_FAMILIES = ["v2-lite", "v3-fp8", "glm5", "glm5-next", "qwen3", "mistral"]
SPLITS = {
    "tensor-parallel": {},
    "stages": {"pipeline_parallel": 2},
    "data-parallel": {"data_parallel_attention": True, "cache_tokens": 512},
}


def logits(device: str) -> Cases:
    """The installed check's models, and more families and formats."""
    if device == "cuda":  # In Triton's interpreter a model takes minutes, so a rehearsal has only two.
        yield from results.logits(device)
        yield "v3, bfloat16, with fast paths", functools.partial(results.in_bfloat16, device, "auto")
    for name in MORE_FAMILIES if device == "cuda" else ["v3-fp8", "mistral"]:
        if name not in tiny.UNWRITABLE:
            yield f"{name}, float32", functools.partial(results.in_float32, device, name, tiny.write, tiny.oracle)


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


def expert_copies(device: str) -> None:
    """Long chunks stream. Short ones and decodes fill the expert cache, while the graphs stay."""
    require(device)
    on_host = {"kernels": "triton" if device == "cuda" else "reference", "cpu_experts": "all"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny.write("v3", Path(scratch))
        for quantization in (None, "int4"):
            options = on_host | {"quantization": quantization}
            plain = open_rank(folder, device, expert_streaming_threshold=0, expert_cache_gb=0, **options)
            expected = score(plain, SCHEDULES["prefill"]) if quantization else logits_of(tiny.oracle(folder))
            del plain
            rank = open_rank(folder, device, expert_streaming_threshold=64, expert_cache_gb=0.01, **options)
            for schedule in [*SCHEDULES.values(), SCHEDULES["decode"]]:
                torch.testing.assert_close(score(rank, schedule), expected, atol=results.FLOAT32_ERROR, rtol=0)
            cpu = rank.runner.decoder.cpu_experts
            assert cpu.stream and any((layer.slot_of >= 0).any() for layer in cpu.cache.layers.values())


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
        ids, outcomes = torch.arange(5, 5 + layout.tokens, device=before.device), []
        for runner.graphs in (None, replayed):  # The graphs go back last, for `Rank.close` to find.
            runner.cache.buffers["kv"].rows.copy_(before)
            outcomes.append(
                (runner.run(layout, ids).cpu().clone(), runner.cache.buffers["kv"].rows.cpu().float().clone())
            )
        for expected, found in zip(*outcomes, strict=True):
            kernel_checks.close(runner.kernels, found, expected)
        written = (outcomes[1][1] != before.cpu()).any(0).any(-1).flatten().nonzero().flatten()
        assert written.tolist() == sorted(layout.slots.tolist())


def two_ranks(device: str) -> dict[str, float]:
    """Each way to split, over NCCL with two GPUs. With one, the ranks share it over gloo."""
    require(device)
    backend = "NCCL" if torch.cuda.device_count() > 1 else "gloo"
    errors = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny.write("v3", Path(scratch, "model"))
        expected = logits_of(tiny.oracle(folder))
        case = {"model": str(folder), "device": device, "kernels": "triton" if device == "cuda" else "reference"}
        scores = score_on_ranks.run({name: case | split for name, split in SPLITS.items()}, 2, Path(scratch))
    for name, found in scores.items():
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
