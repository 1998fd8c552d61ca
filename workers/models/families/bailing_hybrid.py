"""Ling 3: Kimi Delta Attention, with gated latent attention in every sixth layer, and experts clamped by layer."""

from dataclasses import replace
from typing import Any

from latentserve.kernels.types import SWIGLU, Activation, Gating
from latentserve.workers.layers.moe.spec import MoeSpec
from latentserve.workers.layers.spec import BlockSpec
from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.names import KDA_NAMES, Rename
from latentserve.workers.models.spec import LayerSpec, ModelSpec
from latentserve.workers.protocol.startup import StartupError

# The publisher's code has these switches, and transformers ignores them. Each has this value in Ling 3.
FIXED = {
    "score_function": "sigmoid",
    "gated_attention_proj_granularity_type": "head_wise",
    "no_kda_lora": True,
    "linear_silu": True,
    **dict.fromkeys(["use_mla_nope", "use_nGPT", "scale_router_input", "value_norm", "up_proj_norm"], False),
}
RENAMES = (
    *KDA_NAMES,
    Rename(r"^model\.word_embeddings\.", "model.embed_tokens."),
    Rename(r"\.attention\.", ".self_attn."),
    Rename(r"\.dense\.", ".o_proj."),
    Rename(r"\.expert_bias$", ".e_score_correction_bias"),
    Rename(r"\.final_layernorm\.", ".shared_head.norm."),
    Rename(r"\.layer_output_norm\.", ".nextn.shared_head_norm."),
)


def spec(config: Any) -> ModelSpec:
    refuse_relatives(config)
    # The factor is a share of KDA's head. All of latent attention's rotary part turns, whatever it says.
    share = config.rope_parameters.get("partial_rotary_factor", 1)
    mla = replace(blocks.mla(config, rotary_share=share), output_gates=1)
    lower_bound = config.kda_lower_bound if config.kda_safe_gate else None
    kda = replace(blocks.kda(config), lower_bound=lower_bound, full_decay=True, full_gate=True)
    mixers = blocks.hybrid(config, kda, mla)
    mlps = blocks.mixture(config)
    model = blocks.decoder(config, mixers, list(map(clamped, mlps, config.swiglu_limits, config.swiglu_limits_shared)))
    return replace(model, mtp_layer=LayerSpec(mla, mlps[-1]))  # The lists of limits end before that layer.


def refuse_relatives(config: Any) -> None:
    if any("V2" in name for name in config.architectures or []):
        raise StartupError("Ling 2.5 and 2.6 are not supported: their linear attention is not Ling 3's.")


def clamped(mlp: BlockSpec, routed_limit: float, shared_limit: float) -> BlockSpec:
    if not isinstance(mlp, MoeSpec):
        return mlp
    return replace(mlp, activation=activation(routed_limit), shared_activation=activation(shared_limit))


def activation(limit: float) -> Activation:
    if not limit >= 0:
        raise ValueError(f"a SwiGLU limit is {limit}; it must be positive, or 0 for none.")
    return Activation(Gating.CLAMPED_SILU, float(limit), float(limit)) if limit else SWIGLU


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    """A file of the vision model also has M-RoPE's sections. For text, all sections have the same position."""
    keys.refuse_unless("expert_gating_func", gguf.SIGMOID)
    found = gguf.mixture(header, keys, config)

    def limits(key: str) -> list[float]:
        return keys.numbers(key, keys.integer("block_count"), 0.0)[: config["num_hidden_layers"]]

    is_recurrent = gguf.recurrent_layers(keys, config)
    return found | {
        "model_type": "bailing_hybrid",
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_recurrent],
        "num_local_experts": keys.integer("expert_count"),
        "head_dim": keys.integer("kda.head_dim"),
        "short_conv_kernel_size": keys.integer("ssm.conv_kernel"),
        "kda_safe_gate": keys.flag("kda.safe_gate", True),
        "kda_lower_bound": keys.number("kda.gate_lower_bound", least=-1e3),
        "expert_swiglu_limit_list": limits("swiglu_clamp_exp"),
        "share_expert_swiglu_limit_list": limits("swiglu_clamp_shexp"),
    }


FAMILY = Family(("bailing_hybrid",), "BailingHybridConfig", spec, {"bailingmoe3": from_gguf}, RENAMES, fixed=FIXED)
