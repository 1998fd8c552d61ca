"""Configs whose arithmetic the decoder does not implement."""

from collections.abc import Collection
from typing import Any

from latentserve.workers.models.gguf.metadata import Metadata, shown
from latentserve.workers.models.multimodal import WRAPPERS
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.features import COMPRESSED, SPARSE
from latentserve.workers.protocol.startup import StartupError

# Settings that change the arithmetic, with the values that are implemented.
FIXED = {"hidden_act": ("silu", "swish"), "moe_layer_freq": (1,), "is_causal": (True,)}
RECURRENT = "its layers that keep a recurrent state are not Kimi Delta Attention"
# Near relatives of the families, by model_type: the name that users know, and what the decoder lacks for it.
RELATIVES = {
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


def refuse_settings(config: dict[str, Any], family_fixed: dict[str, Any]) -> None:
    own = {name: (value,) for name, value in family_fixed.items()}
    for name, supported in (FIXED | own).items():
        if config.get(name) not in (None, *supported):
            raise StartupError(f"config.json sets {name} to {config[name]!r}; only {supported[0]!r} is supported.")


def refuse_dropped_indexer(config: dict[str, Any], model: ModelSpec) -> None:
    if config.get("index_topk") and not any({SPARSE, COMPRESSED} & mixer.features for mixer in model.mixers):
        raise StartupError(
            f"config.json sets index_topk, but the model type {config['model_type']!r} attends to its whole context; "
            "set model_type to deepseek_v32 or glm_moe_dsa if the weights have that family's indexer."
        )


def refuse_architecture(metadata: Metadata, supported: Collection[str]) -> None:
    """Refuse a GGUF file that is an adapter, or whose architecture is not supported."""
    name = metadata.text("general.architecture")
    if metadata.text("general.type", "model") == "adapter":
        raise StartupError(f"{metadata.file} is a LoRA adapter, not a model; merge it into its base model.")
    if name not in supported:
        raise StartupError(
            f"{metadata.file} has the architecture {shown(name)}, which is not supported; "
            f"these are: {', '.join(sorted(supported))}."
        )


def why_not(kind: object) -> str:
    if relative := RELATIVES.get(str(kind).removesuffix("_text")):
        name, reason = relative
        return f"{name} (the model type {kind!r}) is not supported, because {reason}"
    return f"The model type {kind!r} is not supported"
