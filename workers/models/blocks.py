"""From config.json, as published, to an architecture. A family is a few small mappings of transformers' config."""

import math
from collections.abc import Callable
from typing import Any

import transformers

from latentserve.kernels.types import Routing
from latentserve.workers.models.multimodal import text_config
from latentserve.workers.checkpoint.schemes.methods import declared_scheme
from latentserve.workers.models.spec import ModelSpec, Indexing
from latentserve.workers.models.refusals import SOFTMAX_ROUTED, refuse_unsupported
from latentserve.workers.layers.rotary import QueryScaling, Rotary
from latentserve.workers.protocol.startup import StartupError

Fields = dict[str, Any]
# The decoder needs no token IDs, so a strange one need not fail transformers' validation.
NO_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])


def declares(config: Any, setting: str) -> bool:
    """A config keeps any key of config.json, but transformers' model reads only those of its own class."""
    return hasattr(type(config), setting)


def common(config: Any) -> Fields:
    rope = config.rope_parameters
    stretched = rope["rope_type"] == "yarn" and (rope.get("factor") or 1) * rope["original_max_position_embeddings"]
    biased = declares(config, "attention_bias") and bool(config.attention_bias)
    if declares(config, "mlp_bias") and config.mlp_bias:
        raise StartupError("config.json sets mlp_bias to True; only False is supported.")
    return {
        "vocabulary": config.vocab_size,
        "context": max(config.max_position_embeddings, int(stretched)),
        "layers": config.num_hidden_layers,
        "hidden": config.hidden_size,
        "epsilon": config.rms_norm_eps,
        "tied": config.tie_word_embeddings,
        "stored_dtype": str(config.dtype).removeprefix("torch."),
        "heads": config.num_attention_heads,
        "attention_bias": biased or config.model_type == "qwen2",
        "output_bias": biased,
        "mlp_width": config.intermediate_size,
        "dense_layers": config.num_hidden_layers,
    }


def latent(config: Any) -> Fields:
    # A family whose config class has no such setting ignores it.
    interleaved = bool(config.rope_interleave) if declares(config, "rope_interleave") else True
    interleaved &= config.model_type != "minicpm3"
    # Mistral Small 4 was trained with a softmax that YaRN leaves as it is, though transformers sharpens it.
    sharpens = bool(getattr(config, "apply_yarn_scaling", config.model_type != "mistral4"))
    return {
        "query_latent": config.q_lora_rank,
        "latent": config.kv_lora_rank,
        "nope": config.qk_nope_head_dim,
        "rope": config.qk_rope_head_dim,
        "value": config.v_head_dim,
        "rotary": Rotary.of(config, config.qk_rope_head_dim, interleaved, sharpens),
    }


def grouped(config: Any) -> Fields:
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    groups = config.num_key_value_heads
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if config.num_attention_heads % groups:
        raise ValueError(f"{groups} key-value heads do not divide {config.num_attention_heads} heads.")
    if len(kinds) > 1:
        raise StartupError("A sliding window in only some layers is not supported.")
    slides = config.model_type != "llama" and kinds == {"sliding_attention"}
    return dict.fromkeys(["latent", "rope", "value"], width) | {
        "grouped": True,
        "groups": groups,
        "rotary": Rotary.of(config, width, interleaved=False, sharpens=False),
        "window": config.sliding_window if slides else None,
        "head_norms": config.model_type == "qwen3",
    }


def indexed(config: Any) -> Fields:
    kinds = getattr(config, "indexer_types", None) or ["full"] * config.num_hidden_layers
    layers = tuple(layer for layer in range(config.num_hidden_layers) if kinds[layer] != "shared")
    if 0 not in layers:
        raise ValueError("indexer_types begins with a layer that shares an earlier layer's choice.")
    if not config.q_lora_rank:
        raise ValueError("an indexer reads the query latent, so it needs q_lora_rank.")
    if config.index_head_dim < config.qk_rope_head_dim or min(config.index_topk, config.index_n_heads) < 1:
        raise ValueError("index_topk and index_n_heads must be positive, and index_head_dim qk_rope_head_dim or more.")
    interleaved = config.model_type == "glm_moe_dsa"
    return {"indexing": Indexing(config.index_n_heads, config.index_head_dim, config.index_topk, interleaved, layers)}


def mixture(config: Any) -> Fields:
    kinds = config.mlp_layer_types if declares(config, "mlp_layer_types") else None
    dense = kinds.count("dense") if kinds else min(config.first_k_dense_replace or 0, config.num_hidden_layers)
    if kinds and "dense" in kinds[dense:]:
        raise StartupError("A dense layer after a sparse one is not supported.")
    return {
        "dense_layers": dense,
        "experts": config.n_routed_experts,
        "expert_width": config.moe_intermediate_size,
        "shared_width": config.moe_intermediate_size * (config.n_shared_experts or 0),
        "routing": routing(config) if dense < config.num_hidden_layers else None,
    }


def routing(config: Any) -> Routing:
    v2 = config.model_type == "deepseek_v2"
    if v2 and config.topk_method not in ("greedy", "group_limited_greedy"):
        raise StartupError(f"config.json sets topk_method to {config.topk_method!r}, which DeepSeek-V2 does not have.")
    if v2 and getattr(config, "norm_topk_prob", False):
        raise StartupError("config.json sets norm_topk_prob, which is not supported for DeepSeek-V2.")
    limited = config.n_group and not (v2 and config.topk_method == "greedy")
    groups, groups_chosen = (config.n_group, config.topk_group) if limited else (1, 1)
    chosen = config.num_experts_per_tok or 0
    experts = config.n_routed_experts
    if experts % groups or not 0 < chosen <= experts // groups * min(groups, groups_chosen):
        raise ValueError(f"{chosen} of {experts} experts cannot be chosen from {groups_chosen} of {groups} groups.")
    return Routing(
        chosen=chosen,
        groups=groups,
        groups_chosen=groups_chosen,
        best_per_group=2 if not v2 and experts > groups else 1,
        sigmoid=config.model_type not in SOFTMAX_ROUTED,
        normalize=not v2 and bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
    )


def scaled(config: Any) -> Fields:
    """MiniCPM scales what each block adds. Only norms read the sum, so the rest of it can be divided instead."""
    added = config.scale_depth / math.sqrt(config.num_hidden_layers)
    return {
        "embedding_scale": config.scale_emb / added,
        "epsilon": config.rms_norm_eps / added**2,
        "logit_scale": config.dim_model_base / config.hidden_size,
    }


def scaled_queries(config: Any) -> Fields:
    beta = config.rope_parameters.get("llama_4_scaling_beta")
    if not beta:
        return {}
    period = config.rope_parameters.get("original_max_position_embeddings")
    if not isinstance(period, int) or period < 1:
        raise ValueError("llama_4_scaling_beta needs a positive original_max_position_embeddings beside it.")
    return {"query_scaling": QueryScaling(float(beta), period)}


# By model_type: transformers' config class, and the mappings.
FAMILIES: dict[str, tuple[str, list[Callable[[Any], Fields]]]] = {
    "deepseek_v2": ("DeepseekV2Config", [latent, mixture]),
    "deepseek_v3": ("DeepseekV3Config", [latent, mixture]),
    "deepseek_v32": ("DeepseekV32Config", [latent, indexed, mixture]),
    "glm_moe_dsa": ("GlmMoeDsaConfig", [latent, indexed, mixture]),
    "kimi_k2": ("DeepseekV3Config", [latent, mixture]),
    "glm4_moe_lite": ("Glm4MoeLiteConfig", [latent, mixture]),
    "mistral4": ("Mistral4Config", [latent, mixture, scaled_queries]),
    "minicpm3": ("MiniCPM3Config", [latent, scaled]),
    "youtu": ("YoutuConfig", [latent]),
    "youtu_llm": ("YoutuConfig", [latent]),
    "llama": ("LlamaConfig", [grouped]),
    "mistral": ("MistralConfig", [grouped]),
    "qwen2": ("Qwen2Config", [grouped]),
    "qwen3": ("Qwen3Config", [grouped]),
}


def parse(published: Fields) -> ModelSpec:
    raw = text_config(published)
    refuse_unsupported(raw, FAMILIES)
    scheme = declared_scheme(raw)
    kind, mappings = FAMILIES[raw["model_type"]]
    settings = {key: value for key, value in raw.items() if key != "model_type"} | NO_TOKENS
    try:
        config = getattr(transformers, kind).from_dict(settings)
        fields = {name: value for mapping in [common, *mappings] for name, value in mapping(config).items()}
        quantisation = scheme.quantisation(fields.get("experts", 0)) if scheme else None
        predicts = bool(raw.get("num_nextn_predict_layers") or raw.get("num_mtp_layers"))
        return ModelSpec(**fields, quantisation=quantisation, predicts=predicts)
    except StartupError:
        raise
    except Exception as error:  # transformers raises several unrelated types for a bad field.
        raise StartupError(f"config.json is not valid: {' '.join(str(error).split())}") from error
