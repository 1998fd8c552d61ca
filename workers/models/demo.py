"""The demo model: SmolLM2 rewritten, exactly, as a stock DeepSeek-V3 checkpoint.

Grouped-query attention is a special case of latent attention (TransMLA, arXiv 2502.07864). Here the latent is the
value heads side by side, and the rotary key is the key heads side by side.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from latentserve.workers.layers.mla.spec import LATENT_EPSILON

HEADS, GROUPS, WIDTH = 9, 3, 64
SHRINK = 2.0**-24  # Takes the latent far under its norm's epsilon, where the norm is linear.
KEPT = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "rms_norm_eps",
    "max_position_embeddings", "tie_word_embeddings", "bos_token_id", "eos_token_id",
)  # fmt: skip


def convert(source: Path, target: Path) -> None:
    original, tensors = json.loads((source / "config.json").read_bytes()), load_file(source / "model.safetensors")
    for layer in range(original["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.self_attn."
        projections = [tensors.pop(f"{prefix}{name}_proj.weight") for name in "qkv"]
        tensors |= {f"{prefix}{name}.weight": weight for name, weight in latent_attention(*projections).items()}
    target.mkdir(exist_ok=True)
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    (target / "config.json").write_text(json.dumps(config(original), indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(source / name, target / name)


def latent_attention(query: Tensor, key: Tensor, value: Tensor) -> dict[str, Tensor]:
    def interleaved(weight: Tensor) -> Tensor:
        return weight.unflatten(0, (-1, 2, WIDTH // 2)).transpose(1, 2).flatten(1, 2)

    # Each head has WIDTH zeros without position, then one place per group. Being 4 times as wide halves the softmax
    # scale, and doubling the query undoes that without rounding.
    queries = query.new_zeros(HEADS, 1 + GROUPS, WIDTH, query.shape[1])
    up = query.new_zeros(HEADS, 2, WIDTH, GROUPS, WIDTH)
    for head, rows in enumerate(interleaved(query)):
        group = head // (HEADS // GROUPS)
        queries[head, 1 + group] = 2 * rows
        up[head, 1, :, group] = torch.eye(WIDTH)
    return {
        "q_proj": queries.flatten(0, 2),
        "kv_a_proj_with_mqa": torch.cat([value * SHRINK, interleaved(key).flatten(0, 1)]),
        "kv_a_layernorm": torch.full([GROUPS * WIDTH], LATENT_EPSILON**0.5 / SHRINK, dtype=torch.float32),
        "kv_b_proj": up.view(-1, GROUPS * WIDTH),
    }


def config(original: dict[str, Any]) -> dict[str, Any]:
    theta = original["rope_theta"]
    pairs = WIDTH // 2
    # These turn the frequencies of one wide head into the original head's, once per group.
    factors = [theta ** (i % pairs / pairs - i / (GROUPS * pairs)) for i in range(GROUPS * pairs)]
    return {name: original[name] for name in KEPT} | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "dtype": "bfloat16",
        "num_key_value_heads": HEADS,
        "first_k_dense_replace": original["num_hidden_layers"],
        "num_nextn_predict_layers": 0,
        "q_lora_rank": None,
        "kv_lora_rank": GROUPS * WIDTH,
        "qk_nope_head_dim": WIDTH,
        "qk_rope_head_dim": GROUPS * WIDTH,
        "v_head_dim": WIDTH,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": theta,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": original["max_position_embeddings"],
            "short_factor": factors,
            "long_factor": factors,
        },
    }


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
