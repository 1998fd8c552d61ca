"""The parts of a GGUF file's config that families share."""

from collections.abc import Callable

from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config, rotary
from latentserve.workers.protocol.startup import StartupError

# A reader takes the header, the architecture's own keys and the common config, and returns the rest of the config.
GgufReader = Callable[[GgufHeader, Metadata, Config], Config]

CHANGES = "gguf_changes"  # A key of our own in the config. It lists how the converter has rearranged the tensors.
SOFTMAX = 1
SIGMOID = 2
SQRT_SOFTPLUS = 4
NO_LIMIT = 3e38
# Older files do not say how experts are grouped. These are DeepSeek V2's and V3's groups, by (layers, experts).
PUBLISHED_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}
# Keys that change the arithmetic in ways the decoder does not implement, with the values that it does.
FIXED = {"rope.scaling.yarn_ext_factor": 1, "attention.causal": 1}


def read_config(header: GgufHeader, reader: GgufReader) -> Config:
    keys = header.metadata.under(header.metadata.text("general.architecture"))
    for key, supported in FIXED.items():
        keys.refuse_unless(key, supported)
    config = common(header, keys)
    config |= reader(header, keys, config)
    if "llama_4_scaling_beta" not in config.get("rope_parameters", {}):
        keys.refuse_unless("attention.temperature_scale", 0)
    return config


def common(header: GgufHeader, keys: Metadata) -> Config:
    if "token_embd.weight" not in header.tensors:
        raise StartupError(f"{keys.file} lacks the tensor token_embd.weight.")
    blocks = keys.integer("block_count", most=len(header.tensors))
    has_dense_width = "feed_forward_length" in keys or "expert_feed_forward_length" not in keys
    is_float32 = all(entry.type.name in ("F32", "I32") for entry in header.tensors.values())
    return {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "max_position_embeddings": keys.integer("context_length"),
        "num_hidden_layers": blocks - keys.integer("nextn_predict_layers", 0, most=blocks - 1),
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length" if has_dense_width else "expert_feed_forward_length"),
        "num_attention_heads": keys.integer("attention.head_count"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "dtype": "float32" if is_float32 else "bfloat16",
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def grouped(header: GgufHeader, keys: Metadata, config: Config) -> Config:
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


def latent(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    """Files with `attn_k_b` give the cache's widths as the key's and value's, and a head's own under `_mla`."""
    heads = config["num_attention_heads"]
    rope = keys.integer("rope.dimension_count", least=0)
    is_transposed = any(name.endswith(".attn_k_b.weight") for name in header.tensors)
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    return {
        "num_key_value_heads": heads,
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "qk_nope_head_dim": keys.integer(f"attention.key_length{suffix}", least=rope + 1) - rope,
        "qk_rope_head_dim": rope,
        "v_head_dim": keys.integer(f"attention.value_length{suffix}", config["hidden_size"] // heads),
        "rope_parameters": rotary(header, keys, rope),
        CHANGES: ["key_up_transposed"] if is_transposed else [],
    }


def recurrent_layers(keys: Metadata, config: Config) -> list[bool]:
    """Whether each layer of a hybrid is recurrent, which a file marks by giving it no key heads."""
    heads = keys.numbers("attention.head_count_kv", keys.integer("block_count"), 1)
    return [count == 0 for count in heads[: config["num_hidden_layers"]]]


def hyper_connections(keys: Metadata) -> Config:
    return {
        "hc_mult": keys.integer("hyper_connection.count"),
        "hc_sinkhorn_iters": keys.integer("hyper_connection.sinkhorn_iterations"),
        "hc_eps": keys.number("hyper_connection.epsilon"),
    }


def swiglu_limit(keys: Metadata) -> float:
    """The limit of a family that has only one, which a file repeats for each layer."""
    count = keys.integer("block_count")
    limits = keys.numbers("swiglu_clamp_exp", count, 0.0)
    if len({*limits, *keys.numbers("swiglu_clamp_shexp", count, limits[0])}) > 1:
        raise keys.invalid("swiglu_clamp_exp", "the same for all layers and for the shared experts")
    return float(limits[0]) or NO_LIMIT


def mixture(header: GgufHeader, keys: Metadata, config: Config) -> Config:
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
