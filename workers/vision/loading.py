"""Has transformers load a tower and its projector, from any names that it knows, with no text model around them."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from latentserve.workers.checkpoint.headers import read_headers
from latentserve.workers.checkpoint.pickled import as_safetensors
from latentserve.workers.checkpoint.tower_files import WAY_OUT, tower_tensors
from latentserve.workers.models.multimodal import is_vision
from latentserve.workers.models.towers import TOWERS
from latentserve.workers.protocol.startup import StartupError, Vision

NO_LAYERS = {"num_hidden_layers": 0, "vocab_size": 1} | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])


def load_model(folder: Path, vision: Vision, dtype: torch.dtype) -> Any:
    """Return transformers' model, for its `get_image_features`. Its text model has no layers and one token."""
    weights = read_weights(folder)
    prefix = TOWERS[vision.family].prefix
    try:
        with quietly():
            config = getattr(transformers, f"{prefix}Config").from_dict(without_text_model(vision))
            model, report = getattr(transformers, f"{prefix}ForConditionalGeneration").from_pretrained(
                None, config=config, state_dict=weights, dtype=dtype, attn_implementation={"vision_config": "sdpa"},
                use_kernels=False, ignore_mismatched_sizes=True, output_loading_info=True,
            )  # fmt: skip
    except Exception as error:  # transformers raises several unrelated types.
        reason = " ".join(str(error).split())
        raise StartupError(f"transformers cannot load the vision tower ({reason}); upgrade it, {WAY_OUT}.") from error
    faulty = [*filter(is_vision, report["missing_keys"]), *(name for name, *_ in report["mismatched_keys"])]
    if faulty:
        raise StartupError(
            f"The vision tower's {min(faulty)} is missing from {folder}, or has another shape than config.json says; "
            f"download the model again, {WAY_OUT}."
        )
    return model.model


def without_text_model(vision: Vision) -> dict[str, Any]:
    config = json.loads(vision.config)
    # Only GLM's and Mistral Large's classes insist on their own text model.
    llama = {"model_type": "llama", "num_attention_heads": 1, "num_key_value_heads": 1}
    own = {} if vision.family in ("glm5_next", "mistral_large4") else llama
    return config | {"text_config": own | config["text_config"] | NO_LAYERS, "tie_word_embeddings": False}


def read_weights(folder: Path) -> dict[str, Tensor]:
    weights = {}
    for path in map(as_safetensors, sorted(set(tower_tensors(folder).values()))):
        names = [header.name for header in read_headers(path) if is_vision(header.name)]
        with safe_open(path, "pt") as file:
            weights |= {name: file.get_tensor(name).clone() for name in names}  # The file may be overwritten later.
    return weights


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep transformers from reporting that the text model's weights are missing."""
    logging = transformers.utils.logging
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(before)
