"""Small seeded checkpoints of DeepSeek V4 with its MTP layer, and of V4 and V4.1 with DSpark, under DeepSeek's names.

`tiny_drafters.safetensors` holds, for each, the greedy reply to `PROMPT`. For each count of known tokens it also holds
five greedy drafts and their probabilities. They must be made again if anything here changes a weight.

They come from `inference/model.py` of V4-Flash and of V4-Flash-0731, in float32. Attention and the Sinkhorn rounds had
plain torch in place of their kernels, and activations were neither rounded nor rotated. DeepSeek's code drafts only one
token with the MTP layer, so each further draft went through it again, with the layer's own last streams.
V4.1's code was not run: 0731's was, with the lines that differ in V4.1's `model.py` carried over by hand.
"""

import json
import random
import re
from pathlib import Path

import numpy as np
import torch
from quantizers import by_modelopt
from safetensors.torch import load_file, save_file
from tiny import VOCABULARY, byte_tokenizer
from tiny_k3 import mlp, under
from tiny_v4 import IN_FP8, in_fp8, in_mxfp4

PROMPT = random.Random(0).choices(range(3, 300), k=70)
REPLY_TOKENS = 40
V4 = {
    "model_type": "deepseek_v4", "dtype": "float32", "vocab_size": VOCABULARY, "max_position_embeddings": 256,
    "hidden_size": 64, "num_hidden_layers": 4, "num_hash_layers": 0, "num_nextn_predict_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 48,
    "o_groups": 2, "o_lora_rank": 32, "sliding_window": 12, "index_n_heads": 2, "index_head_dim": 16, "index_topk": 64,
    "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5, "norm_topk_prob": True, "scoring_func": "sqrtsoftplus", "swiglu_limit": 1.0,
    "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "rms_norm_eps": 1e-6, "tie_word_embeddings": False,
    "rope_theta": 10000, "compress_rope_theta": 160000, "bos_token_id": 0, "eos_token_id": 1,
    "rope_scaling": {
        "type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1,
    },
}  # fmt: skip
DSPARK = {"dspark_block_size": 5, "dspark_noise_token_id": 2, "dspark_target_layer_ids": [1, 2, 3]}
DSPARK |= {"dspark_markov_rank": 48}
V41 = {"model_type": "deepseek_v41_text", "dspark_n_routed_experts": 5, "dspark_num_experts_per_tok": 3}
CONFIGS = {
    "v4-mtp": V4 | {"compress_ratios": [0, 4, 0, 4, 0]},
    "v4-dspark": V4 | DSPARK | {"compress_ratios": [0, 4, 0, 4, 0, 0, 0]},
    "v41-dspark": V4 | DSPARK | V41 | {"compress_ratios": [0] * 7, "num_nextn_predict_layers": 3},
}
MARKOV_NAMES = {"deepseek_v4": ("markov_w1", "markov_w2"), "deepseek_v41_text": ("embed", "head")}


def expected(name):
    """The reply, and the drafts and their probabilities. Row r of those follows the reply's token r."""
    stored = load_file(Path(__file__).with_suffix(".safetensors"))
    return stored[f"{name}.reply"].tolist(), stored[f"{name}.drafts"], stored[f"{name}.confidences"]


def shapes(config):
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    final = {"norm.weight": (hidden,)}
    if config["model_type"] == "deepseek_v4":
        final |= connection("hc_head", config, config["hc_mult"], 1)
    found = dict.fromkeys(["embed.weight", "head.weight"], (VOCABULARY, hidden)) | final
    for index, ratio in enumerate(config["compress_ratios"]):
        prefix = f"layers.{index}." if index < layers else f"mtp.{index - layers}."
        experts = (index >= layers and config.get("dspark_n_routed_experts")) or config["n_routed_experts"]
        found |= under(prefix, layer(config, ratio, experts))
    if rank := config.get("dspark_markov_rank"):
        first = {"main_proj": (hidden, 3 * hidden), "main_norm": (hidden,)}
        heads = under("markov_head.", dict.fromkeys(MARKOV_NAMES[config["model_type"]], (VOCABULARY, rank)))
        final |= under("", heads | {"confidence_head.proj": (1, hidden + rank)}, ".weight")
    else:
        first = {"e_proj": (hidden, hidden), "h_proj": (hidden, hidden), "enorm": (hidden,), "hnorm": (hidden,)}
    return found | under("mtp.0.", first, ".weight") | under(prefix, final)


def connection(name, config, logits, scales):
    return under(
        name, {"_fn": (logits, config["hc_mult"] * config["hidden_size"]), "_base": (logits,), "_scale": (scales,)}
    )


def layer(config, ratio, experts):
    hidden, streams = config["hidden_size"], config["hc_mult"]
    own = {"attn_norm.weight": (hidden,), "ffn_norm.weight": (hidden,)} | under("attn.", attention(config, ratio))
    for name in "hc_attn", "hc_ffn":
        own |= connection(name, config, (2 + streams) * streams, 3)
    own |= {"ffn.gate.weight": (experts, hidden), "ffn.gate.bias": (experts,)}
    for expert in ["shared_experts", *(f"experts.{number}" for number in range(experts))]:
        own |= under(f"ffn.{expert}.", mlp(hidden, config["moe_intermediate_size"], ("w1", "w3", "w2")))
    return own


def attention(config, ratio):
    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    queries, groups = config["q_lora_rank"], config["o_groups"]
    latent = groups * config["o_lora_rank"]
    own = {"wq_a": (queries, hidden), "q_norm": (queries,), "wq_b": (heads * width, queries), "wkv": (width, hidden)}
    own |= {"kv_norm": (width,), "wo_a": (latent, heads * width // groups), "wo_b": (hidden, latent)}
    own = under("", own, ".weight") | {"attn_sink": (heads,)}
    if ratio:
        count, keys = config["index_n_heads"], config["index_head_dim"]
        own |= under("indexer.", {"wq_b": (count * keys, queries), "weights_proj": (count, hidden)}, ".weight")
        for prefix, size in ("compressor.", width), ("indexer.compressor.", keys):
            own |= under(prefix, {"wkv": (2 * size, hidden), "wgate": (2 * size, hidden), "norm": (size,)}, ".weight")
            own[f"{prefix}ape"] = (ratio, 2 * size)
    return own


def random_tensors(config):
    """The next token depends mostly on the last, and the drafters know how. So many drafts are accepted."""
    generator, tensors = np.random.RandomState(0), {}  # NumPy never changes this generator's stream.
    for name, shape in shapes(config).items():
        spread = 1 if name == "embed.weight" else shape[-1] ** -0.5 if shape[1:] else 0.2
        spread /= 5 if name.endswith(("wo_b.weight", ".w2.weight", "e_proj.weight", "h_proj.weight")) else 1
        tensors[name] = generator.normal(name.endswith("norm.weight"), spread, shape).astype(np.float32)
    if rank := config.get("dspark_markov_rank"):
        table, head = (f"mtp.2.markov_head.{name}.weight" for name in MARKOV_NAMES[config["model_type"]])
        tensors[table] += 4 * tensors["embed.weight"][:, :rank]
        tensors[head] = (tensors["head.weight"] * tensors["norm.weight"])[:, :rank]
    else:
        tensors["mtp.0.e_proj.weight"] += np.eye(config["hidden_size"], dtype=np.float32)
    return {name: torch.from_numpy(values).contiguous() for name, values in tensors.items()}


def write(name, folder):
    return save(CONFIGS[name], random_tensors(CONFIGS[name]), folder)


def write_quantized(name, folder, nvfp4_layers):
    """Return a folder in the published formats, and one with the same values. NVIDIA leaves the drafter as it is."""
    plain, stored = random_tensors(CONFIGS[name]), {}
    for key, tensor in plain.items():
        module = key.removesuffix(".weight")
        if ".experts." in key and key.startswith("layers.") and int(key.split(".")[1]) in nvfp4_layers:
            [(_, own, plain[key])] = by_modelopt({"matrix": tensor}, {"exclude_modules": []})
        elif re.fullmatch(rf"{IN_FP8}|.*\.(e|h|main)_proj", module):
            own, plain[key] = in_mxfp4(tensor) if ".experts." in key else in_fp8(tensor, 128)
        else:
            stored[key] = tensor
            continue
        stored |= {f"{module}.{part}": each.contiguous() for part, each in own.items()}
    listed = {f"layers.{layer}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for layer in nvfp4_layers}
    details = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128], "quantized_layers": listed}
    config = CONFIGS[name] | {"expert_dtype": "fp4", "quantization_config": details}
    plain = {key: tensor.contiguous() for key, tensor in plain.items()}
    return save(config, stored, folder / "quantized"), save(CONFIGS[name], plain, folder / "plain")


def save(config, tensors, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    byte_tokenizer().save_pretrained(folder)
    return folder
