"""DeepSeek V3 and R1, and Kimi K2: latent attention, and experts chosen by a sigmoid."""

from typing import Any

from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.spec import ModelSpec


def spec(config: Any) -> ModelSpec:
    return blocks.decoder(config, blocks.mla(config), blocks.mixture(config))


FAMILY = Family(("deepseek_v3", "kimi_k2"), "DeepseekV3Config", spec)
