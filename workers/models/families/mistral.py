"""Mistral: Llama with a sliding window."""

from typing import Any

from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.spec import ModelSpec


def spec(config: Any) -> ModelSpec:
    return blocks.decoder(config, blocks.gqa(config, config.sliding_window))


FAMILY = Family(("mistral",), "MistralConfig", spec)
