"""Qwen3: grouped-query attention that norms each query and key."""

from typing import Any

from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.spec import ModelSpec


def spec(config: Any) -> ModelSpec:
    return blocks.decoder(config, blocks.gqa(config, config.sliding_window, head_norms=True))


FAMILY = Family(("qwen3",), "Qwen3Config", spec, {"qwen3": gguf.grouped})
