"""DeepSeek V4's attention, from transformers' config and tensor names."""

from typing import Any

from latentserve.workers.layers.compressed.spec import CompressedSpec, IndexerSpec, WindowSpec, in_turns
from latentserve.workers.layers.rotary import Rotary
from latentserve.workers.models import blocks
from latentserve.workers.models.names import Rename

RENAMES = (
    Rename(r"\.compressor\.indexer\.(?:scorer\.)?(weights_proj|q_b_proj)\.", r".indexer.\1."),
    Rename(r"\.compressor\.indexer\.", ".indexer.compressor."),
    Rename(r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    Rename(r"\.compressor\.kv_norm\.", ".compressor.norm."),
    Rename(r"\.compressor\.position_bias$", ".compressor.ape"),
    Rename(r"\.(q_a|q_b|kv|o_a|o_b)_proj\.", r".w\1."),
    Rename(r"\.q_a_norm\.", ".q_norm."),
    Rename(r"attn\.norm\.", "attn.kv_norm."),
    Rename(r"\.sinks$", ".attn_sink"),
)


def window(config: Any, rotary: str = "main") -> WindowSpec:
    """A layer that has only the window. `rotary` is a key of the config's `rope_parameters`."""
    rope = config.qk_rope_head_dim
    sizes = config.sliding_window, config.o_groups, config.o_lora_rank, config.q_lora_rank, rope
    if min(sizes) < 1 or config.num_attention_heads % config.o_groups or rope % 2 or rope > config.head_dim:
        raise ValueError("its window, its groups of heads, its latents and its rotary width do not fit together.")
    parameters = blocks.rotary_parameters(config.rope_parameters[rotary], config.max_position_embeddings)
    return WindowSpec(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        rotary=Rotary(parameters, rope, 1.0, interleaved=True),
        query_latent=config.q_lora_rank,
        width=config.head_dim,
        window=config.sliding_window,
        output_groups=config.o_groups,
        output_latent=config.o_lora_rank,
        epsilon=config.rms_norm_eps,
    )


def indexer(config: Any) -> IndexerSpec:
    if min(config.index_n_heads, config.index_topk) < 1 or config.index_head_dim < config.qk_rope_head_dim:
        raise ValueError("index_n_heads and index_topk must be positive, and index_head_dim must hold the rotary part.")
    return IndexerSpec(config.index_n_heads, config.index_head_dim, config.index_topk)


def mixers(config: Any, plain: WindowSpec) -> list[WindowSpec]:
    """`plain` is for the layers that have only the window. A drafter that has it too shares its rotary table."""
    for name, parameters in config.rope_parameters.items():
        if int(config.head_dim * parameters.get("partial_rotary_factor", 1)) != config.qk_rope_head_dim:
            raise ValueError(f"the partial_rotary_factor of rope_parameters.{name} must give qk_rope_head_dim.")
    shared = vars(window(config, "compress"))

    def of_type(kind: str) -> WindowSpec:
        if kind == "sliding_attention":
            return plain
        if kind == "compressed_sparse_attention":
            return CompressedSpec(**shared, ratio=config.compress_rates[kind], overlaps=True, indexer=indexer(config))
        return CompressedSpec(**shared, ratio=config.compress_rates[kind])

    return in_turns(map(of_type, config.layer_types))
