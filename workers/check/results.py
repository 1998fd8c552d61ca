"""The parts that compare kernels with the reference, and small models with transformers."""

import contextlib
import functools
import gc
import importlib.util
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from latentserve.kernels.choose import choose
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import AttentionShape, KernelsUnavailable
from latentserve.workers.check import codec_checks, fp4_checks, kernel_checks, small_models
from latentserve.workers.check.cases import Cases, Figures, Skipped, backend_for, require
from latentserve.workers.check.random_weights import FORMATS
from latentserve.workers.check.scoring import SCHEDULES, SEQUENCES, logits_of, score
from latentserve.workers.protocol.messages import KernelChoice, Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options
from latentserve.workers.rank import Rank, RankContext

FLOAT32_ERROR = 1e-3  # The most by which a logit may differ from transformers'.
# As wide as DeepSeek's attention, which FlashInfer takes.
WIDE = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 8, "num_key_value_heads": 8}
COMMONEST = ("Q4_K", "MXFP4", "NVFP4")
Write = Callable[..., Path]  # Takes a small model's name, a folder, and changes to its config.


def ragged_batches() -> list[list[tuple[int, int]]]:
    rng = random.Random(0)
    sizes = [(1, 1), (37, 1), (9, 4), (5, 200)]
    return [[(rng.randint(1, most), rng.randint(0, 3000)) for _ in range(count)] for count, most in sizes]


@functools.cache
def open_kernels(device: str, dtype: str) -> Kernels:
    return choose(backend_for(device), require(device), getattr(torch, dtype), 2)


def is_interpreted(device: str) -> bool:
    return device == "cpu" and backend_for(device) == "triton"


def kernels(device: str) -> Cases:
    """The dtype that models are served in comes first, in case the time runs out."""
    for dtype in ["float32"] if is_interpreted(device) else ["bfloat16", "float32"]:
        own = open_kernels(device, dtype)
        yield from ((f"{check.__name__}, {dtype}", partial(check, own)) for check in kernel_checks.CHECKS)
        if dtype == "bfloat16":
            yield from at_full_size(own)


def at_full_size(own: Kernels) -> Cases:
    """The other checks are small enough for Triton's interpreter, and these have published models' shapes."""
    for heads, latent, rope in [(16, 512, 64), (9, 192, 192)]:
        shape = AttentionShape(heads, latent, rope, 16, 0.05)
        yield (
            f"paged_attention, {latent}+{rope}",
            partial(kernel_checks.paged_attention, own, shape, ragged_batches()),
        )
    for fp8 in (False, True):
        shape, counts = AttentionShape(16, 512, 64, 16, 0.05, fp8=fp8), [(1, 9000), (40, 2060), (3, 100)]
        name = f"sparse_attention, 2,048 rows{' in FP8' if fp8 else ''}"
        yield name, partial(kernel_checks.sparse_attention, own, shape, 2048, counts)
    yield "delta_attention, heads of 128", partial(kernel_checks.delta_attention, own, heads=8, width=128, long=700)


def quantized_kernels(device: str) -> Cases:
    """Each check of each format compiles kernels of its own, so only a few formats go through them all."""
    runs = [(check, "Q4_K", "float32") for check in kernel_checks.QUANTIZED_CHECKS]
    if backend_for(device) == "cpu":
        runs += [(codec_checks.integer_products, name, "bfloat16") for name in FORMATS]
    else:
        half = "float16" if is_interpreted(device) else "bfloat16"  # The interpreter cannot multiply bf16.
        for name in FORMATS:
            few = [kernel_checks.quantized_layers, kernel_checks.quantized_lookups]
            runs += [(check, name, half) for check in (kernel_checks.QUANTIZED_CHECKS if name in COMMONEST else few)]
    for check, name, dtype in runs:
        yield f"{check.__name__}, {name}, {dtype}", partial(check, open_kernels(device, dtype), FORMATS[name])


def flashinfer_kernels(device: str) -> Cases:
    yield from flashinfer_cases(open_flashinfer(device), (8, 16, 128))


def fp4_kernels(device: str) -> Cases:
    own = open_flashinfer(device)
    if own.chip.capability not in fp4_checks.CHECKS:
        raise Skipped("FlashInfer multiplies FP4 only on Blackwell.")
    if own.chip.capability // 10 == 10 and not importlib.util.find_spec("flashinfer_cubin"):
        raise Skipped("FlashInfer would download this chip's kernels; install flashinfer-cubin to check them.")
    yield from ((check.__name__, partial(check, own)) for check in fp4_checks.CHECKS[own.chip.capability])


def open_flashinfer(device: str) -> Any:
    try:
        return choose("flashinfer", require(device, gpu=True, flashinfer=True), torch.bfloat16, 1)
    except KernelsUnavailable as error:  # A server would go on without it too.
        raise Skipped(str(error)) from error


def flashinfer_cases(own: Any, head_counts: tuple[int, ...]) -> Cases:
    from latentserve.workers.check import flashinfer_checks  # It imports Triton, which a CPU does not need.

    def ragged(heads: int) -> None:
        with flashinfer_checks.serving(own):
            kernel_checks.paged_attention(own, AttentionShape(heads, 512, 64, 16, 0.05), ragged_batches())

    yield from ((check.__name__, partial(check, own)) for check in flashinfer_checks.CHECKS)
    yield from ((f"paged_attention, {heads} heads", partial(ragged, heads)) for heads in head_counts)


def logits(device: str) -> Cases:
    require(device)
    if not is_interpreted(device):
        yield "v3, bfloat16", partial(in_bfloat16, device, backend_for(device))
    for name in small_models.CONFIGS:
        yield f"{name}, float32", partial(in_float32, device, name)


def in_float32(
    device: str, name: str, write: Write = small_models.write, load: Callable[[Path], Any] = small_models.oracle
) -> Figures:
    """Prefill, chunks and decodes give transformers' logits, and the engine generates its likeliest tokens."""
    if name in small_models.CONFIGS and not hasattr(transformers, small_models.CONFIGS[name][0]):
        raise Skipped(f"This release of transformers has no {small_models.CONFIGS[name][0]}.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = write(name, Path(scratch))
        oracle = load(folder)
        with contextlib.closing(open_rank(folder, device, kernels=backend_for(device), dtype="float32")) as rank:
            error = largest_error(rank, oracle)
            assert error < FLOAT32_ERROR, f"A logit differs from transformers' by {error}."
            check_replies(rank, oracle)
    return {f"largest error of a logit, {name}, float32": error}


def in_bfloat16(device: str, backend: str) -> Figures:
    """The mean error may be twice that of transformers' own bf16."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = small_models.write("v3", Path(scratch), **WIDE)
        expected, rounded = (logits_of(small_models.oracle(folder, each)) for each in (torch.float32, torch.bfloat16))
        with contextlib.closing(open_rank(folder, device, kernels=backend, dtype="bfloat16")) as rank:
            errors = torch.stack([(score(rank, each) - expected).abs().mean() for each in SCHEDULES.values()])
    ratio = float(errors.max() / (rounded - expected).abs().mean())
    assert ratio < 2, f"The logits' mean error is {ratio:.2f} times that of transformers in bf16."
    return {f"mean error in bf16 / transformers', {rank.facts.kernels}": ratio} | served_by(rank.facts.operations)


def open_rank(folder: Path, device: str, **options: Any) -> Rank:
    gc.collect()  # Left to itself, it might free the last rank's graphs in the middle of a capture, and spoil that.
    options = {"cache_tokens": 256, "max_context": 256, "max_num_seqs": 8, "max_num_batched_tokens": 256} | options
    return Rank.load(RankContext(dist.HashStore(), device=device), Options(str(folder), device=device, **options))


def largest_error(rank: Rank, oracle: Any) -> float:
    found = torch.stack([score(rank, schedule) for schedule in SCHEDULES.values()])
    return float((found - logits_of(oracle)).abs().max())


def check_replies(rank: Rank, oracle: Any, count: int = 6) -> None:
    """Unlike the logits, these pass through the scheduler and the sampler, and on a GPU their steps overlap."""
    prompts = {Key(str(number), 0, 0): tokens[:20] for number, tokens in enumerate(SEQUENCES)}
    outputs = rank.engine.handle([Submit(key, own, Sampling(0, count, temperature=0)) for key, own in prompts.items()])
    while rank.engine.busy or rank.engine.intake.pending:
        outputs += rank.engine.turn()
    for key, prompt in prompts.items():
        reply = [token for output in outputs if output.key == key for token in output.tokens]
        with torch.inference_mode():
            rows = oracle(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        shortfall = rows.amax(1) - rows[range(len(reply)), reply]
        assert len(reply) == count and shortfall.max() < 2 * FLOAT32_ERROR, f"{reply} is not transformers' reply."


def served_by(choices: tuple[KernelChoice, ...]) -> dict[str, float | str]:
    """A fast path may be slower than the baseline, but must not be wrong or fail."""
    faults = [choice for choice in choices if any(word in choice.why for word in ("it failed", "results differ"))]
    assert not faults, faults
    return {choice.operation: f"{choice.kernel} ({choice.why})" for choice in choices}
