"""Finds the family of a config or of a GGUF file, and has it declare the model."""

import dataclasses
import importlib
import pkgutil
from typing import Any

from latentserve.workers.models import families
from latentserve.workers.models.family import Family
from latentserve.workers.models.gguf.config import read_config
from latentserve.workers.models.gguf.metadata import GgufHeader
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.models.multimodal import text_config
from latentserve.workers.models.refusals import (
    refuse_architecture,
    refuse_dropped_indexer,
    refuse_settings,
    refuse_unsupported,
)
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.startup import StartupError

FILES = [f"{families.__name__}.{each.name}" for each in pkgutil.iter_modules(families.__path__)]
FAMILIES: list[Family] = [importlib.import_module(name).FAMILY for name in FILES]
MODEL_TYPES = {model_type for family in FAMILIES for model_type in family.model_types}
GGUF_READERS = {name: reader for family in FAMILIES for name, reader in family.gguf.items()}
# The decoder needs no token IDs, so a strange one need not fail transformers' validation.
NO_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
DECLARE_A_DRAFTER = ("num_nextn_predict_layers", "num_mtp_layers", "dspark_block_size")


def model_spec(published: dict[str, Any]) -> ModelSpec:
    """Build the spec from a published config.json. The checkpoint's reader adds the quantization."""
    import transformers

    raw = text_config(published)
    family = family_of(raw)
    refuse_settings(raw, family.fixed)
    settings = {key: value for key, value in raw.items() if key != "model_type"} | NO_TOKENS
    try:
        if family.config_class == "DeepseekV4Config":
            check_ratios(raw)
        if raw.get("dspark_block_size"):
            settings["num_nextn_predict_layers"] = dspark_layers(raw)
        config = getattr(transformers, family.config_class).from_dict(settings) if family.config_class else settings
        model = family.spec(config)
    except StartupError:
        raise
    except Exception as error:  # transformers raises several unrelated types for a bad field.
        raise StartupError(f"config.json is not valid: {' '.join(str(error).split())}") from error
    refuse_dropped_indexer(raw, model)
    return dataclasses.replace(model, has_mtp=any(map(raw.get, DECLARE_A_DRAFTER)))


def check_ratios(config: dict[str, Any]) -> None:
    """transformers turns V4's ratios into layer types, and its error for any other ratio names no field."""
    if not config.get("layer_types") and not set(config.get("compress_ratios") or ()) <= {0, 4, 128}:
        raise ValueError("compress_ratios may hold only 0, 4 and 128.")


def dspark_layers(config: dict[str, Any]) -> int:
    """DeepSeek-V4-Flash-0731 declares one and has three. Only its list of ratios, which transformers cuts, shows it."""
    listed = len(config.get("compress_ratios") or ()) - config["num_hidden_layers"]
    return max(1, listed, config.get("num_nextn_predict_layers") or 0)


def family_of(config: dict[str, Any]) -> Family:
    """Find the family of a text model's config."""
    refuse_unsupported(config, MODEL_TYPES)
    candidates = [family for family in FAMILIES if config["model_type"] in family.model_types]
    return max(candidates, key=lambda family: (any(map(config.get, family.marks)), not family.marks))


def gguf_config(header: GgufHeader) -> Config:
    """The config.json that a GGUF model was converted from."""
    refuse_architecture(header.metadata, GGUF_READERS)
    return read_config(header, GGUF_READERS[header.metadata.text("general.architecture")])
