"""Converts a Messages request's tools to chat tools."""

import json
from collections.abc import Iterator

from latentserve.cluster.api.anthropic.blocks import Compaction, Message, Tool, ToolChange, ToolReference, ToolResult
from latentserve.cluster.api.anthropic.requests import MessagesRequest, ToolChoice
from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json

MODES = {"auto": "auto", "any": "required", "none": "none"}


def offered_tools(request: MessagesRequest) -> list[Tool]:
    """Returns the tools that the model is shown. Tools that were loaded during the conversation come last."""
    usable = [tool for tool in request.tools if tool.is_usable]
    known = {tool.name: tool for tool in usable}
    if len(known) < len(usable):
        raise ApiError("tools: Two tools have the same name.", "tools")
    # Anthropic's tool search does not run here, so nothing would ever load the tools that are deferred to it.
    loads_all = any(tool.type.startswith("tool_search_tool") for tool in request.tools)
    offered = {tool.name: tool for tool in usable if loads_all or not tool.defer_loading}
    for name, is_added, definition in tool_changes(request.messages):
        if definition and definition.is_usable:
            known[name] = definition
        if not is_added:
            offered.pop(name, None)
        elif name in known:
            offered[name] = known[name]
    forced = request.tool_choice.name
    if request.tool_choice.type == "tool" and forced in known:
        offered[forced] = known[forced]
    return list(offered.values())


def tool_changes(messages: list[Message]) -> Iterator[tuple[str, bool, Tool | None]]:
    """Yields each change to the tools: the tool's name, whether it is added, and its definition if one is given."""
    for block in (block for message in messages for block in message.content):
        if isinstance(block, ToolResult):
            yield from ((each.tool_name, True, None) for each in block.content if isinstance(each, ToolReference))
        for change in block.tool_changes if isinstance(block, Compaction) else [block]:
            if isinstance(change, ToolChange) and not change.tool.type.startswith("mcp_"):
                tool = change.tool
                yield (tool.definition or tool).name, change.type == "tool_addition", tool.definition


def tool_fields(tools: list[Tool], choice: ToolChoice) -> Json:
    return {
        "tools": list(map(chat_tool, tools)),
        "tool_choice": chat_choice(tools, choice),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }


def chat_tool(tool: Tool) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = "\n".join(json.dumps(example, ensure_ascii=False) for example in tool.input_examples)
        description = f"{description}\n\nExamples of its input:\n{examples}".lstrip()
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}
    return {"type": "function", "function": function}


def chat_choice(tools: list[Tool], choice: ToolChoice) -> Json | str:
    only = "This server has only the tools that a request defines with an input_schema."
    if choice.type == "any" and not tools:
        raise ApiError(f"tool_choice is any, but there is no tool to call. {only}", "tool_choice")
    if choice.type != "tool":
        return MODES[choice.type]
    if all(tool.name != choice.name for tool in tools):
        raise ApiError(f"tool_choice names {choice.name[:200]!r}, which cannot be called. {only}", "tool_choice")
    return {"type": "function", "function": {"name": choice.name}}
