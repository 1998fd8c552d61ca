"""The config of a LoRA adapter, as peft saves it. Reading it needs no torch."""

import math
import re
from pathlib import Path
from typing import Any

from latentserve.workers.checkpoint.files import read_json
from latentserve.workers.protocol.startup import AdapterError, StartupError

CONFIG = "adapter_config.json"
# Each of these, if it is set, makes an adapter more than a low-rank update of some matrices.
UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules",
    "trainable_token_indices": "trained tokens",
    "lora_bias": "biases of its own",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "routing among adapters",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
# The other ways to initialize an adapter, such as PiSSA, also change the base's weights.
PLAIN_INITIALIZATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
MERGE = "merge it into the model with peft's merge_and_unload"


def read_config(folder: Path) -> dict[str, Any]:
    """Read the config, and refuse whatever in it cannot be applied."""
    try:
        config = read_json(folder / CONFIG)
    except StartupError as error:
        raise AdapterError(str(error)) from error
    if str(kind := config.get("peft_type") or "LORA").upper() != "LORA":
        raise AdapterError(f"The adapter's peft_type is {kind!r}, and only LORA can be served.")
    for key, feature in UNSUPPORTED.items():
        if config.get(key):
            raise AdapterError(f"The adapter has {feature} ({key}), which cannot be applied; {MERGE}.")
    if (bias := config.get("bias") or "none") != "none":
        raise AdapterError(f"The adapter trained the model's biases (bias is {bias!r}); {MERGE}.")
    if str(start := config.get("init_lora_weights")).lower() not in PLAIN_INITIALIZATIONS:
        raise AdapterError(
            f"The adapter's init_lora_weights is {start!r}, which changes the base's weights; "
            "save it with peft's path_initial_model_for_weight_conversion."
        )
    return config


def scale_of(config: dict[str, Any], target: str, rank: int) -> float:
    """What a module's or a parameter's update is multiplied by. The first pattern that matches gives its alpha."""
    try:
        patterns = config.get("alpha_pattern") or {}
        matches = (alpha for key, alpha in patterns.items() if re.match(rf"(.*\.)?({key})$", target))
        alpha = float(next(matches, config.get("lora_alpha", 8)))
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise AdapterError(f"The adapter's lora_alpha or alpha_pattern is not valid: {error}.") from error
