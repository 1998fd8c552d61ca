"""How far rounding moves a model's predictions: the KL divergence from its 16-bit weights, in nats a token.

KL_MODEL is the 16-bit model, and KL_GGUF a quantized file of it. For llama.cpp's figure on that file, KL_PEER is its
llama-perplexity command with a 16-bit GGUF. The text and the positions that count are the same for both.
"""

import gc
import os
import pydoc_data.topics
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from engines import open_rank

from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL, locate
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.kv_cache.pages import pages_for
from latentserve.workers.protocol.startup import Options

CHUNKS = 8
LENGTH = 512
SCORED = slice(LENGTH // 2, -1)  # As in llama-perplexity.
TEXT = "\n".join(text[:1500] for _, text in sorted(pydoc_data.topics.topics.items()))  # Prose with some code.


def divergences() -> dict[str, float]:
    model = os.environ.get("KL_MODEL", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
    divergence = divergence_from(model)
    rows = {f"--quantization {name}": divergence(model, quantization=name) for name in ("int8", "fp8", "int4")}
    if file := os.environ.get("KL_GGUF"):
        rows["the GGUF"] = divergence(file)
    if file and (command := os.environ.get("KL_PEER")):
        rows["the GGUF in llama.cpp"] = in_llama_cpp(shlex.split(command), file)
        rows["ratio"] = rows["the GGUF"] / rows["the GGUF in llama.cpp"]
    return rows


def of_an_fp8_cache() -> dict[str, float]:
    """On the demo, and on the grouped-query model that it is made from."""
    divergence = divergence_from(str(locate(Options(DEMO_ORIGINAL))))
    models = {"the demo": str(locate(Options())), "its original": DEMO_ORIGINAL}
    return {
        f"{name}, --kv-cache-dtype {dtype}": divergence(path, kv_cache_dtype=dtype)
        for name, path in models.items()
        for dtype in ("auto", "fp8")
    }


def divergence_from(model: str) -> Callable[..., float]:
    ids = transformers.AutoTokenizer.from_pretrained(model)(TEXT).input_ids
    chunks = torch.tensor(ids[: CHUNKS * LENGTH]).view(CHUNKS, LENGTH)
    expected = in_transformers(model, chunks)

    def divergence(path: str, **options: str) -> float:
        found = in_latentserve(path, chunks, **options)
        gc.collect()
        return float((expected.exp() * (expected - found)).sum(-1).mean())

    return divergence


@torch.inference_mode()
def in_transformers(model: str, chunks: torch.Tensor) -> torch.Tensor:
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return torch.cat([oracle(chunk[None]).logits[0, SCORED].log_softmax(-1) for chunk in chunks])


def in_latentserve(path: str, chunks: torch.Tensor, **options: str) -> torch.Tensor:
    runner = open_rank(path, dtype="auto", cache_tokens=LENGTH, max_num_seqs=1, **options).runner
    layout = BatchMetadata.of([Span(list(range(pages_for(LENGTH))), 0, LENGTH, logit_rows=LENGTH)])
    return torch.cat([runner.run(layout, chunk)[SCORED].log_softmax(-1) for chunk in chunks])


def in_llama_cpp(command: list[str], file: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "text").write_text(TEXT)
        command += ["-c", str(LENGTH), "--chunks", str(CHUNKS), "--kl-divergence-base", f"{scratch}/base"]
        subprocess.run([*command, "-f", f"{scratch}/text"], capture_output=True, check=True)
        result = subprocess.run([*command, "-m", file, "--kl-divergence"], capture_output=True, check=True, text=True)
    return float(re.search(r"Mean\s+KLD:\s*([\d.]+)", result.stdout + result.stderr)[1])
