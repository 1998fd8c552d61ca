"""Youtu-LLM: latent attention and dense MLPs."""

from typing import Any

from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.spec import ModelSpec


def spec(config: Any) -> ModelSpec:
    return blocks.decoder(config, blocks.mla(config))


FAMILY = Family(("youtu", "youtu_llm"), "YoutuConfig", spec)
