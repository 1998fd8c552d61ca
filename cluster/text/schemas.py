"""From a JSON schema, as clients write it, to one that llguidance takes."""

from typing import Any

from latentserve.cluster.errors import ApiError

MAX_DEPTH = 64
MAX_BYTES = 1 << 20
MAX_OPTIONAL = 2000  # Properties of one object. The cost of compiling grows with their square.
TOO_LARGE = f"The schemas or grammar are over the limit of {MAX_BYTES >> 20} MiB."
# With free white space, a model can pad for ever.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
Part = dict[str, Any]  # One of llguidance's grammars.


def from_schema(schema: dict[str, Any], param: str, strict: bool) -> Part:
    check_size(schema, param)
    return {"json_schema": schema | {"x-guidance": SPACING | {"lenient": not strict}}}


def check_size(schema: dict[str, Any], param: str) -> None:
    level: list[Any] = [schema]
    values = 0
    for _ in range(MAX_DEPTH):
        values += sum(map(len, level))
        if values > MAX_BYTES // 3:  # Each takes a character, a comma and a space.
            raise ApiError(TOO_LARGE, param)
        if any(optional_properties(item) > MAX_OPTIONAL for item in level):
            message = f"The schema has an object with more optional properties than the limit of {MAX_OPTIONAL:,}."
            raise ApiError(f"{message} List some as required, or leave some out.", param)
        level = [each for item in level for each in (item.values() if isinstance(item, dict) else item)]
        level = [item for item in level if isinstance(item, dict | list)]
    if level:
        raise ApiError(f"The schema is nested deeper than the limit of {MAX_DEPTH}.", param)


def optional_properties(schema: Any) -> int:
    if not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
        return 0
    required = schema.get("required")
    return len(schema["properties"]) - (len(required) if isinstance(required, list) else 0)
