"""Small seeded models with each kind of attention, written and scored by transformers. The tests add more."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

VOCABULARY = 300
YARN = {
    "rope_type": "yarn", "rope_theta": 10000.0, "factor": 40.0, "original_max_position_embeddings": 64,
    "mscale": 1.0, "mscale_all_dim": 0.707, "beta_fast": 32.0, "beta_slow": 1.0,
}  # fmt: skip
COMMON: dict[str, Any] = {
    "vocab_size": VOCABULARY, "hidden_size": 80, "intermediate_size": 104, "num_hidden_layers": 3,
    "num_attention_heads": 5, "num_key_value_heads": 5, "kv_lora_rank": 40, "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8, "v_head_dim": 20, "first_k_dense_replace": 1, "n_routed_experts": 8,
    "num_experts_per_tok": 3, "n_shared_experts": 2, "moe_intermediate_size": 56, "routed_scaling_factor": 2.5,
    "max_position_embeddings": 2560, "bos_token_id": 0, "eos_token_id": 1,
}  # fmt: skip
# With this many heads, no two keys tie at a score of zero, where transformers' choice is arbitrary.
INDEXED: dict[str, Any] = {"q_lora_rank": 36, "index_n_heads": 35, "index_head_dim": 22, "index_topk": 24}
# Widths are no multiple of a vector, and heads do not divide by 2 or 3.
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "v3": ("DeepseekV3Config", {"q_lora_rank": 36, "n_group": 4, "topk_group": 2, "rope_parameters": YARN}),
    "kimi-linear": (
        "KimiLinearConfig",
        {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"]}
        | {"linear_num_heads": 5, "linear_head_dim": 20, "num_local_experts": 8, "pad_token_id": None},
    ),
    # Two ranks cut a group of heads. The second layer to route by token ID may be in a later stage.
    "v4": (
        "DeepseekV4Config",
        INDEXED
        | {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "index_topk": 6, "sliding_window": 12}
        | {"num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 24, "o_groups": 3, "o_lora_rank": 20}
        | {"mlp_layer_types": ["hash_moe", "moe", "moe", "hash_moe"], "intermediate_size": 56, "swiglu_limit": 0.75}
        | {"rope_parameters": YARN, "rms_norm_eps": 1e-3, "hc_eps": 1e-2, "hc_sinkhorn_iters": 3},
    ),
    "v32": ("DeepseekV32Config", INDEXED | {"n_group": 4, "topk_group": 2, "rope_parameters": YARN}),
}


def config_of(kind: str, settings: dict[str, Any]) -> Any:
    return getattr(transformers, kind)(**copy.deepcopy(COMMON | settings))  # A config adds keys to its rope_parameters.


def randomize(model: Any) -> Any:
    """transformers' own initial weights are so small that a wrong layer would hardly change the logits."""
    config = model.config
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):  # Some tokens get an expert twice.
            tensor.random_(config.n_routed_experts)
        elif tensor.ndim > 1:
            tensor.normal_(
                std=1 if "embed" in key and not model.config.tie_word_embeddings else tensor.shape[-1] ** -0.5
            )
        else:
            tensor.normal_(mean=1 if "norm" in key else 0, std=0.2)
    return model.eval()


def write(name: str, folder: Path, **changes: Any) -> Path:
    kind, own = CONFIGS[name]
    torch.manual_seed(0)
    randomize(transformers.AutoModelForCausalLM.from_config(config_of(kind, own | changes))).save_pretrained(folder)
    return folder


def oracle(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """By the class that the config names, since AutoModelForCausalLM does not know every family."""
    config = transformers.AutoConfig.from_pretrained(folder)
    family = getattr(transformers, config.architectures[0])
    return family.from_pretrained(folder, dtype=dtype, use_kernels=False).eval()  # It would fetch some from the hub.
