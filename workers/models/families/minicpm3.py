"""MiniCPM3: latent attention and dense MLPs, with scaled embeddings, blocks and logits."""

import math
from dataclasses import replace
from typing import Any

from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.spec import ModelSpec


def spec(config: Any) -> ModelSpec:
    """The model scales each block's output. Only norms read the residual, so the embedding is divided instead."""
    mixer = blocks.mla(config)
    model = blocks.decoder(config, replace(mixer, rotary=replace(mixer.rotary, interleaved=False)))
    added = config.scale_depth / math.sqrt(config.num_hidden_layers)
    logit_scale = config.dim_model_base / config.hidden_size
    vocabulary = replace(model.vocabulary, embedding_scale=config.scale_emb / added, logit_scale=logit_scale)
    residual = replace(model.residual, epsilon=config.rms_norm_eps / added**2)
    return replace(model, vocabulary=vocabulary, residual=residual)


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    """The file leaves out the scales, which llama.cpp has built in."""
    scales = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256}
    return gguf.latent(header, keys, config) | scales | {"model_type": "minicpm3"}


FAMILY = Family(("minicpm3",), "MiniCPM3Config", spec, {"minicpm3": from_gguf})
