"""The IQ1 to IQ3 types: memory against the file, and decode speed against a peer, both without a server.

LLAMA_BENCH has the peer's llama-bench command, or one on each line, such as with -rtr 0 and -rtr 1. The best counts.
"""

import json
import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
from engines import generate, open_rank
from tiny_gguf import random_blocks, tokenizer_keys

from latentserve.workers.checkpoint.gguf.types import LATTICES, lattice_format
from latentserve.workers.protocol.messages import Key, Sampling, Submit

LAYERS, HIDDEN, WIDTH, HEADS = 6, 2048, 8192, 16  # 400 million weights, which no processor's cache holds.
THREADS, TOKENS, REPEATS = 2, 16, 2
SHAPES = {f"attn_{name}": (HIDDEN, HIDDEN) for name in ("q", "k", "v", "output")}
SHAPES |= {"ffn_gate": (WIDTH, HIDDEN), "ffn_up": (WIDTH, HIDDEN), "ffn_down": (HIDDEN, WIDTH)}


def against_a_peer() -> dict[str, float]:
    rows: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in LATTICES:
            path = Path(folder, f"{name}.gguf")
            write_model(path, gguf.GGMLQuantizationType[name])
            rows |= {f"{name}: {row}": value for row, value in one_file(path, name).items()}
    return rows


def one_file(path: Path, name: str) -> dict[str, float]:
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    rows = {"memory / file": lattice_format(name).row_bytes(256) / block_bytes, "tokens/s": our_speed(path)}
    if commands := os.environ.get("LLAMA_BENCH", "").strip().splitlines():
        theirs = max(peer_speed(command, path) for command in commands)
        rows |= {"the peer's tokens/s": theirs, "ratio": rows["tokens/s"] / theirs}
    return rows


def peer_speed(command: str, path: Path) -> float:
    options = shlex.split(f"{command} -p 0 -n {TOKENS} -r {REPEATS} -t {THREADS} -o json")
    report = subprocess.run([*options, "-m", path], capture_output=True, check=True, text=True).stdout
    [run] = json.loads(report[report.index("[") :])
    return max(run["samples_ts"])


def our_speed(path: Path) -> float:
    rank = open_rank(path, THREADS, dtype="bfloat16", cache_tokens=256, max_num_seqs=1, max_num_batched_tokens=16)
    engine = rank.engine
    seconds = []
    for number in range(1 + REPEATS):
        start = time.perf_counter()
        [tokens] = generate(engine, [Submit(Key(str(number), 0, 0), [5], Sampling(0, TOKENS, temperature=0))])
        seconds.append((time.perf_counter() - start) / len(tokens))
    rank.close()
    return 1 / min(seconds)


def write_model(path: Path, kind: gguf.GGMLQuantizationType) -> None:
    """Write a dense Llama whose matrices all repeat the same 256 rows of random blocks."""
    keys = tokenizer_keys() | {
        "llama.block_count": LAYERS,
        "llama.context_length": 256,
        "llama.embedding_length": HIDDEN,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        usual = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if isinstance(value, int) else usual)
    vocabulary = len(keys["tokenizer.ggml.tokens"])
    writer.add_tensor("token_embd.weight", np.random.default_rng(0).standard_normal((vocabulary, HIDDEN), np.float32))
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, np.float32))
    rows = {inputs: random_blocks(kind, (256, inputs), inputs**-0.5) for inputs in (HIDDEN, WIDTH)}
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(HIDDEN, np.float32))
        for name, (outputs, inputs) in SHAPES.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.tile(rows[inputs], (outputs // 256, 1)), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
