"""Llama and SmolLM2: grouped-query attention and dense MLPs."""

from typing import Any

from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.startup import StartupError

# The GGUF converter drops Mistral v0.1's window, so it is recognized by its layers, MLP width, context and rope base.
MISTRAL_7B = (32, 14336, 32768, 10000)
MISTRAL_7B_WINDOW = 4096


def spec(config: Any) -> ModelSpec:
    return blocks.decoder(config, blocks.gqa(config))


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    """Mistral's files have this architecture too."""
    if keys.integer("expert_count", 0):
        raise StartupError(f"{keys.file} is a Mixtral, a llama with experts, which is not supported.")
    found: Config = gguf.grouped(header, keys, config) | {gguf.CHANGES: ["rotary_interleaved"]}
    sizes = (config[name] for name in ("num_hidden_layers", "intermediate_size", "max_position_embeddings"))
    is_mistral_7b = (*sizes, found["rope_parameters"]["rope_theta"]) == MISTRAL_7B
    window = keys.integer("attention.sliding_window", MISTRAL_7B_WINDOW if is_mistral_7b else 0, least=0)
    return found | {"model_type": "mistral", "sliding_window": window} if window else found


FAMILY = Family(("llama",), "LlamaConfig", spec, {"llama": from_gguf})
