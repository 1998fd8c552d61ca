"""A GGUF file of random blocks in DeepSeek V4's shape, with the types that llama.cpp's converter gives V4."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import transformers
from gguf import GGMLQuantizationType as Type
from tiny_gguf import finish

from latentserve.workers.layers.weight_spec import Role, WeightSpec
from latentserve.workers.models.registry import model_spec

# The keys of the file, and the settings of transformers' config that they hold.
KEYS = {
    "block_count": "num_hidden_layers", "context_length": "max_position_embeddings", "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim", "attention.value_length": "head_dim", "attention.q_lora_rank": "q_lora_rank",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps", "attention.sliding_window": "sliding_window",
    "attention.output_group_count": "o_groups", "attention.output_lora_rank": "o_lora_rank",
    "attention.compress_rope_freq_base": "compress_rope_theta", "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim", "attention.indexer.top_k": "index_topk",
    "rope.dimension_count": "qk_rope_head_dim", "rope.freq_base": "rope_theta", "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters", "hyper_connection.epsilon": "hc_eps",
    "expert_count": "n_routed_experts", "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts", "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor", "expert_weights_norm": "norm_topk_prob",
}  # fmt: skip


def write(path: Path, settings: dict[str, Any], tokenizer: Any) -> None:
    config = transformers.DeepseekV4Config(**settings)
    keys = {key: getattr(config, setting) for key, setting in KEYS.items()}
    keys |= {"attention.compress_ratios": settings["compress_ratios"], "hash_layer_count": settings["num_hash_layers"]}
    keys |= {"expert_gating_func": 4, "swiglu_clamp_exp": [config.swiglu_limit] * config.num_hidden_layers}
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "deepseek4")
    for key, value in ({f"deepseek4.{key}": each for key, each in keys.items()} | tokenizer_keys(tokenizer)).items():
        usual = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else usual)
    random = np.random.default_rng(0)
    for weight in model_spec(settings | {"model_type": "deepseek_v4"}).weights():
        data, kind = random_tensor(weight, config.n_routed_experts, random)
        writer.add_tensor(weight.gguf, data, raw_dtype=kind)
    finish(writer, partial).rename(path)


def tokenizer_keys(tokenizer: Any) -> dict[str, Any]:
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    numbers = range(len(tokenizer))
    keys = {"model": "gpt2", "pre": "smollm", "bos_token_id": 1, "eos_token_id": 2}
    keys |= {"tokens": tokenizer.convert_ids_to_tokens(numbers), "merges": [" ".join(pair) for pair in merges]}
    special = set(tokenizer.all_special_ids)
    keys["token_type"] = [gguf.TokenType.CONTROL if number in special else gguf.TokenType.NORMAL for number in numbers]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def random_tensor(weight: WeightSpec, experts: int, random: np.random.Generator) -> tuple[np.ndarray, Type | None]:
    shape = (weight.stack, *weight.shape) if weight.stack else weight.shape
    deviation = 1 if weight.gguf == "token_embd.weight" else shape[-1] ** -0.5
    if weight.role is Role.INDICES:
        return random.random((shape[0], experts)).argsort()[:, : shape[1]].astype(np.int32), None
    if not weight.role.is_quantizable:
        return random.normal("norm" in weight.name, deviation, shape).astype(np.float32), None
    kind = Type.MXFP4 if weight.stack else Type.Q8_0
    data = random.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    if weight.stack:
        blocks[:, 0] = 127 + round(np.log2(deviation / 3))  # Random codes have a deviation of about 3.
    else:
        data[data == 128] = 0  # No quantizer writes -128.
        blocks.view(np.float16)[:, 0] = deviation / 74  # Random bytes have a deviation of 74.
    return data, kind
