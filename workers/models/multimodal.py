"""The text model inside a checkpoint that also has a vision tower: its config, and its tensors' names."""

import re
from typing import Any

from latentserve.workers.protocol.startup import StartupError

# Maps each wrapper's model_type to the type that is assumed if its text_config names none.
WRAPPERS = {
    "bailing_moe_v3_vl": "bailing_hybrid",
    "deepseek_v41": "deepseek_v41_text",
    "glm5_next": "glm5_next_text",
    "idefics3": "llama",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_linear",
    "kimi_k31": "kimi_linear",
    "mistral3": "mistral",
    "mistral_large4": "mistral_large4_text",
    "smolvlm": "llama",
}
MAY_BE_FLAT = ("deepseek_v41", "glm5_next")  # With no text_config, the outer config has the text model's keys.
# The outer config decides these keys, as in transformers.
OUTER_KEYS = ("dtype", "torch_dtype", "tie_word_embeddings", "quantization_config")
VISION = re.compile(
    r"(model\.)?(vision_tower|mm_projector|multi_modal_projector|visual|linear_proj|vision_model|connector"
    r"|vision_encoder|vision_language_adapter|pre_mm_projector_norm|patch_merger|vision|aligner)\."
    r"|(model\.)?image_(start|end|newline|pad)$|.*\.gate\.bias_vl$"
)
# These match published names and transformers' module names. A quantization's lists may hold either in a regex.
START = r"^(re:\^?(?:\.\*)?)?"
DECODER = re.compile(START + r"(language_model\\?\.model|model\\?\.(language|text)_model(\\?\.model)?)\b")
HEAD = re.compile(START + r"language_model(\\?\.(?![*+])|(?=\.[*+]))")  # A regex's ".*" must stay whole.


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config as if the text model had been published alone. Any other config is returned as it is."""
    kind = str(config.get("model_type"))
    if kind not in WRAPPERS:
        return config
    inner = config.get("text_config")
    if inner is None and kind in MAY_BE_FLAT:
        inner = config | {"model_type": WRAPPERS[kind]}
    if not isinstance(inner, dict):
        raise StartupError(f"config.json of the model type {kind!r} has no text_config; download it again.")
    outer = {key: config[key] for key in OUTER_KEYS if config.get(key) is not None}
    text = {"model_type": WRAPPERS[kind]} | inner | outer
    if "quantization_config" in text:
        text["quantization_config"] = with_text_names(text["quantization_config"])
    return text


def text_name(name: str) -> str:
    """What a tensor or a module would be called if the text model had been published alone."""
    if "language_model" not in name and "text_model" not in name:
        return name
    name = HEAD.sub(r"\1", DECODER.sub(r"\1model", name))
    return name.replace("model.blocks.", "model.layers.")  # transformers saves Kimi's layers as "blocks".


def is_vision(name: str) -> bool:
    return VISION.match(name) is not None


def with_text_names(value: Any) -> Any:
    """Rename modules in a quantization config. Each method has keys of its own, so every string is tried."""
    if isinstance(value, dict):
        return {key: with_text_names(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_text_names(each) for each in value]
    return text_name(value) if isinstance(value, str) else value
