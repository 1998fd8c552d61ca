"""The values that vLLM and SGLang write differently. Each function says what becomes of one flag's value."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

DTYPES = {"bf16": "bfloat16", "float": "float32", "fp32": "float32"}
LOG_LEVELS = {"trace": "debug", "warn": "warning", "critical": "error", "fatal": "error"}
CHECKPOINT_FORMATS = re.compile(
    r"(auto.)?(awq|gptq)(.marlin)?|marlin|moe.wna16|compressed.tensors|modelopt(.fp4|.fp8|.mixed)?|gguf|none"
)


@dataclass(frozen=True, slots=True)
class Outcome:
    """What one flag comes to. The note and the refusal follow the flag's name in a message."""

    settings: dict[str, Any] = field(default_factory=dict)
    note: str | None = None
    refusal: str | None = None


def ignored(reason: str) -> Outcome:
    return Outcome(note=f"is ignored. {reason}")


def refused(instead: str) -> Outcome:
    return Outcome(refusal=f"is not supported. {instead}")


def word(value: Any) -> str:
    return str(value).strip().lower()


def is_off(value: Any) -> bool:
    return word(value) in ("false", "no", "off", "0")


def json_object(value: Any) -> dict[str, Any] | None:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def dtype(value: Any) -> Outcome:
    if word(value) == "half":
        return Outcome({"dtype": "bfloat16"}, note="half is taken as bfloat16. There is no float16.")
    return Outcome({"dtype": DTYPES.get(word(value), value)})


def cache_dtype(value: Any) -> Outcome:
    if word(value) in ("fp8_e4m3", "fp8_ds_mla"):
        return Outcome({"kv_cache_dtype": "fp8"})
    if word(value) == "fp8_e5m2":
        return Outcome({"kv_cache_dtype": "fp8"}, note="fp8_e5m2 is taken as fp8, which is e4m3.")
    if word(value) in ("bf16", "bfloat16"):
        return Outcome({"kv_cache_dtype": "auto"}, note="bfloat16 is taken as auto, which keeps the cache in --dtype.")
    return Outcome({"kv_cache_dtype": value})


def quantization(value: Any) -> Outcome:
    if CHECKPOINT_FORMATS.fullmatch(word(value)):
        return Outcome({"quantization": None}, note="is ignored. A checkpoint's own format is read from its files.")
    return Outcome({"quantization": value})


def without_prefix_caching(value: Any) -> Outcome:
    return Outcome({"enable_prefix_caching": is_off(value)})


def context_length(value: Any) -> Outcome:
    return Outcome({"max_context": None if word(value) in ("-1", "auto") else value})


def prefill_chunk(value: Any) -> Outcome:
    if word(value) == "-1":
        return ignored("Prefill is always chunked.")
    return Outcome({"max_num_batched_tokens": value})


def context_ranks(value: Any) -> Outcome:
    if not is_count(value):
        return Outcome(refusal="must be a number of ranks.")
    if word(value) == "1":
        return Outcome({"shard_cache": False})
    return Outcome({"shard_cache": True}, note="is taken as --shard-cache, which uses all of a group's ranks.")


def attention_ranks(value: Any) -> Outcome:
    if not is_count(value):
        return Outcome(refusal="must be a number of ranks.")
    if word(value) == "1":
        return Outcome({"data_parallel_attention": False})
    note = "is taken as --data-parallel-attention, which uses all of a stage's ranks."
    return Outcome({"data_parallel_attention": True}, note=note)


def is_count(value: Any) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]{0,8}", word(value)))


def log_level(value: Any) -> Outcome:
    return Outcome({"log_level": LOG_LEVELS.get(word(value), value)})


def traces_endpoint(value: Any) -> Outcome:
    """SGLang takes a bare HOST:PORT, and sends gRPC to it."""
    return Outcome({"otlp_endpoint": value if "://" in word(value) else f"grpc://{value}"})


def generation_config(value: Any) -> Outcome:
    """vLLM keeps its limit on a reply among the sampling defaults."""
    config = json_object(value)
    if config is None or "max_new_tokens" not in config:
        return Outcome({"override_generation_config": value})
    sampling = {name: each for name, each in config.items() if name != "max_new_tokens"}
    return Outcome({"override_generation_config": sampling, "max_output_tokens": config["max_new_tokens"]})


def speculative_config(value: Any) -> Outcome:
    """Drafts change no reply, so a drafter that cannot run here is no reason to refuse."""
    config = json_object(value)
    if config is None:
        return Outcome(refusal='must be a JSON object, such as {"method": "mtp"}.')
    drafter = drafter_for(word(config.get("method") or ""), config.get("model"))
    if drafter is None:
        return ignored("It names no drafter that runs here, so --speculate chooses one.")
    if config.keys() - {"method", "model"}:
        return Outcome({"speculate": drafter}, note="chooses only the drafter. The number of drafts tunes itself.")
    return Outcome({"speculate": drafter})


def drafter_for(method: str, model: Any) -> str | None:
    if method.startswith("ngram") or word(model) in ("ngram", "[ngram]"):
        return "ngram"
    # SGLang's EAGLE with no model of its own is the checkpoint's prediction layer.
    if method.endswith("mtp") or (method in ("nextn", "eagle") and not model):
        return "mtp"
    if method == "none":
        return "off"
    # With no method, vLLM too tells a head from a whole model by its name.
    is_head = re.search(r"eagle|medusa|speculator|dflash|nextn", word(model))
    if model and (method in ("draft_model", "standalone") or not (method or is_head)):
        return str(model)
    return None
