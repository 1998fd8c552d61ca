"""Builds a config's `rope_parameters` from a GGUF file's metadata."""

from typing import Any

from latentserve.workers.models.gguf.metadata import LARGEST_INTEGER, GgufHeader, Metadata
from latentserve.workers.protocol.startup import StartupError

Config = dict[str, Any]
DEEPSEEK = ("deepseek2.", "deepseek32.", "glm-dsa.", "mistral4.")  # One converter writes their YaRN.


def rotary(header: GgufHeader, keys: Metadata, width: int) -> Config:
    if width % 2:
        raise StartupError(f"{keys.file} has an odd rotary width, {width}.")
    theta = keys.number("rope.freq_base", 10000)
    if theta <= 1:
        raise keys.invalid("rope.freq_base", "over 1")
    return {"rope_theta": theta} | scaling(header, keys, width)


def scaling(header: GgufHeader, model: Metadata, width: int) -> Config:
    keys = model.under("rope.scaling")
    kind = keys.text("type", "linear")
    factor = keys.number("factor", model.number("rope.scale_linear", 0)) or 1.0
    context = model.integer("context_length")
    original = keys.integer("original_context_length", context)
    if header.rotary_factors:
        if factor != 1:
            raise StartupError(f"{keys.file} has a rotary scaling beside its rotary factors, which is not supported.")
        return divided(header, width, original, keys.number("attn_factor", 1))
    keys.refuse_unless("attn_factor", 1)
    if kind not in ("none", "linear", "yarn"):
        raise keys.invalid("type", "none, linear or yarn")
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    if not 1 <= factor <= LARGEST_INTEGER / original:
        raise StartupError(f"{keys.file} stretches a context of {original:,} by {factor:g}, which is not supported.")
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original} | yarn(model)


def yarn(model: Metadata) -> Config:
    """`yarn_attn_factor` may stand for either of two settings. llama.cpp ignores it for these families, as we do."""
    keys = model.under("rope.scaling")
    is_kimi_k2 = model.integer("expert_count", 0) == 384  # K2.5 uses 32, but its files are new enough to have the key.
    found = {
        "beta_fast": keys.number("yarn_beta_fast", 1 if is_kimi_k2 else 32),
        "beta_slow": keys.number("yarn_beta_slow", 1),
        "truncate": keys.flag("yarn_truncate", True),
    }
    if multiplier := keys.number("yarn_log_multiplier", 0):
        # deepseek2 files have always held a tenth of mscale_all_dim, and no mscale, which DeepSeek sets to the same.
        is_deepseek = model.prefix in DEEPSEEK
        found["mscale_all_dim"] = 10 * multiplier if is_deepseek else multiplier
        found["mscale"] = found["mscale_all_dim"] if is_deepseek else 1.0
    return found


def divided(header: GgufHeader, width: int, original_context: int, amplitude: float) -> Config:
    """Express a divisor for each frequency, which is how Llama 3's scaling is stored, as LongRoPE parameters."""
    factors = header.rotary_factors
    for name, values in factors.items():
        if len(values) != width // 2:
            raise StartupError(f"{name} of {header.metadata.file} has {len(values)} factors, not {width // 2}.")
    only = next(iter(factors.values()))
    return {
        "rope_type": "longrope",
        "short_factor": factors.get("rope_factors_short.weight", only),
        "long_factor": factors.get("rope_factors_long.weight", only),
        "factor": 1.0,
        "attention_factor": amplitude,
        "original_max_position_embeddings": original_context,
    }
