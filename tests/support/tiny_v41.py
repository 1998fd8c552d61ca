"""A small seeded checkpoint of DeepSeek V4.1, with DeepSeek's names and formats. transformers lacks this model.

`tiny_v41.safetensors` holds the oracle's logits, in float32, for `score_on_ranks.SEQUENCES` and the tokens in `KEPT`.
They must be made again if anything here changes a weight. The oracle is llama.cpp's `llama_decode`, with a float32
cache and no flash attention, on the F32 file from its converter. The experts were dequantized in that file first,
since llama.cpp rounds the activations that meet MXFP4.
"""

import json
from pathlib import Path

import numpy as np
import torch
from published import save_in_files
from safetensors.torch import load_file
from tiny import VOCABULARY, byte_tokenizer
from tiny_k3 import mlp, under

KEPT = slice(6, None, 9)
# Layer 2 reuses rows and a choice, 3 makes new rows of the same ratio, 4 picks blocks, 5 chooses within them, and 6
# reuses that choice. With three ranks, two split a group's heads. Index scores never tie, with this many heads.
TEXT = {
    "model_type": "deepseek_v41_text", "vocab_size": VOCABULARY, "max_position_embeddings": 2560, "hidden_size": 64,
    "num_hidden_layers": 7, "rms_norm_eps": 0.01, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32,
    "qk_rope_head_dim": 8, "q_lora_rank": 48, "o_groups": 2, "o_lora_rank": 32, "sliding_window": 10,
    "rope_theta": 10000, "compress_rope_theta": 160000, "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 0],
    "rope_scaling": {
        "rope_type": "yarn", "factor": 4, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 640,
    },
    "kv_source_layer_ids": [1, 3, 4], "index_source_layer_ids": [1, 3, 4, 5], "index_n_heads": 32,
    "index_head_dim": 32, "index_topk": 12, "candidate_source_layer_id": 4, "candidate_topk_blocks": 6,
    "candidate_block_size": 4, "n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 2,
    "moe_intermediate_size": 64, "scoring_func": "sqrtsoftplus", "norm_topk_prob": True, "routed_scaling_factor": 1.5,
    "swiglu_limit": 0.75, "hc_mult": 4, "hc_sinkhorn_iters": 3, "hc_eps": 0.01, "engram_layer_ids": [1, 4],
    "engram_num_embeddings": [660, 864], "engram_max_ngram_size": 4, "engram_vocab_size": 100, "engram_n_heads": 2,
    "engram_head_dim": 32, "engram_pad_token_id": 2, "engram_compressed_vocab_size": 249,
}  # fmt: skip
FORMATS = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0", "expert_dtype": "fp4"}
CONFIG = {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41", "dtype": "bfloat16"}
CONFIG |= {"bos_token_id": 0, "eos_token_id": 1, "quantization_config": FORMATS, "text_config": TEXT}
IN_FP8 = ("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "engram.wkv", "main_proj", "shared_experts.w1", "w2", "w3")
# These fill the vocabulary. They fold by case, by accent, by width and by white space.
WORDS = ["The", " the", "THE ", "th\u0113", "\uff54he", " \t", "\n\n", " a", "x y", "x \n y", "\u0301"]
WORDS += [f"{space}w{number}" for number in range(15) for space in ("", " ")]


def expected():
    return load_file(Path(__file__).with_suffix(".safetensors"))["logits"]


def shapes(text):
    hidden, streams = text["hidden_size"], text["hc_mult"]
    found = {"embed.weight": (VOCABULARY, hidden), "head.weight": (VOCABULARY, hidden), "norm.weight": (hidden,)}
    connection = {"fn": (streams * (streams + 2), streams * hidden), "base": (streams * (streams + 2),), "scale": (3,)}
    for layer in range(text["num_hidden_layers"]):
        own = {"attn_norm.weight": (hidden,), "ffn_norm.weight": (hidden,)}
        own |= under("hc_attn_", connection) | under("hc_ffn_", connection)
        own |= under("attn.", attention(text, layer)) | under("ffn.", moe(text))
        if layer in text["engram_layer_ids"]:
            own |= under("engram.", engram(text, layer))
        found |= under(f"layers.{layer}.", own)
    return found | dspark(text, found) if "dspark_block_size" in text else found


def dspark(text, model):
    """Its layers are like the model's first, which has only a window, but they have fewer experts."""
    hidden, last = text["hidden_size"], text["num_nextn_predict_layers"] - 1
    layer = {name[9:]: shape for name, shape in model.items() if name.startswith("layers.0.") and ".ffn." not in name}
    layer |= under("ffn.", moe(text | {"n_routed_experts": text["dspark_n_routed_experts"]}))
    found = {f"mtp.{number}.{name}": shape for number in range(last + 1) for name, shape in layer.items()}
    first = {"main_proj": (hidden, hidden * len(text["dspark_target_layer_ids"])), "main_norm": (hidden,)}
    end = dict.fromkeys(["markov_head.embed", "markov_head.head"], (VOCABULARY, text["dspark_markov_rank"]))
    end |= {"norm": (hidden,), "confidence_head.proj": (1, hidden + text["dspark_markov_rank"])}
    return found | under("mtp.0.", first, ".weight") | under(f"mtp.{last}.", end, ".weight")


def attention(text, layer):
    hidden, heads, width = text["hidden_size"], text["num_attention_heads"], text["head_dim"]
    queries, outputs = text["q_lora_rank"], text["o_groups"] * text["o_lora_rank"]
    index_heads, index_width = text["index_n_heads"], text["index_head_dim"]
    own = {"wq_a": (queries, hidden), "q_norm": (queries,), "wq_b": (heads * width, queries), "wkv": (width, hidden)}
    own |= {"kv_norm": (width,), "wo_a": (outputs, heads * width // text["o_groups"]), "wo_b": (hidden, outputs)}
    if layer in text["kv_source_layer_ids"]:
        own |= {"compressor.wkv": (width, hidden), "compressor.norm": (width,)}
        own |= {"indexer.wk": (index_width, width), "indexer.k_norm": (index_width,)}
        own |= {"compressor.wgate": (width, hidden)} if text["compress_ratios"][layer] > 1 else {}
    if layer in text["index_source_layer_ids"]:
        own |= {"indexer.wq_b": (index_heads * index_width, queries), "indexer.weights_proj": (index_heads, hidden)}
    return under("", own, ".weight") | {"attn_sink": (heads,)}


def moe(text):
    hidden, experts = text["hidden_size"], text["n_routed_experts"]
    own = {"gate.weight": (experts, hidden), "gate.bias": (experts,), "gate.bias_vl": (experts,)}
    for name in ["shared_experts", *(f"experts.{number}" for number in range(experts))]:
        own |= under(f"{name}.", mlp(hidden, text["moe_intermediate_size"], ("w1", "w3", "w2")))
    return own


def engram(text, layer):
    hidden, streams, width = text["hidden_size"], text["hc_mult"], text["engram_head_dim"]
    rows = text["engram_num_embeddings"][text["engram_layer_ids"].index(layer)]
    inputs = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"] * width
    own = {"embed.weight": (rows, width), "wkv.weight": ((streams + 1) * hidden, inputs)}
    return own | {"q_weight": (streams, hidden), "k_weight": (streams, hidden)}


def random_tensors(text):
    random, tensors = np.random.RandomState(0), {}  # NumPy never changes this generator's stream.

    def normal(mean, spread, shape):
        return torch.from_numpy(random.normal(mean, spread, shape).astype(np.float32))

    def powers_of_two(least, *shape):
        exponents = random.randint(127 + least, 129 + least, shape, np.uint8)
        return torch.from_numpy(exponents).view(torch.float8_e8m0fnu)

    for name, shape in shapes(text).items():
        module = name.removesuffix(".weight")
        if ".experts." in name:
            tensors[name] = torch.from_numpy(random.randint(-128, 128, (shape[0], shape[1] // 2), np.int8))
            tensors[f"{module}.scale"] = powers_of_two(-5, shape[0], shape[1] // 32)
        elif module.endswith("engram.embed"):
            tensors[name] = normal(0, 8, shape).to(torch.float8_e4m3fn)
            tensors[f"{module}.scale"] = powers_of_two(-4, shape[0], shape[1] // 32)
        elif module.endswith(IN_FP8):
            tensors[name] = normal(0, 40 * shape[1] ** -0.5, shape).to(torch.float8_e4m3fn)
            tensors[f"{module}.scale"] = powers_of_two(-6, -(-shape[0] // 32), -(-shape[1] // 32))
        elif name.endswith(("norm.weight", "_weight", "_scale")):
            tensors[name] = normal(1, 0.2, shape)
        else:
            tensors[name] = normal(0, 1 if module == "embed" else shape[1] ** -0.5 if shape[1:] else 0.3, shape)
    return tensors


def write(folder, **changes):
    text = TEXT | changes
    (folder / "config.json").write_text(json.dumps(CONFIG | {"text_config": text}))
    save_in_files(random_tensors(text), ["vision.patch_embed.proj.weight", "aligner.w1.weight", "image_start"], folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(WORDS)
    tokenizer.save_pretrained(folder)
    return folder
