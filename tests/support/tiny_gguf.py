"""Small GGUF files, written by the `gguf` package, and transformers' model with the weights that it dequantizes."""

import itertools

import gguf
import numpy as np
import tiny
import torch
from gguf import GGMLQuantizationType as Type

# Where a block has its float16 scale, and its offset with the middle level, for types that `gguf` cannot round to.
SCALES = {
    "Q2_K": (80, 82, 1.5), "Q3_K": (108,), "Q4_K": (0, 2, 7.5), "Q5_K": (0, 2, 15.5), "Q6_K": (208,),
    **dict.fromkeys(["IQ4_NL", "IQ4_XS", "IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], (0,)),
    "IQ1_M": (48,),
}  # fmt: skip
MIXTURE = ["Q4_K", "Q6_K", "Q8_0", "Q5_K", "Q5_0", "IQ4_XS", "Q3_K", "MXFP4", "Q2_K", "F16", "Q4_1", "IQ2_XS", "BF16"]
MIXTURE += ["IQ1_S", "Q4_0", "IQ3_S", "IQ4_NL", "TQ2_0", "Q5_1"]
# Two ranks cut the dense and the routed columns inside a block of 256.
SIZES = {"hidden_size": 256, "intermediate_size": 768, "moe_intermediate_size": 256, "num_hidden_layers": 2}
LATENT = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "n_shared_experts": 1}
LATENT |= {"num_attention_heads": 8, "num_key_value_heads": 8}
YARN = tiny.YARN | {"mscale": 0.707, "beta_fast": 16.0}
SPARSE = ("deepseek32", "glm-dsa")
# By name: the model in `tiny.CONFIGS`, changes to it, and the file's architecture.
MODELS = {
    "v3": ("v3", LATENT | {"q_lora_rank": 96, "rope_parameters": YARN}, "deepseek2"),
    "v2": ("v2", LATENT | {"q_lora_rank": None, "rope_parameters": YARN}, "deepseek2"),
    "v32": ("v32", LATENT | {"q_lora_rank": 96, "rope_parameters": YARN}, "deepseek32"),
    "glm5": (
        "glm5",
        LATENT | {"q_lora_rank": 96, "indexer_types": ["full", "shared"], "rope_parameters": YARN},
        "glm-dsa",
    ),
    "mistral4": ("mistral4", LATENT | {"q_lora_rank": 96}, "mistral4"),
    "llama": ("llama", {"tie_word_embeddings": True}, "llama"),
    "qwen2": ("qwen2", {}, "qwen2"),
    "qwen3": ("qwen3", {"head_dim": 32}, "qwen3"),
}


def random_blocks(kind, shape, deviation, seed=0):
    """The bytes of a tensor whose values are about this large."""
    random = np.random.default_rng(seed)
    if kind.name not in SCALES:
        return gguf.quants.quantize(random.normal(0, deviation, shape).astype(np.float32), kind)
    data = random.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
    halves = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]).view(np.float16)
    scale, *offset = SCALES[kind.name]

    def set_scales(values):
        if kind == Type.IQ1_M:  # Its scale is the top nibbles of four words.
            pieces = np.float16(values).view(np.uint16)[..., None] >> np.arange(0, 16, 4, dtype=np.uint16) << 12
            words = halves.view(np.uint16)[:, scale // 2 :]
            words[:] = words & 0x0FFF | pieces
        else:
            halves[:, scale // 2] = values
        if offset:
            halves[:, offset[0] // 2] = values * offset[1]

    set_scales(1)
    set_scales(random.uniform(0.5, 1.5, len(halves)) * deviation / gguf.quants.dequantize(data, kind).std())
    return data


class Draft:
    """A file that a test may change before it is written. `model` has the same weights."""

    def __init__(self, name, types=MIXTURE, up=("k_b", "v_b"), fused_experts=False, **changes):
        base, own, self.architecture = MODELS[name]
        self.model = tiny.random_model(base, **SIZES | own | changes)
        if name == "mistral4":  # As its params.json says, and transformers does not read.
            for layer in self.model.model.layers:
                layer.self_attn.scaling = self.model.config.qk_head_dim**-0.5
        self.keys = model_keys(self.model.config, self.architecture, "kv_b" not in up) | tokenizer_keys()
        self.tensors = {}
        self.types = itertools.cycle(types)
        self.up = up
        self.fused_experts = fused_experts
        named_as = "GLM_DSA" if self.architecture in SPARSE else self.architecture.upper()  # `gguf` lacks deepseek32.
        self.names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[named_as], 99)
        for key, tensor in self.model.state_dict().items():
            self._add(key, tensor)
        if self.model.config.rope_parameters["rope_type"] == "llama3":
            stretched = self.model.model.rotary_emb.inv_freq
            plain = self.model.config.rope_parameters["rope_theta"] ** -torch.arange(0, 1, 1 / len(stretched))
            self.tensors["rope_freqs.weight"] = (plain / stretched).numpy(), Type.F32

    def write(self, path, tensors_per_part=0, **options):
        """Returns the first part."""
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=tensors_per_part, **options)
        for key, value in self.keys.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        return finish(writer, path)

    def _add(self, key, tensor):
        config = self.model.config
        block = f"blk.{key.split('.')[2]}" if ".layers." in key else None
        if key.endswith("gate_up_proj") and self.fused_experts:
            self._store(f"{block}.ffn_gate_up_exps.weight", tensor)
        elif key.endswith("gate_up_proj"):
            for name, half in zip(["gate", "up"], tensor.chunk(2, dim=1), strict=True):
                self._store(f"{block}.ffn_{name}_exps.weight", half)
        elif key.endswith("experts.down_proj"):
            self._store(f"{block}.ffn_down_exps.weight", tensor)
        elif key.endswith("e_score_correction_bias"):
            self._store(f"{block}.exp_probs_b.bias", tensor)
        elif "kv_b_proj" in key and "k_b" in self.up:
            keys, values = tensor.unflatten(0, (config.num_attention_heads, -1)).chunk(2, dim=1)
            self._store(f"{block}.attn_k_b.weight", keys.transpose(1, 2))
            self._store(f"{block}.attn_v_b.weight", values)
            if "kv_b" in self.up:
                self.tensors[f"{block}.attn_kv_b.weight"] = tensor.numpy(), Type.F32
        elif self.architecture == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            paired = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            self._store(self.names.get_name(key, [".weight"]), paired, tensor.shape)
        elif not (key == "lm_head.weight" and config.tie_word_embeddings):
            self._store(self.names.get_name(key, [".weight", ".bias"]), tensor)

    def _store(self, name, view, shape=None):
        """Replace the values behind `view` with those of random blocks."""
        shape = tuple(shape or view.shape)
        if len(shape) == 1 or "gate_inp" in name:
            self.tensors[name] = view.numpy(), Type.F32
            return
        gate = self.tensors.get(name.replace("ffn_up", "ffn_gate"))
        fitting = (Type[kind] for kind in self.types if shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0] == 0)
        kind = gate[1] if gate and "shexp" not in name else next(fitting)  # The shared experts' pair differs.
        data = random_blocks(kind, shape, float(view.std()), seed=len(self.tensors))
        view.copy_(torch.from_numpy(gguf.quants.dequantize(data, kind)).view(view.shape))
        self.tensors[name] = data, kind


def finish(writer, path):
    """Write the file, and return its first part."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def model_keys(config, architecture, has_mla_keys):
    rope = config.rope_parameters
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": rope["rope_theta"],
    }
    if architecture == "qwen3":
        keys["attention.key_length"] = config.head_dim
    if architecture in ("deepseek2", "mistral4", *SPARSE):
        keys |= deepseek_keys(config, rope, has_mla_keys)
    if architecture in SPARSE:
        keys["attention.indexer.head_count"] = config.index_n_heads
        keys["attention.indexer.key_length"] = config.index_head_dim
        keys["attention.indexer.top_k"] = config.index_topk
    if architecture == "glm-dsa":
        keys["attention.indexer.types"] = [kind == "full" for kind in config.indexer_types]
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def deepseek_keys(config, rope, has_mla_keys):
    suffix = "_mla" if has_mla_keys else ""
    keys = {
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_shared_count": config.n_shared_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "rope.dimension_count": config.qk_rope_head_dim,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_beta_fast": rope.get("beta_fast", 32.0),
        "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"],
    }
    keys[f"attention.key_length{suffix}"] = config.qk_nope_head_dim + config.qk_rope_head_dim
    keys[f"attention.value_length{suffix}"] = config.v_head_dim
    if config.model_type == "mistral4":
        keys["expert_weights_norm"] = config.norm_topk_prob
    elif config.model_type != "deepseek_v2":
        keys |= {"expert_gating_func": 2, "expert_weights_norm": config.norm_topk_prob}
    return keys


def tokenizer_keys():
    """Of `tiny.byte_tokenizer`, with one merge."""
    vocabulary = tiny.byte_tokenizer().get_vocab()
    tokens = [*sorted(vocabulary, key=vocabulary.get), "ab"]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": [3] * 3 + [1] * 257, "merges": ["a b"]}
    keys |= {"bos_token_id": 0, "eos_token_id": 1}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": tiny.TEMPLATE}
