"""A checkpoint's config.json as the numbers that the decoder needs. A family is a small mapping onto them."""

from dataclasses import dataclass
from typing import Any

import transformers

from latentserve.kernels.types import Routing
from latentserve.workers.messages import StartupError
from latentserve.workers.model.rotary import Rotary

FAMILIES = {"deepseek_v2": "DeepseekV2Config", "deepseek_v3": "DeepseekV3Config"}
# Settings that change the arithmetic in ways the decoder does not implement, with the values that it does.
FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "moe_layer_freq": 1}


@dataclass(frozen=True, slots=True)
class Architecture:
    vocabulary: int
    context: int
    layers: int
    hidden: int
    epsilon: float
    tied: bool
    stored_dtype: str

    heads: int
    query_latent: int | None
    latent: int
    nope: int  # The part of a key that carries no position.
    rope: int
    value: int
    rotary: Rotary

    mlp_width: int
    dense_layers: int
    experts: int
    expert_width: int
    shared_width: int
    routing: Routing

    @property
    def scale(self) -> float:
        return (self.nope + self.rope) ** -0.5 * self.rotary.softmax_factor

    def context_under(self, max_context: int | None) -> int:
        if max_context and max_context > self.context:
            raise StartupError(f"--max-context is {max_context:,}, but the model's context is {self.context:,}.")
        return max_context or self.context


def parse(raw: dict[str, Any]) -> Architecture:
    refuse_unsupported(raw)
    try:
        return translate(getattr(transformers, FAMILIES[raw["model_type"]]).from_dict(raw))
    except StartupError:
        raise
    except Exception as error:  # transformers raises several unrelated types for a bad field.
        raise StartupError(f"config.json is not valid: {' '.join(str(error).split())}") from error


def refuse_unsupported(raw: dict[str, Any]) -> None:
    if str(raw.get("model_type")) not in FAMILIES:
        raise StartupError(f"The model type {raw.get('model_type')!r} is not supported; use {' or '.join(FAMILIES)}.")
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        raise StartupError(f"The quantisation {method!r} is not supported; use a bf16 or float32 checkpoint.")
    scoring = "softmax" if raw["model_type"] == "deepseek_v2" else "sigmoid"
    for name, supported in (FIXED | {"scoring_func": scoring}).items():
        if raw.get(name) not in (None, supported):
            raise StartupError(f"config.json sets {name} to {raw[name]!r}; only {supported!r} is supported.")


def translate(config: Any) -> Architecture:
    return Architecture(
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        epsilon=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        stored_dtype=str(config.dtype).removeprefix("torch."),
        heads=config.num_attention_heads,
        query_latent=config.q_lora_rank,
        latent=config.kv_lora_rank,
        nope=config.qk_nope_head_dim,
        rope=config.qk_rope_head_dim,
        value=config.v_head_dim,
        rotary=Rotary.of(config),
        mlp_width=config.intermediate_size,
        dense_layers=config.first_k_dense_replace or 0,
        experts=config.n_routed_experts,
        expert_width=config.moe_intermediate_size,
        shared_width=config.moe_intermediate_size * (config.n_shared_experts or 0),
        routing=routing(config),
    )


def routing(config: Any) -> Routing:
    v3 = config.model_type != "deepseek_v2"
    if not v3 and config.topk_method not in ("greedy", "group_limited_greedy"):
        raise StartupError(f"config.json sets topk_method to {config.topk_method!r}, which DeepSeek-V2 does not have.")
    grouped = (v3 or config.topk_method != "greedy") and config.n_group
    groups, groups_chosen = (config.n_group, config.topk_group) if grouped else (1, 1)
    chosen, experts = config.num_experts_per_tok or 0, config.n_routed_experts
    sparse = (config.first_k_dense_replace or 0) < config.num_hidden_layers
    if sparse and (experts % groups or not 0 < chosen <= experts // groups * min(groups, groups_chosen)):
        raise ValueError(f"{chosen} of {experts} experts cannot be chosen from {groups_chosen} of {groups} groups.")
    return Routing(
        chosen=chosen,
        groups=groups,
        groups_chosen=groups_chosen,
        best_per_group=2 if v3 and experts > groups else 1,
        sigmoid=v3,
        normalize=v3 and bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
    )
