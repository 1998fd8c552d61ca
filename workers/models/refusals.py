"""Configs whose arithmetic the decoder does not implement."""

from collections.abc import Collection
from typing import Any

from latentserve.workers.models.multimodal import WRAPPERS
from latentserve.workers.protocol.startup import StartupError

SPARSE = ("deepseek_v32", "glm_moe_dsa")
SOFTMAX_ROUTED = ("deepseek_v2", "mistral4")
# Settings that change the arithmetic, with the values that are implemented.
FIXED = {"hidden_act": ("silu", "swish"), "moe_layer_freq": (1,), "is_causal": (True,)}
RECURRENT = "some of its layers keep a recurrent state in place of attention's cache"
# Near relatives of the families, by model_type: the name that users know, and what the decoder lacks for it.
RELATIVES = {
    "deepseek_v4": ("DeepSeek V4", "it attends to a compressed context, and has several residual streams"),
    "kimi_k3": ("Kimi K3", RECURRENT),
    "kimi_linear": ("Kimi Linear", RECURRENT),
    "bailing_hybrid": ("Ling's hybrid", RECURRENT),
    "glm5_next": ("GLM-5.3-Flash", RECURRENT),
    "qwen3_next": ("Qwen3-Next", RECURRENT),
    "qwen3_5": ("Qwen3.5", RECURRENT),
    "qwen3_5_moe": ("Qwen3.5", RECURRENT),
    "nemotron_h": ("Nemotron-H", RECURRENT),
    "longcat_flash": ("LongCat-Flash", "each layer has two attention blocks, and experts that bypass them"),
    "hy_v4": ("Hy4", "it has several residual streams"),
    "hy_v4_vl": ("Hy4", "it has several residual streams"),
    "axk2": ("A.X K2", "its norms are gated"),
    "dots3_note": ("dots3-note", "it mixes sparse attention with sliding windows"),
}


def refuse_unsupported(config: dict[str, Any], families: Collection[str]) -> None:
    kind = str(config.get("model_type"))
    if kind not in families:
        choices = ", ".join(sorted([*families, *WRAPPERS]))
        raise StartupError(f"{why_not(config.get('model_type'))}; the supported types are: {choices}.")
    if config.get("index_topk") and kind not in SPARSE:
        raise StartupError(
            f"config.json sets index_topk, but the model type {kind!r} attends to its whole context; "
            f"set model_type to {' or '.join(SPARSE)} if the weights have that family's indexer."
        )
    scoring = "softmax" if kind in SOFTMAX_ROUTED else "sigmoid"
    for name, supported in (FIXED | {"scoring_func": (scoring,)}).items():
        if config.get(name) not in (None, *supported):
            raise StartupError(f"config.json sets {name} to {config[name]!r}; only {supported[0]!r} is supported.")


def why_not(kind: object) -> str:
    if relative := RELATIVES.get(str(kind).removesuffix("_text")):
        name, reason = relative
        return f"{name} (the model type {kind!r}) is not supported, because {reason}"
    return f"The model type {kind!r} is not supported"
