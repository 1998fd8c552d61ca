"""Qwen2 and Qwen2.5: grouped-query attention with biases."""

from typing import Any

from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.spec import ModelSpec


def spec(config: Any) -> ModelSpec:
    return blocks.decoder(config, blocks.gqa(config, config.sliding_window, qkv_bias=True))


FAMILY = Family(("qwen2",), "Qwen2Config", spec, {"qwen2": gguf.grouped})
