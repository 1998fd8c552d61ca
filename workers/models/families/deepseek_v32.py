"""DeepSeek V3.2: V3 with sparse attention."""

from typing import Any

from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.spec import ModelSpec


def spec(config: Any) -> ModelSpec:
    return blocks.decoder(config, blocks.sparse_mla(config, index_interleaved=False), blocks.mixture(config))


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    return gguf.mixture(header, keys, config) | {
        "model_type": "deepseek_v32",
        "index_n_heads": keys.integer("attention.indexer.head_count"),
        "index_head_dim": keys.integer("attention.indexer.key_length"),
        "index_topk": keys.integer("attention.indexer.top_k"),
    }


FAMILY = Family(("deepseek_v32",), "DeepseekV32Config", spec, {"deepseek32": from_gguf})
