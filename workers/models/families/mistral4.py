"""Mistral Small 4: latent attention whose queries grow with their position, and experts chosen by a softmax."""

from dataclasses import replace
from typing import Any

from latentserve.kernels.types import Scoring
from latentserve.workers.layers.rotary import QueryScaling
from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.startup import StartupError

QUERY_SCALING = 0.1  # The GGUF converter drops this setting.


def spec(config: Any) -> ModelSpec:
    # The model was trained without YaRN's softmax scaling, though transformers applies it.
    mixer = blocks.mla(config, sharpens=False, rotary_share=config.qk_rope_head_dim / config.head_dim)
    if beta := config.rope_parameters.get("llama_4_scaling_beta"):
        period = config.rope_parameters.get("original_max_position_embeddings")
        if not isinstance(period, int) or period < 1:
            raise ValueError("llama_4_scaling_beta needs a positive original_max_position_embeddings beside it.")
        mixer = replace(mixer, query_scaling=QueryScaling(float(beta), period))
    return blocks.decoder(config, mixer, blocks.mixture(config, Scoring.SOFTMAX))


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    """Mistral's YaRN leaves the softmax scale alone, which the file does not record."""
    found = gguf.mixture(header, keys, config)
    if found["model_type"] != "deepseek_v2":
        raise StartupError(f"{keys.file} has Mistral's attention without its softmax router, which is not supported.")
    rope = found["rope_parameters"]
    period = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
    if keys.integer("attention.temperature_length", period) != period:
        raise keys.invalid("attention.temperature_length", f"the original context, {period}")
    beta = keys.number("attention.temperature_scale", QUERY_SCALING)
    return found | {
        "model_type": "mistral4",
        "apply_yarn_scaling": False,
        "rope_parameters": rope | {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period},
    }


FAMILY = Family(("mistral4",), "Mistral4Config", spec, {"mistral4": from_gguf})
