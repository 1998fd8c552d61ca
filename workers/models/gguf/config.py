"""From a GGUF file's metadata to the config.json that the model was converted from."""

from collections.abc import Callable

from latentserve.workers.checkpoint.gguf.header import Header
from latentserve.workers.models.gguf.metadata import Metadata, shown
from latentserve.workers.models.gguf.rotary import Config, rotary
from latentserve.workers.models.refusals import RELATIVES
from latentserve.workers.protocol.startup import StartupError

SOFTMAX = 1
SIGMOID = 2
# Older files do not say how experts are grouped. By layers and experts: DeepSeek V2's groups, and V3's.
PUBLISHED_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}
# Keys that change the arithmetic in ways the decoder does not implement, with the values that it does.
FIXED = {"rope.scaling.yarn_ext_factor": 1, "attention.causal": 1}
REFUSED = {
    "deepseek4": ": ".join(RELATIVES["deepseek_v4"]),
    "kimi-linear": ": ".join(RELATIVES["kimi_linear"]),
}
GLM_5_2_CONTEXT = 1 << 20
# The converter drops these two settings.
MISTRAL_4_QUERY_SCALING = 0.1
MISTRAL_7B_WINDOW = 4096
MISTRAL_7B = (32, 14336, 32768, 10000)  # Layers, MLP width, context and rotary base of v0.1. Later ones have no window.


def config_of(header: Header) -> Config:
    name = header.metadata.text("general.architecture")
    if header.metadata.text("general.type", "model") == "adapter":
        raise StartupError(f"{header.metadata.file} is a LoRA adapter, not a model; merge it into its base model.")
    if name not in ARCHITECTURES:
        reason = f" ({REFUSED[name]})" if name in REFUSED else ""
        raise StartupError(
            f"{header.metadata.file} has the architecture {shown(name)}, which is not supported{reason}; "
            f"these are: {', '.join(ARCHITECTURES)}."
        )
    keys = header.metadata.under(name)
    for key, supported in FIXED.items():
        keys.refuse_unless(key, supported)
    config = common(header, keys)
    config |= ARCHITECTURES[name](header, keys, config)
    if config["model_type"] != "mistral4":
        keys.refuse_unless("attention.temperature_scale", 0)
    return config


def common(header: Header, keys: Metadata) -> Config:
    if "token_embd.weight" not in header.tensors:
        raise StartupError(f"{keys.file} lacks the tensor token_embd.weight.")
    blocks = keys.integer("block_count", most=len(header.tensors))
    is_float32 = all(entry.type.name == "F32" for entry in header.tensors.values())
    return {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "max_position_embeddings": keys.integer("context_length"),
        "num_hidden_layers": blocks - keys.integer("nextn_predict_layers", 0, most=blocks - 1),
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_attention_heads": keys.integer("attention.head_count"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "dtype": "float32" if is_float32 else "bfloat16",
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def llama(header: Header, keys: Metadata, config: Config) -> Config:
    if keys.integer("expert_count", 0):
        raise StartupError(f"{keys.file} is a Mixtral, a llama with experts, which is not supported.")
    found = grouped(header, keys, config)
    sizes = (config[name] for name in ("num_hidden_layers", "intermediate_size", "max_position_embeddings"))
    is_mistral_7b = (*sizes, found["rope_parameters"]["rope_theta"]) == MISTRAL_7B
    window = keys.integer("attention.sliding_window", MISTRAL_7B_WINDOW if is_mistral_7b else 0, least=0)
    return found | {"model_type": "mistral", "sliding_window": window} if window else found


def grouped(header: Header, keys: Metadata, config: Config) -> Config:
    heads = config["num_attention_heads"]
    width = keys.integer("attention.key_length", config["hidden_size"] // heads)
    if keys.integer("rope.dimension_count", width) != width:
        raise keys.invalid("rope.dimension_count", f"a head's whole width, {width}")
    return {
        "model_type": header.metadata.text("general.architecture"),
        "num_key_value_heads": keys.integer("attention.head_count_kv", heads),
        "head_dim": width,
        "rope_parameters": rotary(header, keys, width),
    }


def latent(header: Header, keys: Metadata, config: Config) -> Config:
    """Files with `attn_k_b` give the cache's widths as the key's and value's, and a head's own under `_mla`."""
    heads = config["num_attention_heads"]
    rope = keys.integer("rope.dimension_count")
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    return {
        "num_key_value_heads": heads,
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "qk_nope_head_dim": keys.integer(f"attention.key_length{suffix}", least=rope + 1) - rope,
        "qk_rope_head_dim": rope,
        "v_head_dim": keys.integer(f"attention.value_length{suffix}", config["hidden_size"] // heads),
        "rope_parameters": rotary(header, keys, rope),
    }


def minicpm3(header: Header, keys: Metadata, config: Config) -> Config:
    """The file leaves out the scales, which llama.cpp has built in."""
    scales = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256}
    return latent(header, keys, config) | scales | {"model_type": "minicpm3"}


def deepseek2(header: Header, keys: Metadata, config: Config) -> Config:
    """Files of V3.2 and of Mistral's mixtures may have this architecture too."""
    if "blk.0.indexer.attn_k.weight" in header.tensors:
        is_glm = header.metadata.text("tokenizer.ggml.pre", "") == "glm4"
        return (glm_dsa if is_glm else deepseek32)(header, keys, config)
    return (mistral4 if keys.number("attention.temperature_scale", 0) else mixture)(header, keys, config)


def mixture(header: Header, keys: Metadata, config: Config) -> Config:
    layers = config["num_hidden_layers"]
    experts = keys.integer("expert_count", 0)
    dense = keys.integer("leading_dense_block_count", 0)
    if not experts or dense >= layers:
        return latent(header, keys, config) | {"model_type": "youtu"}
    # The first files of GLM-4.7-Flash name no gating function, but only a sigmoid comes with this bias.
    has_bias = f"blk.{dense}.exp_probs_b.bias" in header.tensors
    gating = keys.integer("expert_gating_func", 0, most=SIGMOID) or (SIGMOID if has_bias else SOFTMAX)
    groups, groups_chosen = PUBLISHED_GROUPS.get((layers, experts), (1, 1))
    groups = keys.integer("expert_group_count", groups, least=0) or 1
    return latent(header, keys, config) | {
        "model_type": "deepseek_v3" if gating == SIGMOID else "deepseek_v2",
        "first_k_dense_replace": dense,
        "n_routed_experts": experts,
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "n_shared_experts": keys.integer("expert_shared_count", 0),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": keys.flag("expert_weights_norm"),
        "topk_method": "group_limited_greedy" if groups > 1 else "greedy",
        "n_group": groups,
        "topk_group": keys.integer("expert_group_used_count", groups_chosen, least=0) or 1,
    }


def mistral4(header: Header, keys: Metadata, config: Config) -> Config:
    """Mistral's YaRN leaves the softmax scale alone, which the file does not record."""
    found = mixture(header, keys, config)
    if found["model_type"] != "deepseek_v2":
        raise StartupError(f"{keys.file} has Mistral's attention without its softmax router, which is not supported.")
    rope = found["rope_parameters"]
    period = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
    if keys.integer("attention.temperature_length", period) != period:
        raise keys.invalid("attention.temperature_length", f"the original context, {period}")
    beta = keys.number("attention.temperature_scale", MISTRAL_4_QUERY_SCALING)
    return found | {
        "model_type": "mistral4",
        "apply_yarn_scaling": False,
        "rope_parameters": rope | {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period},
    }


def deepseek32(header: Header, keys: Metadata, config: Config) -> Config:
    return mixture(header, keys, config) | {
        "model_type": "deepseek_v32",
        "index_n_heads": keys.integer("attention.indexer.head_count"),
        "index_head_dim": keys.integer("attention.indexer.key_length"),
        "index_topk": keys.integer("attention.indexer.top_k"),
    }


def glm_dsa(header: Header, keys: Metadata, config: Config) -> Config:
    """The first files of GLM-5.2 do not say which layers share a choice. llama.cpp knows them by their context."""
    found = deepseek32(header, keys, config) | {"model_type": "glm_moe_dsa"}
    if "attention.indexer.types" not in keys and config["max_position_embeddings"] >= GLM_5_2_CONTEXT:
        return found | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    has_indexer = keys.numbers("attention.indexer.types", config["num_hidden_layers"], 1)
    return found | {"indexer_types": ["full" if each else "shared" for each in has_indexer]}


ARCHITECTURES: dict[str, Callable[[Header, Metadata, Config], Config]] = {
    "deepseek2": deepseek2,
    "deepseek32": deepseek32,
    "glm-dsa": glm_dsa,
    "llama": llama,
    "minicpm3": minicpm3,
    "mistral4": mistral4,
    "qwen2": grouped,
    "qwen3": grouped,
}
