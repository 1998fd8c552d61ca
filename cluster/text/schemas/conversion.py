"""Converts a client's JSON schema to an llguidance grammar, within limits on its size."""

import json
from typing import Any

from latentserve.cluster.errors import ApiError
from latentserve.cluster.text.schemas.objects import MAX_OPTIONAL
from latentserve.cluster.text.schemas.rewriter import Rewriter

MAX_DEPTH = 64
MAX_PATH = 16_384
MAX_BYTES = 1 << 20
TOO_LARGE = f"The schemas or grammar are over the limit of {MAX_BYTES >> 20} MiB."
# If whitespace were free, a model could pad its reply for ever.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
Part = dict[str, Any]  # One of llguidance's grammars.


def from_schema(schema: dict[str, Any], param: str, strict: bool) -> Part:
    """A keyword that cannot be enforced is dropped, or refused if `strict`. This blocks: call it in a thread."""
    check_size(schema, param)
    return as_part(Rewriter(schema, param, strict).rewrite(), strict)


def as_part(rewritten: dict[str, Any], strict: bool) -> Part:
    return {"json_schema": rewritten | {"x-guidance": SPACING | {"lenient": not strict}}}


def check_size(schema: dict[str, Any], param: str) -> None:
    level: list[Any] = [schema]
    values = 0
    path = 0
    for _ in range(MAX_DEPTH):
        values += sum(map(len, level))
        if values > MAX_BYTES // 3:  # Each value takes at least a character, a comma and a space.
            raise ApiError(TOO_LARGE, param)
        path += max((len(key) for item in level if isinstance(item, dict) for key in item), default=0)
        if path > MAX_PATH:
            raise ApiError(f"The schema's names are too long: the limit is {MAX_PATH:,} characters in a path.", param)
        if any(optional_properties(item) > MAX_OPTIONAL for item in level):
            message = f"The schema has an object with more optional properties than the limit of {MAX_OPTIONAL:,}."
            raise ApiError(f"{message} List some as required, or leave some out.", param)
        level = [each for item in level for each in (item.values() if isinstance(item, dict) else item)]
        level = [item for item in level if isinstance(item, dict | list)]
    if level:
        raise ApiError(f"The schema is nested deeper than the limit of {MAX_DEPTH}.", param)
    if len(json.dumps(schema, ensure_ascii=False)) > MAX_BYTES:
        raise ApiError(TOO_LARGE, param)


def optional_properties(schema: Any) -> int:
    if not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
        return 0
    required = schema.get("required")
    return len(schema["properties"]) - (len(required) if isinstance(required, list) else 0)
