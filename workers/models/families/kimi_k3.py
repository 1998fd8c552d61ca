"""Kimi K3: Kimi Linear with attention over depth, latent experts and output gates. K3.1 adds an indexer.

Its config says `kimi_linear`, but transformers' class of that name lacks all of these, so this file reads the config.
"""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from latentserve.kernels.types import Activation, Gating
from latentserve.workers.layers.depth.spec import DepthSpec
from latentserve.workers.layers.mla.spec import MlaSpec
from latentserve.workers.layers.moe.spec import LatentMoeSpec, MoeSpec
from latentserve.workers.layers.sparse.spec import SparseSpec
from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.names import MIXTRAL_NAMES
from latentserve.workers.models.spec import ModelSpec

MARKS = (
    "attn_res_block_size",
    "routed_expert_hidden_size",
    "mla_use_output_gate",
    "activation_situ_beta",
    "dsa_config",
)
FIXED = {"hidden_act": "situ", "moe_router_activation_func": "sigmoid", "mla_use_nope": True}
FIXED_IN_INDEXER = {"index_rope_dim": 0, "index_k_norm_type": "layernorm", "index_topk_freq": 1}
SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "q_lora_rank",
    "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "max_position_embeddings", "num_experts",
    "num_experts_per_token", "moe_intermediate_size", "routed_expert_hidden_size", "attn_res_block_size",
)  # fmt: skip


def spec(stated: Config) -> ModelSpec:
    config = with_usual_names(stated)
    linear = stated["linear_attn_config"]
    bound = linear.get("gate_lower_bound")
    kda = replace(blocks.kda(config), lower_bound=None if bound is None else float(bound))
    if linear.get("use_full_rank_gate"):
        kda = replace(kda, full_gate=True, gguf_gate="ssm_g")
    mla = blocks.mla(config, rotates=False)
    if stated.get("mla_use_output_gate"):
        mla = replace(mla, output_gates=mla.value)
    if stated.get("dsa_config"):
        mla = with_indexer(mla, stated["dsa_config"], config)

    limits = (float(positive(stated, key, float)) for key in ("activation_situ_beta", "activation_situ_linear_beta"))
    latent = {"latent": config.routed_expert_hidden_size, "epsilon": config.rms_norm_eps}
    mlps = blocks.mixture(config, activation=Activation(Gating.SITU, *limits))
    mlps = [LatentMoeSpec(**vars(mlp), **latent) if isinstance(mlp, MoeSpec) else mlp for mlp in mlps]
    joined = blocks.converted(config, "joined_queries")
    depth = DepthSpec(config.hidden_size, config.rms_norm_eps, len(mlps), config.attn_res_block_size, joined)
    return replace(blocks.decoder(config, blocks.hybrid(config, kda, mla), mlps), residual=depth)


def with_usual_names(stated: Config) -> SimpleNamespace:
    """Check the config, and give its settings the names that `blocks` reads. The defaults are Moonshot's."""
    sizes = {key: positive(stated, key) for key in SIZES}
    linear = stated.get("linear_attn_config") or {}
    if stated.get("hidden_act") != "situ" or not stated.get("latent_moe_use_norm") or not linear.get("kda_layers"):
        raise ValueError("Kimi K3 needs hidden_act 'situ', latent_moe_use_norm, and kda_layers in linear_attn_config.")
    numbers = range(1, sizes["num_hidden_layers"] + 1)  # Its lists of layers count from 1.
    return SimpleNamespace(
        **sizes,
        layer_types=["linear_attention" if number in linear["kda_layers"] else "full_attention" for number in numbers],
        linear_num_heads=positive(linear, "num_heads"),
        linear_head_dim=positive(linear, "head_dim"),
        linear_conv_kernel_dim=positive(linear, "short_conv_kernel_size"),
        first_k_dense_replace=stated.get("first_k_dense_replace"),
        n_routed_experts=sizes["num_experts"],
        num_experts_per_tok=sizes["num_experts_per_token"],
        n_shared_experts=int(stated.get("num_shared_experts") or 0),
        n_group=int(stated.get("num_expert_group") or 1),
        topk_group=int(stated.get("topk_group") or 1),
        norm_topk_prob=stated.get("moe_renormalize", True) and sizes["num_experts_per_token"] > 1,
        routed_scaling_factor=float(positive({"routed_scaling_factor": 1} | stated, "routed_scaling_factor", float)),
        rms_norm_eps=float(positive({"rms_norm_eps": 1e-6} | stated, "rms_norm_eps", float)),
        tie_word_embeddings=bool(stated.get("tie_word_embeddings")),
        dtype=stated.get("dtype") or stated.get("torch_dtype"),
        gguf_changes=stated.get(gguf.CHANGES, ()),
    )


def positive(settings: Config, key: str, kind: type = int) -> Any:
    value: Any = settings.get(key)
    if type(value) not in (int, kind) or not 0 < value < 1 << 31:
        raise ValueError(f"{key} is {value!r}; Kimi K3 needs a positive {'whole ' * (kind is int)}number.")
    return value


def with_indexer(mla: MlaSpec, indexer: Config, config: SimpleNamespace) -> SparseSpec:
    """The indexer shares attention's rotary table, so it is unrotated too."""
    for key, supported in FIXED_IN_INDEXER.items():
        if indexer.get(key, supported) != supported:
            raise ValueError(f"{key} is {indexer[key]!r}; only {supported!r} is supported.")
    full = [number for number, kind in enumerate(config.layer_types, 1) if kind == "full_attention"]
    if sorted(indexer.get("dsa_layers", full)) != full or positive(indexer, "index_head_dim") < mla.rope:
        raise ValueError("dsa_layers must be all the full layers, and index_head_dim qk_rope_head_dim or more.")
    return SparseSpec(
        **vars(mla),
        index_heads=positive(indexer, "index_num_heads"),
        index_width=indexer["index_head_dim"],
        index_interleaved=True,
        index_epsilon=float(indexer.get("index_norm_eps", config.rms_norm_eps)),
        top_k=positive(indexer, "index_topk"),
    )


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    keys.refuse_unless("expert_gating_func", gguf.SIGMOID)
    found = gguf.mixture(header, keys, config)
    has_bound = "kda.gate_lower_bound" in keys
    linear = {
        "kda_layers": [number for number, is_kda in enumerate(gguf.recurrent_layers(keys, config), 1) if is_kda],
        "num_heads": config["num_attention_heads"],
        "head_dim": keys.integer("kda.head_dim"),
        "short_conv_kernel_size": keys.integer("ssm.conv_kernel"),
        "gate_lower_bound": keys.number("kda.gate_lower_bound", least=-1e3) if has_bound else None,
        "use_full_rank_gate": True,
    }
    return found | {
        "model_type": "kimi_linear",
        "linear_attn_config": linear,
        "mla_use_output_gate": any(name.endswith(".attn_gate.weight") for name in header.tensors),
        "num_experts": found.get("n_routed_experts"),
        "num_experts_per_token": found.get("num_experts_per_tok"),
        "num_shared_experts": found.get("n_shared_experts"),
        "num_expert_group": found.get("n_group"),
        "moe_renormalize": found.get("norm_topk_prob"),
        "routed_expert_hidden_size": keys.integer("expert_latent_length"),
        "latent_moe_use_norm": True,
        "hidden_act": "situ",
        "activation_situ_beta": keys.number("activation.situ_beta"),
        "activation_situ_linear_beta": keys.number("activation.situ_linear_beta"),
        "attn_res_block_size": keys.integer("attn_res.block_size"),
        gguf.CHANGES: [*found[gguf.CHANGES], "joined_queries"],
    }


def from_indexed_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    indexer = {
        "index_num_heads": keys.integer("attention.indexer.head_count"),
        "index_head_dim": keys.integer("attention.indexer.key_length"),
        "index_topk": keys.integer("attention.indexer.top_k"),
        "index_norm_eps": keys.number("attention.layer_norm_epsilon", config["rms_norm_eps"]),
    }
    return from_gguf(header, keys, config) | {"dsa_config": indexer}


READERS: dict[str, gguf.GgufReader] = {"kimi-k3": from_gguf, "kimi-k31": from_indexed_gguf}
FAMILY = Family(("kimi_linear",), None, spec, READERS, MIXTRAL_NAMES, marks=MARKS, fixed=FIXED)
