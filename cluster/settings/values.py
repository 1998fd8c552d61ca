"""Parses the values of settings in the forms that people write. A ValueError says what was expected."""

import contextlib
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from latentserve.cluster.parameters import SamplingValues
from latentserve.cluster.settings.yaml_file import field_name
from latentserve.workers.protocol.startup import BELOW, DRAFTERS

MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}  # As vLLM reads them.
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
NUMBER = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?"
OFF = ("off", "false", "no", "none")
MEDIA = ("image", "video", "audio", "vision_chunk")
MAX_IMAGES = 999  # As in vLLM. A chat resends its images, so a low limit would end long conversations.


def one_or_many(value: Any) -> Any:
    """A string is always one value, because a name or a key may contain commas."""
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else (value,)


def token_count(value: Any) -> Any:
    """`32k` is 32,000, and `32K` is 32,768."""
    if parts := re.fullmatch(rf"{NUMBER}([kKmM])", str(value).strip()):
        return int(Decimal(parts[1]) * MULTIPLES[parts[2]])
    return value


def duration(value: Any) -> Any:
    """Returns seconds. A string needs a unit, so that a `30` that meant days does not delete data in half a minute."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if text in OFF:
        return None
    if parts := re.fullmatch(rf"{NUMBER}(s|seconds?|m|minutes?|h|hours?|d|days?|w|weeks?)", text):
        return float(parts[1]) * UNIT_SECONDS[parts[2][0]]
    raise ValueError("it must be `off`, or a number with a unit of s, m, h, d or w, such as 30d")


def template_text(value: Any) -> Any:
    """The file is read here, once, because the ingress may run on another machine."""
    if not isinstance(value, str) or "{{" in value:
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(error.strerror) from error


def json_object(value: Any) -> dict[str, Any]:
    """Takes a mapping, its JSON, or counts such as `image=4,video=0`. Keys are normalised like settings' names."""
    if isinstance(value, str) and re.fullmatch(r"\w+=[0-9]+(, ?\w+=[0-9]+)*", value):
        value = dict(pair.strip().split("=") for pair in value.split(","))
    with contextlib.suppress(TypeError, ValueError):
        value = json.loads(value)
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    return {field_name(key): each for key, each in value.items()}


def sampling_values(value: Any) -> dict[str, Any]:
    values = json_object(value)
    if unknown := values.keys() - SamplingValues.model_fields:
        raise ValueError(f"{unknown.pop()} is not one of {', '.join(SamplingValues.model_fields)}")
    return SamplingValues(**values).given


def media_limits(value: Any) -> dict[str, Any]:
    """Takes vLLM's forms: `{"image": 4}` and `{"image": {"count": 4}}`. Other media are never taken."""
    limits = json_object(value)
    if unknown := limits.keys() - MEDIA:
        raise ValueError(f"{unknown.pop()} is not one of {', '.join(MEDIA)}")
    images = limits.get("image", limits.get("vision_chunk", MAX_IMAGES))  # That is vLLM's name for Kimi's images.
    return {"image": images.get("count", MAX_IMAGES) if isinstance(images, dict) else images}


def layer_count(value: Any) -> Any:
    """Parses `all`, a number of MoE layers, or `below:N`."""
    text = str(value).strip().lower()
    if value is not None and not re.fullmatch(rf"all|({BELOW})?[0-9]{{1,9}}", text):
        raise ValueError("it must be `all`, or a number of layers")
    return None if value is None else int(text) if text.isdecimal() else text


def drafter_name(value: Any) -> Any:
    """Takes a keyword in any letter case, or a model. Many files write `off` as `false`."""
    word = str(value).strip().lower()
    if word in OFF:
        return "off"
    return word if word in DRAFTERS else value


def postgresql_url(url: SecretStr | None) -> SecretStr | None:
    if url and not re.fullmatch(
        r"(?i)postgres(ql)?(\+\w+)?://(.*@)?(\[.*\]|[^:/]*)(:\d+)?([/?].*)?", url.get_secret_value()
    ):
        raise ValueError("it must look like postgresql://user:password@host:5432/name; for SQLite, give --data-dir")
    return url
