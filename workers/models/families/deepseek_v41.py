"""DeepSeek V4.1: V4's attention with rows and choices that layers share, lagging hyper-connections, and Engram.

transformers has no class for its config.
"""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from latentserve.kernels.types import SWIGLU, Scoring
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.layers.compressed.spec import WindowSpec
from latentserve.workers.layers.lagged.spec import LaggedSpec
from latentserve.workers.layers.shared_rows.spec import Blocks, SharedRowsSpec
from latentserve.workers.layers.spec import BlockSpec
from latentserve.workers.models import blocks, compressed_blocks, engram, v4_drafters
from latentserve.workers.models.families import deepseek_v4
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.spec import ModelSpec

DEFAULTS = {
    "dtype": "bfloat16", "tie_word_embeddings": False, "rms_norm_eps": 1e-20, "rope_theta": 10000.0,
    "n_shared_experts": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0, "swiglu_limit": 0.0, "hc_mult": 4,
    "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "kv_source_layer_ids": [], "index_source_layer_ids": [],
    "candidate_source_layer_id": -1, "engram_layer_ids": [], "engram_pad_token_id": 2, "dspark_block_size": 0,
    "dspark_n_routed_experts": 0, "dspark_num_experts_per_tok": 0, "first_k_dense_replace": 0,
}  # fmt: skip
FIXED = {"gate_temp": 1, "attention_bias": False, "num_hash_layers": 0, "num_key_value_heads": 1}


def spec(settings: dict[str, Any]) -> ModelSpec:
    stated = {key: value for key, value in settings.items() if value is not None}
    config = SimpleNamespace(**DEFAULTS | {"dtype": stated.get("torch_dtype", "bfloat16")} | stated)
    config.rope_parameters = rotaries(config, stated.get("rope_parameters") or stated.get("rope_scaling") or {})
    plain = window(config, "main")
    model = blocks.decoder(config, mixers(config, plain), mixture(config))
    engrams = engram.engrams(config)
    layers = tuple(replace(layer, engram=engrams.get(index)) for index, layer in enumerate(model.layers))
    model = replace(model, layers=layers, residual=LaggedSpec(**vars(blocks.hyper(config))))
    return with_dspark(model, config, plain) if config.dspark_block_size else model


def with_dspark(model: ModelSpec, config: Any, plain: WindowSpec) -> ModelSpec:
    own = SimpleNamespace(**vars(config))
    own.n_routed_experts = config.dspark_n_routed_experts or config.n_routed_experts
    own.num_experts_per_tok = config.dspark_num_experts_per_tok or config.num_experts_per_tok
    return v4_drafters.with_dspark(model, config, plain, mixture(own)[0], reads_outputs=False)


def rotaries(config: Any, scaling: dict[str, Any]) -> dict[str, Any]:
    """Only compressed layers have YaRN, and it leaves the amplitude alone."""
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind not in ("default", "yarn") or "main" in scaling:
        raise ValueError("its rotary scaling must be YaRN, or none.")
    own = {"rope_type": kind, "rope_theta": config.compress_rope_theta, "attention_factor": 1.0}
    return {"main": {"rope_type": "default", "rope_theta": config.rope_theta}, "compress": scaling | own}


def mixture(config: Any) -> list[BlockSpec]:
    """A lone expert's weight is not normalized."""
    own = SimpleNamespace(**vars(config) | {"norm_topk_prob": config.norm_topk_prob and config.num_experts_per_tok > 1})
    scoring = Scoring.SIGMOID if getattr(config, "scoring_func", None) == "sigmoid" else Scoring.SQRT_SOFTPLUS
    activation = blocks.clamped_inputs(config) if config.swiglu_limit else SWIGLU
    return blocks.mixture(own, scoring, grouped=False, activation=activation)


def window(config: Any, rotary: str) -> WindowSpec:
    return replace(compressed_blocks.window(config, rotary), normed_heads=False)


def mixers(config: Any, plain: WindowSpec) -> list[WindowSpec]:
    """A compressed layer reads the rows and the choice of the latest layers that make them."""
    compressed = window(config, "compress")
    indexer = compressed_blocks.indexer(config)
    ratios = config.compress_ratios[: config.num_hidden_layers]
    owners, choosers = config.kv_source_layer_ids, config.index_source_layer_ids
    if len(ratios) < config.num_hidden_layers or not set(owners) <= set(choosers):
        raise ValueError("each layer needs a compression ratio, and each layer that makes rows needs an indexer.")
    picker, picked = config.candidate_source_layer_id, candidate_blocks(config)
    found = []
    for layer, ratio in enumerate(ratios):
        owner = max((each for each in owners if each <= layer), default=None)
        if (ratio or layer in choosers) and (owner is None or not ratio or ratios[owner] != ratio):
            raise ValueError(f"layer {layer} has the compression ratio {ratio}, but no source of such rows.")
        sharing = {
            "owner": None if owner == layer else owner,
            "chooses": layer in choosers,
            "blocks": picked if picked and ratio == ratios[picker] else None,
            "picks_blocks": layer == picker,
            "within_blocks": layer in choosers and 0 <= picker < layer,
        }
        found.append(SharedRowsSpec(**vars(compressed), ratio=ratio, indexer=indexer, **sharing) if ratio else plain)
    return found


def candidate_blocks(config: Any) -> Blocks | None:
    picker, choosers = config.candidate_source_layer_id, config.index_source_layer_ids
    if picker < 0:
        return None
    if picker not in choosers or len(set(config.compress_ratios[picker : max(choosers) + 1])) > 1:
        raise ValueError("the candidates' layer needs an indexer, and the compression ratio of all up to the last one.")
    size, count = config.candidate_block_size, config.candidate_topk_blocks
    page_rows = PAGE_SIZE // (config.compress_ratios[picker] or 1)
    if size < 1 or page_rows % size or (count - 1) * size + 1 < config.index_topk:
        raise ValueError(f"candidate_block_size must divide {page_rows}, and the blocks must hold index_topk rows.")
    return Blocks(size, count)


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    indexer = keys.under("attention.indexer")
    own = {
        "model_type": "deepseek_v41_text",
        "kv_source_layer_ids": keys.integers("attention.kv_source_layers"),
        "index_source_layer_ids": indexer.integers("source_layers"),
        "candidate_source_layer_id": indexer.integer("candidate_source_layer", -1, least=0),
        "candidate_topk_blocks": indexer.integer("candidate_top_k_blocks", 0),
        "candidate_block_size": indexer.integer("candidate_block_size", 0),
    }
    return deepseek_v4.from_gguf(header, keys, config) | own | engram.from_gguf(header, keys)


FAMILY = Family(("deepseek_v41_text",), None, spec, {"deepseek41": from_gguf}, deepseek_v4.RENAMES, fixed=FIXED)
