"""How a model is told of its tools, where its template does not do all of that."""

import json
from typing import Any

from latentserve.cluster.parameters import Json
from latentserve.cluster.text import formats

# ruff: noqa: RUF001 (V3.1 was trained on these very lines.)
INSTRUCTIONS = """You have these tools:

{definitions}

To use one, write the following, with the tool's name and its arguments{form}:

{example}"""
V3_1_START = "## Tools\nYou have access to the following tools:"
V3_1_TOOL = "### {name}\nDescription: {description}\n\nParameters: {parameters}"
V3_1_END = """IMPORTANT: ALWAYS adhere to this exact format for tool use:
<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments<｜tool▁call▁end｜>{additional_tool_calls}<｜tool▁calls▁end｜>

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, chain them directly without separators or spaces"""


def with_tool_list(notes: list[str], tools: list[Json], form: formats.Format, has_system: bool) -> list[str]:
    """Adds the tool list to the system message's notes, for a template that ignores tools."""
    functions = [tool["function"] for tool in tools]
    if form is not formats.V3_1:
        return [instructions(functions, form), *notes]
    # In V3.1's format, a blank line follows the system prompt, even an empty one.
    before = notes if notes or has_system else [""]
    return [*before, V3_1_START, *map(v3_1_tool, functions), V3_1_END]


def instructions(functions: list[Json], form: formats.Format) -> str:
    definitions = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = form.write([("tool_name", '{"parameter": "value"}')])
    return INSTRUCTIONS.format(definitions=definitions, form="" if form.pairs else " as JSON", example=example)


def v3_1_tool(function: Json) -> str:
    parameters = json.dumps(function["parameters"])
    return V3_1_TOOL.format(name=function["name"], description=function["description"], parameters=parameters)


def with_sorted_keys(value: Any) -> Any:
    """Sorts keys recursively, as Kimi's tokenizer code does before it gives the tools to its template."""
    if isinstance(value, dict):
        return {key: with_sorted_keys(value[key]) for key in sorted(value)}
    return list(map(with_sorted_keys, value)) if isinstance(value, list) else value
