"""Has transformers load a tower and its projector, from any names that it knows, with no text model around them."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from latentserve.workers.checkpoint.tower_files import WAY_OUT
from latentserve.workers.models.multimodal import is_vision
from latentserve.workers.models.towers import TOWERS
from latentserve.workers.protocol.startup import StartupError, Vision

NO_LAYERS = {"num_hidden_layers": 0, "vocab_size": 1} | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])


def load_model(weights: dict[str, Tensor], vision: Vision, dtype: torch.dtype) -> Any:
    """Return transformers' model, for its `get_image_features`. Its text model has no layers and one token."""
    model, report = from_tensors(weights, vision, dtype)
    if missing := sorted(filter(is_vision, report["missing_keys"])):
        raise StartupError(f"The checkpoint lacks the vision tower's {missing[0]}; download it again, {WAY_OUT}.")
    if TOWERS[vision.family].processor == "pixtral":
        model.model.vision_tower.transformer.register_forward_pre_hook(without_mask, with_kwargs=True)
        # transformers squeezes the projector's first dimension, which breaks an image of one row, such as an icon.
        model.model.multi_modal_projector.register_forward_hook(lambda module, args, rows: rows[None])
    return model.model


def converted(weights: dict[str, Tensor], vision: Vision, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return some of a tower's weights as they are in the `state_dict` of what `load_model` returns."""
    model, report = from_tensors(weights, vision, dtype)
    if unexpected := sorted(report["unexpected_keys"]):
        raise StartupError(f"The model has no tensor {unexpected[0]}.")
    held = model.model.state_dict()
    return {name: held[name] for name in held if f"model.{name}" not in report["missing_keys"]}


def from_tensors(weights: dict[str, Tensor], vision: Vision, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    prefix = TOWERS[vision.family].prefix
    try:
        with quietly():
            config = getattr(transformers, f"{prefix}Config").from_dict(without_text_model(vision))
            model, report = getattr(transformers, f"{prefix}ForConditionalGeneration").from_pretrained(
                None, config=config, state_dict=dict(weights), dtype=dtype, use_kernels=False,
                attn_implementation={"vision_config": "sdpa"}, ignore_mismatched_sizes=True, output_loading_info=True,
            )  # fmt: skip
    except Exception as error:  # transformers raises several unrelated types.
        reason = " ".join(str(error).split())
        raise StartupError(f"transformers cannot load the vision tower ({reason}); upgrade it, {WAY_OUT}.") from error
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise StartupError(f"The vision tower's {name} has the shape {list(found)}; config.json says {list(wanted)}.")
    return model, report


def without_mask(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Pixtral's mask keeps a batch's images apart. With one image it hides nothing, and rules out flash attention."""
    return args, kwargs | {"attention_mask": None}


def without_text_model(vision: Vision) -> dict[str, Any]:
    config = json.loads(vision.config)
    # Only GLM's and Mistral Large's classes insist on their own text model.
    llama = {"model_type": "llama", "num_attention_heads": 1, "num_key_value_heads": 1}
    own = {} if vision.family in ("glm5_next", "mistral_large4") else llama
    return config | {"text_config": own | config["text_config"] | NO_LAYERS, "tie_word_embeddings": False}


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
