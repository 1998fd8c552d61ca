"""The parts that families share: each reads a spec from transformers' config."""

import math
from collections.abc import Sequence
from typing import Any

from latentserve.kernels.types import SWIGLU, Activation, Gating, Routing, Scoring
from latentserve.workers.layers.gqa.spec import GqaSpec
from latentserve.workers.layers.hyper.spec import HyperSpec
from latentserve.workers.layers.kda.spec import KdaSpec
from latentserve.workers.layers.mla.spec import MlaSpec
from latentserve.workers.layers.mlp.spec import MlpSpec
from latentserve.workers.layers.moe.spec import MoeSpec
from latentserve.workers.layers.residual.spec import ResidualSpec
from latentserve.workers.layers.rotary import Rotary, unrotated
from latentserve.workers.layers.sparse.spec import SparseSpec
from latentserve.workers.layers.spec import BlockSpec, MixerSpec
from latentserve.workers.layers.vocabulary.spec import VocabularySpec
from latentserve.workers.models.spec import LayerSpec, ModelSpec
from latentserve.workers.protocol.startup import StartupError


def declared(config: Any, setting: str, default: Any = None) -> Any:
    """Read a setting only if the config's class declares it, as transformers' model ignores any other key."""
    return getattr(config, setting) if hasattr(type(config), setting) else default


def converted(config: Any, change: str) -> bool:
    """Whether a GGUF converter has made this change to the tensors. See `gguf.config.CHANGES`."""
    return change in getattr(config, "gguf_changes", ())


def decoder(config: Any, mixers: MixerSpec | Sequence[MixerSpec], mlps: Sequence[BlockSpec] = ()) -> ModelSpec:
    """Build the model's spec. A single mixer serves every layer. With no `mlps`, every layer has a dense MLP."""
    if declared(config, "mlp_bias"):
        raise StartupError("config.json sets mlp_bias to True; only False is supported.")
    count = config.num_hidden_layers
    mixers = [mixers] * count if isinstance(mixers, MixerSpec) else mixers
    if all(isinstance(mixer, KdaSpec) for mixer in mixers):
        raise StartupError("A model with only linear attention is not supported; a layer must have full attention.")
    rope = getattr(config, "rope_parameters", None) or {}
    stretched = rope.get("rope_type") == "yarn" and (rope.get("factor") or 1) * rope["original_max_position_embeddings"]
    return ModelSpec(
        vocabulary=VocabularySpec(config.vocab_size, config.hidden_size, config.tie_word_embeddings),
        layers=tuple(map(LayerSpec, mixers, mlps or [dense(config)] * count)),
        residual=ResidualSpec(config.hidden_size, config.rms_norm_eps),
        context=max(config.max_position_embeddings, int(stretched)),
        stored_dtype=str(config.dtype).removeprefix("torch."),
    )


def rotary(config: Any, width: int, interleaved: bool, sharpens: bool = False, share: float = 1) -> Rotary:
    """`share` is the only partial_rotary_factor that the family may state."""
    parameters = rotary_parameters(config.rope_parameters, config.max_position_embeddings)
    for stated in (parameters.get("partial_rotary_factor"), getattr(config, "partial_rotary_factor", None)):
        if stated not in (None, share):
            raise StartupError(f"config.json sets partial_rotary_factor to {stated!r}; only {share} is supported.")
    if parameters["rope_type"] == "default":
        return Rotary(parameters, width, 1.0, interleaved)
    # DeepSeek's YaRN also sharpens the softmax, the part of the key without position included.
    growth = 1 + 0.1 * (parameters.get("mscale_all_dim") or 0) * math.log(max(1, parameters.get("factor") or 1))
    return Rotary(parameters, width, growth**2 if sharpens else 1.0, interleaved)


def rotary_parameters(stated: dict[str, Any], context: int) -> dict[str, Any]:
    """Return `Rotary.parameters`. Frequencies that change with the length would outdate the keys in the cache."""
    kind = stated["rope_type"]
    steady = kind == "longrope" and (
        stated["short_factor"] == stated["long_factor"] or stated["original_max_position_embeddings"] >= context
    )
    # Dynamic scaling begins past max_position_embeddings, where the context ends.
    if kind not in ("default", "linear", "llama3", "yarn", "dynamic") and not steady:
        raise StartupError(f"The rotary scaling {kind!r} is not supported; it must not depend on the length.")
    return stated | {"max_position_embeddings": context}


def mla(config: Any, sharpens: bool = True, rotary_share: float = 1, rotates: bool = True) -> MlaSpec:
    """`sharpens` says whether the family's YaRN scales the softmax, unless the config says so itself."""
    interleaved = bool(declared(config, "rope_interleave", True))
    sharpens = bool(getattr(config, "apply_yarn_scaling", sharpens))
    rope = config.qk_rope_head_dim
    return MlaSpec(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        rotary=rotary(config, rope, interleaved, sharpens, rotary_share) if rope and rotates else unrotated(rope),
        query_latent=config.q_lora_rank,
        latent=config.kv_lora_rank,
        nope=config.qk_nope_head_dim,
        rope=rope,
        value=config.v_head_dim,
        bias=bool(declared(config, "attention_bias")),
        key_up_transposed=converted(config, "key_up_transposed"),
    )


def sparse_mla(config: Any, index_interleaved: bool, needs_query_latent: bool = True) -> list[SparseSpec]:
    kinds = getattr(config, "indexer_types", None) or ["full"] * config.num_hidden_layers
    if kinds[0] == "shared":
        raise ValueError("indexer_types begins with a layer that shares an earlier layer's choice.")
    if needs_query_latent and not config.q_lora_rank:
        raise ValueError("an indexer reads the query latent, so it needs q_lora_rank.")
    if config.index_head_dim < config.qk_rope_head_dim or min(config.index_topk, config.index_n_heads) < 1:
        raise ValueError("index_topk and index_n_heads must be positive, and index_head_dim qk_rope_head_dim or more.")
    fields = vars(mla(config)) | {"index_heads": config.index_n_heads, "index_width": config.index_head_dim}
    fields |= {"index_interleaved": index_interleaved, "top_k": config.index_topk}
    return [SparseSpec(**fields, has_indexer=kinds[layer] != "shared") for layer in range(config.num_hidden_layers)]


def gqa(config: Any, window: int | None = None, qkv_bias: bool = False, head_norms: bool = False) -> GqaSpec:
    """Read a grouped-query spec. `window` applies unless the config's layer_types say that no layer has one."""
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    groups = config.num_key_value_heads
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if config.num_attention_heads % groups:
        raise ValueError(f"{groups} key-value heads do not divide {config.num_attention_heads} heads.")
    if len(kinds) > 1:
        raise StartupError("A sliding window in only some layers is not supported.")
    biased = bool(declared(config, "attention_bias"))
    return GqaSpec(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        rotary=rotary(config, width, interleaved=converted(config, "rotary_interleaved")),
        groups=groups,
        width=width,
        window=window if kinds == {"sliding_attention"} else None,
        bias=biased or qkv_bias,
        output_bias=biased,
        head_norm_epsilon=config.rms_norm_eps if head_norms else None,
    )


def kda(config: Any) -> KdaSpec:
    """Kimi Linear's variant. Other families replace its `lower_bound`, `full_decay` or `full_gate`."""
    sizes = config.linear_num_heads, config.linear_head_dim, config.linear_conv_kernel_dim
    if min(sizes) < 1:
        raise ValueError("the linear attention's heads, their width and its convolution must have positive sizes.")
    heads, width, taps = sizes
    return KdaSpec(hidden=config.hidden_size, heads=heads, width=width, taps=taps, epsilon=config.rms_norm_eps)


def hybrid(config: Any, recurrent: MixerSpec, attention: MixerSpec) -> list[MixerSpec]:
    """Each layer's mixer, by the config's `layer_types`."""
    kinds = {"linear_attention": recurrent, "full_attention": attention}
    if len(config.layer_types) != config.num_hidden_layers or not kinds.keys() >= set(config.layer_types):
        raise ValueError("each layer must have either linear or full attention.")
    return [kinds[kind] for kind in config.layer_types]


def hyper(config: Any) -> HyperSpec:
    if min(config.hc_mult, config.hc_sinkhorn_iters) < 1 or not config.hc_eps > 0:
        raise ValueError("hc_mult, hc_sinkhorn_iters and hc_eps must be positive.")
    return HyperSpec(config.hidden_size, config.rms_norm_eps, config.hc_mult, config.hc_sinkhorn_iters, config.hc_eps)


def clamped_inputs(config: Any) -> Activation:
    limit = float(config.swiglu_limit)
    if not limit > 0:
        raise ValueError("swiglu_limit must be positive.")
    return Activation(Gating.CLAMPED_INPUTS, limit, limit)


def dense(config: Any, activation: Activation = SWIGLU) -> MlpSpec:
    return MlpSpec(hidden=config.hidden_size, width=config.intermediate_size, activation=activation)


def mixture(
    config: Any,
    scoring: Scoring = Scoring.SIGMOID,
    grouped: bool = True,
    best_per_group: int = 2,
    activation: Activation = SWIGLU,
) -> list[BlockSpec]:
    """Each layer's MLP, in a model that has routed experts in most layers. The arguments are as in `Routing`."""
    name = scoring.name.lower().replace("_", "")
    if (stated := getattr(config, "scoring_func", None)) not in (None, name):
        raise StartupError(f"config.json sets scoring_func to {stated!r}; only {name!r} is supported.")
    layers = range(config.num_hidden_layers)
    kinds = declared(config, "mlp_layer_types")
    is_dense = [kinds[layer] == "dense" if kinds else layer < (config.first_k_dense_replace or 0) for layer in layers]
    if all(is_dense):
        return [dense(config, activation) for _ in layers]
    groups, groups_chosen = (config.n_group, config.topk_group) if grouped and config.n_group else (1, 1)
    chosen = config.num_experts_per_tok or 0
    experts = declared(config, "num_local_experts") or config.n_routed_experts
    if experts % groups or not 0 < chosen <= experts // groups * min(groups, groups_chosen):
        raise ValueError(f"{chosen} of {experts} experts cannot be chosen from {groups_chosen} of {groups} groups.")
    routing = Routing(
        chosen=chosen,
        groups=groups,
        groups_chosen=groups_chosen,
        best_per_group=min(best_per_group, experts // groups),
        scoring=scoring,
        normalize=bool(getattr(config, "norm_topk_prob", False)),
        scale=config.routed_scaling_factor,
    )
    width = config.moe_intermediate_size
    shared_width = width * (config.n_shared_experts or 0)
    moe = MoeSpec(
        hidden=config.hidden_size,
        experts=experts,
        width=width,
        shared_width=shared_width,
        routing=routing,
        activation=activation,
        shared_activation=activation,
    )
    return [dense(config, activation) if each else moe for each in is_dense]
