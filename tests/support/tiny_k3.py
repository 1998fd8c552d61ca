"""Small seeded checkpoints of Kimi K3 and K3.1, with Moonshot's names. transformers has neither model.

`tiny_k3.safetensors` holds the oracles' logits, in float32, for `score_on_ranks.SEQUENCES` and the tokens in `KEPT`.
They must be made again if anything here changes a weight:

- "k3": `KimiLinearForCausalLM` of Moonshot's `modeling_kimi_linear.py`, with eager attention. In place of `fla` it had
  torch's convolution and a loop over the tokens. The experts were dequantized by compressed-tensors.
- "k31": llama.cpp's `llama_decode` with a float32 cache and no flash attention, on the F32 file from its converter.
"""

import json
from pathlib import Path

import numpy as np
import torch
from published import save_in_files
from quantizers import compressed, group
from safetensors.torch import load_file
from tiny import VOCABULARY, byte_tokenizer

KEPT = slice(5, None, 19)
# Five layers fill three banks. Three ranks divide the heads unevenly, and in K3 one gets none of the latent.
K3 = {
    "model_type": "kimi_linear", "dtype": "float32", "vocab_size": VOCABULARY, "max_position_embeddings": 2560,
    "hidden_size": 72, "intermediate_size": 104, "num_hidden_layers": 5, "attn_res_block_size": 2, "rms_norm_eps": 0.01,
    "num_attention_heads": 4, "q_lora_rank": 36, "kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8,
    "v_head_dim": 20, "mla_use_nope": True, "mla_use_output_gate": True, "first_k_dense_replace": 1, "num_experts": 6,
    "num_experts_per_token": 3, "num_shared_experts": 2, "moe_intermediate_size": 64, "routed_expert_hidden_size": 64,
    "latent_moe_use_norm": True, "routed_scaling_factor": 1.5, "moe_renormalize": True, "hidden_act": "situ",
    "moe_router_activation_func": "sigmoid", "activation_situ_beta": 0.8, "activation_situ_linear_beta": 1.3,
    "num_key_value_heads": 4, "bos_token_id": 0, "eos_token_id": 1,
    "linear_attn_config": {
        "kda_layers": [1, 2, 4], "full_attn_layers": [3, 5], "num_heads": 4, "head_dim": 16,
        "short_conv_kernel_size": 4, "gate_lower_bound": -5.0, "use_full_rank_gate": True,
    },
}  # fmt: skip
MXFP4 = compressed(
    group(["Linear"], "mxfp4-pack-quantized", num_bits=4, type="float", group_size=32, scale_dtype="torch.uint8"),
    ignore=["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*", "re:.*lm_head.*"],
) | {"format": "mxfp4-pack-quantized"}
INDEXER = {"dsa_layers": [3, 5], "index_num_heads": 35, "index_head_dim": 22, "index_topk": 24, "index_norm_eps": 0.5}
# llama.cpp norms the latents with rms_norm_eps, and Moonshot always with 1e-6.
CONFIGS = {"k3": K3 | {"quantization_config": MXFP4}, "k31": K3 | {"dsa_config": INDEXER, "rms_norm_eps": 1e-6}}


def expected(name):
    return load_file(Path(__file__).with_suffix(".safetensors"))[name]


def shapes(config):
    """Every tensor of a published checkpoint, before its experts are quantized."""
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    found = {"model.embed_tokens.weight": (vocabulary, hidden), "lm_head.weight": (vocabulary, hidden)}
    found |= under("model.", {"norm.weight": (hidden,), **query("output_attn_res", hidden)})
    for layer in range(config["num_hidden_layers"]):
        own = dict.fromkeys(["input_layernorm.weight", "post_attention_layernorm.weight"], (hidden,))
        own |= query("self_attention_res", hidden) | query("mlp_res", hidden)
        own |= under("self_attn.", (kda if layer + 1 in config["linear_attn_config"]["kda_layers"] else mla)(config))
        if layer < config["first_k_dense_replace"]:
            own |= under("mlp.", mlp(hidden, config["intermediate_size"]))
        else:
            own |= under("block_sparse_moe.", moe(config))
        found |= under(f"model.layers.{layer}.", own)
    return found


def under(prefix, tensors, suffix=""):
    return {prefix + name + suffix: shape for name, shape in tensors.items()}


def query(name, hidden):
    return {f"{name}_norm.weight": (hidden,), f"{name}_proj.weight": (1, hidden)}


def kda(config):
    hidden, linear = config["hidden_size"], config["linear_attn_config"]
    heads, width = linear["num_heads"], linear["head_dim"]
    inner = heads * width
    own = {f"{part}_proj": (inner, hidden) for part in "qkvg"} | {f"{part}_conv1d": (inner, 1, 4) for part in "qkv"}
    own |= {"f_a_proj": (width, hidden), "f_b_proj": (inner, width), "b_proj": (heads, hidden)}
    own |= {"o_norm": (width,), "o_proj": (hidden, inner)}
    return under("", own, ".weight") | {"A_log": (width,), "dt_bias": (inner,)}  # A_log is longer than the heads.


def mla(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    queries, latent = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    own = {"q_a_proj": (queries, hidden), "q_a_layernorm": (queries,), "q_b_proj": (heads * (nope + rope), queries)}
    own |= {"kv_a_proj_with_mqa": (latent + rope, hidden), "kv_a_layernorm": (latent,)}
    own |= {"kv_b_proj": (heads * (nope + value), latent), "g_proj": (heads * value, hidden)}
    own = under("", own | {"o_proj": (hidden, heads * value)}, ".weight")
    if indexer := config.get("dsa_config"):
        count, width = indexer["index_num_heads"], indexer["index_head_dim"]
        keys = {"wq_b": (count * width, queries), "wk": (width, hidden), "weights_proj": (count, hidden)}
        own |= under("indexer.", keys | {"k_norm": (width,)}, ".weight") | {"indexer.k_norm.bias": (width,)}
    return own


def mlp(inputs, width, names=("gate_proj", "up_proj", "down_proj")):
    return under("", dict(zip(names, [(width, inputs), (width, inputs), (inputs, width)], strict=True)), ".weight")


def moe(config):
    hidden, latent = config["hidden_size"], config["routed_expert_hidden_size"]
    experts, width = config["num_experts"], config["moe_intermediate_size"]
    own = {"gate.weight": (experts, hidden), "gate.e_score_correction_bias": (experts,)}
    projections = {"down_proj": (latent, hidden), "norm": (latent,), "up_proj": (hidden, latent)}
    own |= under("routed_expert_", projections, ".weight")
    own |= under("shared_experts.", mlp(hidden, width * config["num_shared_experts"]))
    for expert in range(experts):
        own |= under(f"experts.{expert}.", mlp(latent, width, ("w1", "w3", "w2")))
    return own


def random_tensors(config):
    random, tensors = np.random.RandomState(0), {}  # NumPy never changes this generator's stream.
    for name, shape in shapes(config).items():
        if ".experts." in name and "quantization_config" in config:
            rows, columns = shape
            tensors[f"{name}_packed"] = random.randint(256, size=(rows, columns // 2), dtype=np.uint8)
            tensors[f"{name}_scale"] = random.randint(121, 124, size=(rows, columns // 32), dtype=np.uint8)
        else:
            spread = 1 if "embed" in name else shape[-1] ** -0.5 if shape[1:] else 0.2
            tensors[name] = random.normal(name.endswith("norm.weight"), spread, shape).astype(np.float32)
    return {name: torch.from_numpy(values) for name, values in tensors.items()}


def write(name, folder):
    kind = f"kimi_{name}"
    outer = {"model_type": kind, "architectures": [f"Kimi{name.upper()}ForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": CONFIGS[name]}))
    tensors = under("language_model.", random_tensors(CONFIGS[name]))
    save_in_files(tensors, ["vision_tower.patch_embed.proj.weight", "mm_projector.post_norm.weight"], folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
