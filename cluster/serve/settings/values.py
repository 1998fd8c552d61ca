"""A setting's value, from the ways that people write it. Each function raises a ValueError that says what is wanted."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from latentserve.cluster.parameters import SamplingValues
from latentserve.cluster.serve.settings.yaml_file import field_name
from latentserve.workers.protocol.startup import DRAFTERS

MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}  # As vLLM reads them.
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
NUMBER = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?"
OFF = ("off", "false", "no", "none")


def one_or_many(value: Any) -> Any:
    """A text is one value, whatever it holds: a name or a key may have commas in it."""
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else (value,)


def token_count(value: Any) -> Any:
    """`32k` is 32,000, and `32K` is 32,768."""
    if parts := re.fullmatch(rf"{NUMBER}([kKmM])", str(value).strip()):
        return int(Decimal(parts[1]) * MULTIPLES[parts[2]])
    return value


def duration(value: Any) -> Any:
    """In seconds. A text needs its unit: someone who meant days by `30` must not lose everything in half a minute."""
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


def sampling_values(value: Any) -> dict[str, Any]:
    values = json.loads(value) if isinstance(value, str) else value
    if not isinstance(values, dict):
        raise ValueError("it must be a JSON object")
    values = {field_name(key): each for key, each in values.items()}
    if unknown := values.keys() - SamplingValues.model_fields:
        raise ValueError(f"{unknown.pop()} is not one of {', '.join(SamplingValues.model_fields)}")
    return SamplingValues(**values).given


def layer_count(value: Any) -> Any:
    """Left to pydantic, a mistake would be told only that it is not `all`."""
    text = str(value).strip().lower()
    if value is not None and not re.fullmatch(r"all|[0-9]{1,9}", text):
        raise ValueError("it must be `all`, or a number of layers")
    return None if value is None else text if text == "all" else int(text)


def drafter_name(value: Any) -> Any:
    """A keyword in any letter case, or a model. Many files write `off` as `false`."""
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
