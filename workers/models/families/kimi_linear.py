"""Kimi Linear: Kimi Delta Attention in most layers, and latent attention without rotation in the others."""

from typing import Any

from latentserve.workers.models import blocks
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf import config as gguf
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.names import KDA_NAMES, MIXTRAL_NAMES
from latentserve.workers.models.spec import ModelSpec

# Settings that Moonshot's code reads and transformers ignores, with the one value that is implemented.
FIXED = {"moe_router_activation_func": "sigmoid", "mla_use_nope": True}
RENAMES = KDA_NAMES + MIXTRAL_NAMES


def spec(config: Any) -> ModelSpec:
    mixers = blocks.hybrid(config, blocks.kda(config), blocks.mla(config, rotates=False))
    return blocks.decoder(config, mixers, blocks.mixture(config))


def from_gguf(header: GgufHeader, keys: Metadata, config: Config) -> Config:
    """The file does not say that the experts' weights are normalized, which llama.cpp has built in."""
    keys.refuse_unless("expert_gating_func", gguf.SIGMOID)
    own = gguf.mixture(header, keys, config)
    del own["rope_parameters"]
    kinds = ["linear_attention" if each else "full_attention" for each in gguf.recurrent_layers(keys, config)]
    return own | {
        "model_type": "kimi_linear",
        "layer_types": kinds,
        "first_k_dense_replace": own.get("first_k_dense_replace", len(kinds)),
        "num_local_experts": own.pop("n_routed_experts", 0),
        "norm_topk_prob": True,
        "linear_num_heads": config["num_attention_heads"],
        "linear_head_dim": keys.integer("kda.head_dim"),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
    }


FAMILY = Family(("kimi_linear",), "KimiLinearConfig", spec, {"kimi-linear": from_gguf}, RENAMES, fixed=FIXED)
