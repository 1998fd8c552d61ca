"""Working out which tool a call names."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from latentserve.cluster.text.formats import NAME

Schemas = Mapping[str, dict]  # Each tool's parameter schema, by the tool's name.

# Any family's text before the arguments, with a space in place of each tag.
HEAD = re.compile(rf'\s*(?:function\s+)?(?:name=")?({NAME})"?\s*(?:```(?:json)?\s*(?:```\s*)?)?')
# What models put before a call that has its name inside the JSON: a code fence, or the start of a list.
PREAMBLE = re.compile(r"\s*(?:```(?:json)?|\[)?\s*")
# Hermes' call, up to its arguments. Models also double its braces, or wrap it as OpenAI's API does.
WRAPPER = r'\{\s*(?:(?:"type"\s*:\s*"function"\s*,\s*)?"function"\s*:\s*)?'
ENVELOPE = re.compile(rf'(?:{WRAPPER})?\{{\s*"name"\s*:\s*"({NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*')
CALL_ID = re.compile(r"(?:call|toolu?|tooluse|chatcmpl|fc)[-_](?=.*\d|.{20}).*|(?=.*\d)[0-9a-f-]+")
CALL_NUMBER = re.compile(r":\d+\Z")
ARGUMENT_KEYS = ("arguments", "parameters")
RARE_ARGUMENT_KEYS = ("args", "input")  # These and CALL_KEYS are ordinary arguments if the tool lists them.
CALL_KEYS = {"id", "type"}


def name_in(head: str, schemas: Schemas) -> str | None:
    """Returns the name in a call's head, even one that no tool has, or None if the text is not a head."""
    found = HEAD.fullmatch(head)
    if not found:
        return None
    word = found[1]
    unnumbered = CALL_NUMBER.sub("", word)
    plain = unnumbered.removeprefix("functions.")
    loosest = re.sub(r"\Afunctions?[._]?|(?:[-_]\d+|\(\)|:call_\w+|\[CALL_ID\]\w+)\Z", "", unnumbered)
    return next((name for name in (word, plain, unnumbered, loosest) if name in schemas), plain)


def is_preamble(head: str) -> bool:
    return bool(PREAMBLE.fullmatch(head))


def name_ending(text: str, schemas: Schemas, stands_alone: bool) -> str | None:
    """The tool whose name is the text's last word. With `stands_alone`, that word must not continue a sentence."""
    text = CALL_NUMBER.sub("", text.rstrip("\n"))
    name = max(filter(text.endswith, schemas), key=len, default="")
    before = text.removesuffix(name)
    last = before.rstrip(" ")[-1:] if stands_alone else before[-1:]
    return name if name and not (last.isascii() and last.isalnum()) else None


def name_and_key(head: str, schemas: Schemas) -> tuple[str, str] | None:
    """Splits a head into the tool's name and the first key, when the tag between them is missing."""
    head = head.strip()
    splits = [(name, head.removeprefix(name).strip()) for name in schemas if head.startswith(name) and head != name]
    splits = [(name, key) for name, key in splits if key in properties_of(schemas[name]) or key.isidentifier()]
    return max(splits, key=lambda split: (split[1] in properties_of(schemas[split[0]]), len(split[0])), default=None)


def is_call_id(name: str, schemas: Schemas) -> bool:
    """Whether the name is really a call ID. Kimi imitates the IDs that it has seen, and then names no tool."""
    return name not in schemas and bool(CALL_ID.fullmatch(name))


def parse_object(text: str) -> dict[str, Any] | None:
    try:
        parsed = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def unwrap(call: dict[str, Any], schemas: Schemas) -> tuple[str, str] | None:
    """The name and arguments of a call that is one JSON object. Models also put the arguments beside the name."""
    name = call.get("name")
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        return None
    listed = properties_of(schemas.get(name, {}))
    holders = [
        *ARGUMENT_KEYS,
        *(key for key in RARE_ARGUMENT_KEYS if key not in listed and isinstance(call.get(key), dict)),
    ]
    beside = {key: value for key, value in call.items() if key not in {"name", *holders, *(CALL_KEYS - listed)}}
    arguments = next((call[key] for key in holders if call.get(key)), beside)
    if isinstance(arguments, dict):
        arguments = arguments | {key: value for key, value in beside.items() if key in listed - arguments.keys()}
    return name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def only_tool_taking(arguments: dict[str, Any], schemas: Schemas) -> str | None:
    """Returns the only tool that lists all of these keys and requires no other, or None if there is not exactly one."""
    fitting = [name for name, each in schemas.items() if required_of(each) <= arguments.keys() <= properties_of(each)]
    return fitting[0] if len(fitting) == 1 else None


def properties_of(schema: dict) -> set[str]:
    """Returns the names of the properties. The schema is the client's own, and may be malformed."""
    properties = schema.get("properties")
    return set(properties) if isinstance(properties, dict) else set()


def required_of(schema: dict) -> set[str]:
    required = schema.get("required")
    return {key for key in required if isinstance(key, str)} if isinstance(required, list) else set()
