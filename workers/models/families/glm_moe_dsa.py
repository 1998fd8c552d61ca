"""GLM-5 to GLM-5.2: sparse attention, in which a layer may reuse an earlier layer's choice of rows."""

from typing import Any

from latentserve.workers.models import blocks
from latentserve.workers.models.families import deepseek_v32
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.spec import ModelSpec

GLM_5_2_CONTEXT = 1 << 20


def spec(config: Any) -> ModelSpec:
    return blocks.decoder(config, blocks.sparse_mla(config, index_interleaved=True), blocks.mixture(config))


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    """The first files of GLM-5.2 do not say which layers share a choice. llama.cpp knows them by their context."""
    found = deepseek_v32.from_gguf(header, keys, config) | {"model_type": "glm_moe_dsa"}
    if "attention.indexer.types" not in keys and config["max_position_embeddings"] >= GLM_5_2_CONTEXT:
        return found | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    has_indexer = keys.numbers("attention.indexer.types", config["num_hidden_layers"], 1)
    return found | {"indexer_types": ["full" if each else "shared" for each in has_indexer]}


FAMILY = Family(("glm_moe_dsa",), "GlmMoeDsaConfig", spec, {"glm-dsa": from_gguf})
