"""Converts the values that vLLM, SGLang and llama.cpp write differently. A ValueError says what was expected."""

import re
from collections.abc import Callable
from typing import Any

from latentserve.workers.protocol.startup import BELOW

NOT_GIVEN = object()  # A flag whose value is converted to this sets nothing.
CHECKPOINT_FORMATS = (
    r"(auto.)?(awq|gptq)(.marlin)?|marlin|moe.wna16|compressed.tensors|modelopt(.fp4|.fp8|.mixed)?|gguf|none"
)


def synonyms(ours: dict[str, Any]) -> Callable[[Any], Any]:
    """Each key is a regex for values of theirs. Other values stay as they are. None selects the default."""
    return lambda value: next((ours[regex] for regex in ours if re.fullmatch(regex, word(value))), value)


def word(value: Any) -> str:
    return str(value).strip().lower()


def is_off(value: Any) -> bool:
    return word(value) in ("false", "no", "off", "0")


def is_several_ranks(value: Any) -> bool:
    if not is_count(value):
        raise ValueError("it must be a number of ranks")
    return int(value) > 1


def is_count(value: Any) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]{0,8}", word(value)))


def gguf_repository(value: Any) -> str:
    """To llama.cpp, a repository with no tag means its usual quantization."""
    name = str(value).strip()
    return name if ":" in name else f"{name}:latest"


def layers_below(value: Any) -> Any:
    if not re.fullmatch("[0-9]{1,9}", word(value)):
        raise ValueError("it must be a number of layers")
    return f"{BELOW}{int(value)}" if int(value) else 0


def all_layers(value: Any) -> Any:
    return NOT_GIVEN if is_off(value) else "all"


def device_for_layers(value: Any) -> Any:
    if not re.fullmatch("-?[0-9]{1,9}|auto|all", word(value)):
        raise ValueError("it must be a number of layers, `auto` or `all`")
    return "cpu" if word(value) == "0" else NOT_GIVEN


def traces_endpoint(value: Any) -> Any:
    """SGLang takes a bare HOST:PORT, and sends gRPC to it."""
    return value if "://" in word(value) else f"grpc://{value}"


def drafter_for(method: str, model: Any) -> str | None:
    if method.startswith("ngram") or word(model) in ("ngram", "[ngram]"):
        return "ngram"
    # With no model of their own, DSpark and SGLang's EAGLE are the checkpoint's drafter.
    if method.endswith("mtp") or (method in ("nextn", "eagle", "dspark") and not model):
        return "mtp"
    if method == "none":
        return "off"
    # With no method, vLLM too tells a head from a whole model by its name.
    is_head = re.search(r"eagle|medusa|speculator|dflash|nextn", word(model))
    if model and (method in ("draft_model", "standalone") or not (method or is_head)):
        return str(model)
    return None
