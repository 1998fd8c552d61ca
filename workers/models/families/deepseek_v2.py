"""DeepSeek V2 and V2-Lite: latent attention, and experts chosen by a softmax."""

from typing import Any

from latentserve.kernels.types import Scoring
from latentserve.workers.models import blocks
from latentserve.workers.models.families import deepseek_v32, glm_moe_dsa, mistral4
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.startup import StartupError


def spec(config: Any) -> ModelSpec:
    is_grouped = config.topk_method == "group_limited_greedy"
    mlps = blocks.mixture(config, Scoring.SOFTMAX, grouped=is_grouped, best_per_group=1)
    if mlps and config.topk_method not in ("greedy", "group_limited_greedy"):
        raise StartupError(f"config.json sets topk_method to {config.topk_method!r}, which DeepSeek-V2 does not have.")
    if mlps and getattr(config, "norm_topk_prob", False):
        raise StartupError("config.json sets norm_topk_prob, which is not supported for DeepSeek-V2.")
    return blocks.decoder(config, blocks.mla(config), mlps)


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    """Files of V3, of V3.2 and of Mistral's mixtures may have this architecture too."""
    if "blk.0.indexer.attn_k.weight" in header.tensors:
        is_glm = header.metadata.text("tokenizer.ggml.pre", "") == "glm4"
        return (glm_moe_dsa if is_glm else deepseek_v32).from_gguf(header, keys, config)
    reader = mistral4.from_gguf if keys.number("attention.temperature_scale", 0) else gguf.mixture
    return reader(header, keys, config)


FAMILY = Family(("deepseek_v2",), "DeepseekV2Config", spec, {"deepseek2": from_gguf})
