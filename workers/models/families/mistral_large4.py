"""Mistral Large 4: sparse attention with no query latent, in which layers may be unrotated, or share rows."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from latentserve.kernels.types import Scoring
from latentserve.workers.layers.rotary import unrotated
from latentserve.workers.layers.ssmax.spec import SsmaxSpec
from latentserve.workers.layers.weight_spec import parameter
from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.names import MIXTRAL_NAMES, Rename
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.startup import StartupError

ALPHA = "model.rotary_emb.alpha"
DIVISORS = "rope_freqs.weight"  # In GGUF, this holds exp(-alpha).
# Mistral publishes its own names, and transformers saves them too.
RENAMES = (
    Rename(r"^tok_embeddings\.", "model.embed_tokens."),
    Rename(r"^output\.", "lm_head."),
    Rename(r"^lerope\.alpha$", ALPHA),
    Rename(r"(?<=\d)\.attention\.", ".self_attn."),
    Rename(r"\.wq\.", ".q_proj."),
    Rename(r"\.wo\.", ".o_proj."),
    Rename(r"\.wkv_a_with_mqa\.", ".kv_a_proj_with_mqa."),
    Rename(r"\.wkv_b\.", ".kv_b_proj."),
    Rename(r"\.kv_a_norm\.", ".kv_a_layernorm."),
    Rename(r"\.ssmax_scaling\.s$", ".softmax_scaling.scale"),
    Rename(r"\.ssmax_scaling\.b$", ".softmax_scaling.bias"),
    Rename(r"\.attention_norm\.", ".input_layernorm."),
    Rename(r"(layers\.\d+)\.ffn_norm\.", r"\1.post_attention_layernorm."),
    Rename(r"\.feed_forward\.", ".mlp."),
    Rename(r"(?<=\d)\.(gate|experts|shared_experts)\.", r".mlp.\1."),
    *MIXTRAL_NAMES,
)


def spec(config: Any) -> ModelSpec:
    config.q_lora_rank = None
    config.norm_topk_prob = getattr(config, "gguf_norm_topk_prob", True)
    model = blocks.decoder(config, mixers(config), blocks.mixture(config, Scoring.SOFTMAX))
    return replace(model, vocabulary=replace(model.vocabulary, logit_cap=config.final_logit_softcapping))


def mixers(config: Any) -> list[SsmaxSpec]:
    sparse = blocks.sparse_mla(config, index_interleaved=True, needs_query_latent=False)
    rotary = sparse[0].rotary
    if divisors := getattr(config, "gguf_rotary_divisors", None):
        rotary = replace(rotary, divisors=tuple(divisors))
    else:
        rotary = replace(rotary, learned=parameter(ALPHA, DIVISORS, rotary.width // 2))
    common = {"latent_epsilon": config.rms_norm_eps, "softmax_factor": rotary.softmax_factor}
    common["index_epsilon"] = getattr(config, "gguf_index_epsilon", sparse[0].index_epsilon)
    whole_key = config.qk_nope_head_dim + config.qk_rope_head_dim
    shared = {source for layer, source in enumerate(config.kv_source_layers) if source != layer}
    found = []
    for layer, (mixer, source) in enumerate(zip(sparse, config.kv_source_layers, strict=True)):
        rotates = bool(config.no_rope_layers[layer])
        if source < 0 or rotates != bool(config.no_rope_layers[source]):
            raise ValueError(f"layer {layer} cannot read the cache of layer {source}, which must rotate alike.")
        # transformers gives a layer the latest shared cache of its kind, whichever the config names.
        if any(source < each < layer and bool(config.no_rope_layers[each]) == rotates for each in shared):
            raise ValueError(f"kv_source_layers has layer {layer} read layer {source}, past a later shared cache.")
        positions = {"rotary": rotary} if rotates else {"rotary": unrotated(0), "nope": whole_key, "rope": 0}
        found.append(SsmaxSpec(**vars(mixer) | common | positions | {"owner": None if source == layer else source}))
    return found


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    """The rotary's divisors apply on top of YaRN, which scales neither the softmax nor the amplitude."""
    layers = config["num_hidden_layers"]
    plain = SimpleNamespace(metadata=header.metadata, tensors=header.tensors, rotary_factors={})
    found = gguf.mixture(plain, keys, config)
    divisors = header.rotary_factors.get(DIVISORS, [])
    if len(divisors) != found["qk_rope_head_dim"] // 2:
        raise StartupError(f"{keys.file} lacks {DIVISORS}, with a factor for each rotary frequency.")
    if found["model_type"] == "deepseek_v3":
        raise keys.invalid("expert_gating_func", f"{gguf.SOFTMAX}, a softmax")
    rope = {key: each for key, each in found["rope_parameters"].items() if not key.startswith("mscale")}
    sources = keys.numbers("attention.kv_source_map", layers, -1)
    return found | {
        "model_type": "mistral_large4_text",
        "first_k_dense_replace": found.get("first_k_dense_replace", layers),
        "rope_parameters": rope | ({"attention_factor": 1.0} if rope["rope_type"] == "yarn" else {}),
        "gguf_rotary_divisors": divisors,
        "gguf_norm_topk_prob": keys.flag("expert_weights_norm"),
        "gguf_index_epsilon": keys.number("attention.layer_norm_epsilon"),
        "index_n_heads": keys.integer("attention.indexer.head_count"),
        "index_head_dim": keys.integer("attention.indexer.key_length"),
        "index_topk": keys.integer("attention.indexer.top_k"),
        "indexer_types": ["full" if each else "shared" for each in keys.numbers("attention.indexer.types", layers, 1)],
        "no_rope_layers": [int(each) for each in keys.numbers("attention.rope_pattern", layers, 1)],
        "kv_source_layers": [layer if source < 0 else int(source) for layer, source in enumerate(sources)],
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0),
    }


FAMILY = Family(("mistral_large4_text",), "MistralLarge4TextConfig", spec, {"mistral-large4": from_gguf}, RENAMES)
