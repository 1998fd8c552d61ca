"""DeepSeek V4: a window beside compressed rows, hyper-connections, and first layers that route by token ID."""

from dataclasses import replace
from typing import Any

from latentserve.kernels.types import Scoring
from latentserve.workers.layers.moe.spec import HashMoeSpec, MoeSpec
from latentserve.workers.models import blocks, compressed_blocks, v4_drafters
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config, rotary
from latentserve.workers.models.names import HYPER_NAMES, MIXTRAL_NAMES, Rename
from latentserve.workers.models.spec import LayerSpec, ModelSpec

NOT_GGUF = r"^(?!blk\.|output\.|token_embd\.)(.+)"  # GGUF has some of DeepSeek's names, and they must stay.
RENAMES = (
    *HYPER_NAMES,
    Rename(r"^(model\.)?hc_head(\.hc)?_", "hc_head_"),
    Rename(r"^(model\.)?embed\.", "model.embed_tokens."),
    Rename(r"^head\.", "lm_head."),
    Rename(r"\.attn\.", ".self_attn."),
    Rename(r"\.ffn\.", ".mlp."),
    Rename(rf"{NOT_GGUF}\.attn_norm\.", r"\1.input_layernorm."),
    Rename(rf"{NOT_GGUF}\.ffn_norm\.", r"\1.post_attention_layernorm."),
    Rename(rf"{NOT_GGUF}\.scale$", r"\1.weight_scale_inv"),
    Rename(r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    *MIXTRAL_NAMES,
    *compressed_blocks.RENAMES,
    *v4_drafters.RENAMES,
)


def spec(config: Any) -> ModelSpec:
    moe = mixture(config)
    by_token = HashMoeSpec(**vars(moe), vocabulary=config.vocab_size)
    mlps = [by_token if kind == "hash_moe" else moe for kind in config.mlp_layer_types]
    window = compressed_blocks.window(config)
    model = blocks.decoder(config, compressed_blocks.mixers(config, window), mlps)
    model = replace(model, residual=replace(blocks.hyper(config), learned_head=True))
    if getattr(config, "dspark_block_size", 0):
        return v4_drafters.with_dspark(model, config, window, moe, reads_outputs=True)
    return v4_drafters.with_mtp_layer(model, LayerSpec(window, moe))


def mixture(config: Any) -> MoeSpec:
    """As in transformers, the weights are normalized and one expert is shared, whatever the config says."""
    scoring = Scoring.SIGMOID if config.scoring_func == "sigmoid" else Scoring.SQRT_SOFTPLUS
    moe = blocks.mixture(config, scoring, grouped=False, activation=blocks.clamped_inputs(config))[0]
    assert isinstance(moe, MoeSpec)
    return replace(moe, routing=replace(moe.routing, normalize=True), shared_width=moe.width)


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    keys.refuse_unless("expert_gating_func", gguf.SQRT_SOFTPLUS)
    keys.refuse_unless("expert_weights_norm", True)
    layers = config["num_hidden_layers"]
    if f"blk.{layers}.nextn.eh_proj.weight" not in header.tensors:  # Some files count an MTP layer that they lack.
        layers = keys.integer("block_count")
    rope = keys.integer("rope.dimension_count")
    rope_parameters = rotary(header, keys, rope)
    width = keys.integer("expert_feed_forward_length")
    return gguf.hyper_connections(keys) | {
        "model_type": "deepseek_v4",
        "num_hidden_layers": layers,
        "head_dim": keys.integer("attention.key_length"),
        "qk_rope_head_dim": rope,
        "q_lora_rank": keys.integer("attention.q_lora_rank"),
        "o_groups": keys.integer("attention.output_group_count"),
        "o_lora_rank": keys.integer("attention.output_lora_rank"),
        "sliding_window": keys.integer("attention.sliding_window"),
        "compress_ratios": keys.numbers("attention.compress_ratios", layers, 0, padded=True),
        "rope_theta": rope_parameters["rope_theta"],
        "rope_parameters": rope_parameters,
        "compress_rope_theta": keys.number("attention.compress_rope_freq_base", least=2),
        "index_n_heads": keys.integer("attention.indexer.head_count"),
        "index_head_dim": keys.integer("attention.indexer.key_length"),
        "index_topk": keys.integer("attention.indexer.top_k"),
        "num_hash_layers": keys.integer("hash_layer_count", least=0),
        "n_routed_experts": keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "intermediate_size": width,  # This is another name for the next.
        "moe_intermediate_size": width,
        "routed_scaling_factor": keys.number("expert_weights_scale"),
        "swiglu_limit": gguf.swiglu_limit(keys),
    }


# SGLang's copy in FP8 has the second model type.
FAMILY = Family(("deepseek_v4", "deepseek_ref"), "DeepseekV4Config", spec, {"deepseek4": from_gguf}, RENAMES)
