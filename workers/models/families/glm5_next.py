"""GLM-5.3-Flash: Kimi Delta Attention, sparse attention by pools in every fourth layer, and hyper-connections."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.layers.pooled.spec import PooledSpec
from latentserve.workers.models import blocks
from latentserve.workers.models.families import deepseek_v32
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.names import HYPER_NAMES, KDA_NAMES
from latentserve.workers.models.spec import LayerSpec, ModelSpec
from latentserve.workers.protocol.startup import StartupError

SWITCHES = ("mhc", "index_kpool_compress", "index_kpool_always_select_tail")  # All are on in the published model.
RENAMES = (*KDA_NAMES, *HYPER_NAMES)


def spec(config: Any) -> ModelSpec:
    refuse_variants(config)
    kda = replace(blocks.kda(config), lower_bound=config.linear_lower_bound)
    is_linear = [kind == "linear_attention" for kind in config.layer_types]
    # The list also has entries for the layers of KDA, which mean nothing.
    config.indexer_types = ["full" if each else config.indexer_types[layer] for layer, each in enumerate(is_linear)]
    pooled = [
        PooledSpec(**vars(each) | {"latent_epsilon": config.rms_norm_eps}, pool=config.index_kpool)
        for each in blocks.sparse_mla(config, index_interleaved=True)
    ]
    mixers = [kda if each else own for each, own in zip(is_linear, pooled, strict=True)]
    if any(mixer != mixer.standalone and before is kda for before, mixer in pairwise(mixers)):
        raise ValueError("a layer that shares an indexer's choice must follow another sparse layer.")
    mlps = blocks.mixture(config, activation=blocks.clamped_inputs(config))
    model = blocks.decoder(config, mixers, mlps)
    residual = blocks.hyper(config)
    return replace(model, residual=residual, mtp_layer=LayerSpec(pooled[-1], mlps[-1]), mtp_residual=model.residual)


def refuse_variants(config: Any) -> None:
    for name in SWITCHES:
        if not getattr(config, name, True):
            raise StartupError(f"config.json sets {name} to False; only True is supported.")
    if PAGE_SIZE % config.index_kpool:
        raise StartupError(f"config.json sets index_kpool to {config.index_kpool}; it must divide {PAGE_SIZE}.")


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    keys.refuse_unless("expert_gating_func", gguf.SIGMOID)
    found = deepseek_v32.from_gguf(header, keys, config)
    layers = range(config["num_hidden_layers"])
    is_recurrent = gguf.recurrent_layers(keys, config)
    has_indexer = keys.numbers("attention.indexer.types", len(layers), 1)
    count = keys.integer("block_count")
    dense = found.get("first_k_dense_replace", count)
    has_bound = "kda.gate_lower_bound" in keys
    return found | {
        "model_type": "glm5_next_text",
        "layer_types": ["linear_attention" if each else "indexed_attention" for each in is_recurrent],
        "mlp_layer_types": ["dense" if each < dense else "sparse" for each in layers],
        "indexer_types": ["full" if each else "shared" for each in has_indexer],
        "index_kpool": keys.integer("attention.indexer.kpool"),
        "index_kpool_always_select_tail": keys.flag("attention.indexer.kpool_select_tail", True),
        "linear_num_heads": config["num_attention_heads"],
        "linear_head_dim": keys.integer("kda.head_dim"),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_lower_bound": keys.number("kda.gate_lower_bound", least=-1e3) if has_bound else None,
        **gguf.hyper_connections(keys),
        "swiglu_limit": gguf.swiglu_limit(keys),
    }


FAMILY = Family(("glm5_next_text",), "Glm5NextTextConfig", spec, {"glm5-next": from_gguf}, RENAMES)
