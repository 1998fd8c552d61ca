"""Converts Anthropic's system blocks and messages to chat messages."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from latentserve.cluster.api.anthropic import blocks
from latentserve.cluster.api.anthropic.blocks import Block, Message
from latentserve.cluster.api.anthropic.signatures import hidden_text
from latentserve.cluster.parameters import Json

# Claude Code's first system block. It changes between requests, so no prefix after it could be reused.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*", re.IGNORECASE)
UNREAD = ("thinking", "redacted_thinking", "fallback", "mcp_tool_listing", "compaction")  # Skipped as content.
STATUS_NOTES = {"failed": "[The tool failed.]", "running": "[The tool is still running.]"}


def chat_messages(system: list[Block], messages: list[Message], takes_images: bool) -> list[Json]:
    writers = {"system": system_message, "user": user_messages, "assistant": assistant_messages}
    written = [*system_message(system)]
    for message in shown(since_compaction(messages)):
        written += writers[message.role](message.content)
    readable_types = {"text", "image"} if takes_images else {"text"}
    return with_prefill(as_turns(written, readable_types)) or [{"role": "user", "content": []}]


def since_compaction(messages: list[Message]) -> list[Message]:
    for at, message in reversed(list(enumerate(messages))):
        for place, block in reversed(list(enumerate(message.content))):
            if isinstance(block, blocks.Compaction) and block.content:
                summary = Message(role="user", content=[f"A summary of the conversation so far:\n{block.content}"])
                rest = message.model_copy(update={"content": message.content[place + 1 :]})
                return [summary, rest, *messages[at + 1 :]]
    return messages


def shown(messages: list[Message]) -> list[Message]:
    last_user = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
    return [message for at, message in enumerate(messages) if message.clear_at == "never" or at >= last_user]


def system_message(content: list[Block]) -> Iterator[Json]:
    parts = [without_billing_header(part) for part in parts_of(content)]
    if parts := [part for part in parts if part != text_part("")]:
        yield {"role": "system", "content": parts}


def without_billing_header(part: Json) -> Json:
    return text_part(BILLING_HEADER.sub("", part["text"])) if "text" in part else part


def user_messages(content: list[Block]) -> Iterator[Json]:
    """Splits a user message, with its tool results first, since templates want them right after their calls."""
    results = [block for block in content if isinstance(block, blocks.ToolResult)]
    yield from map(result_message, results)
    parts = parts_of(block for block in content if not isinstance(block, blocks.ToolResult))
    if parts or not results:
        yield {"role": "user", "content": parts}


def assistant_messages(content: list[Block]) -> Iterator[Json]:
    """Splits an assistant message at each result of a tool that the provider ran."""
    for are_results, group in itertools.groupby(content, is_result):
        if are_results:
            yield from map(result_message, group)
        else:
            yield assistant_message(list(group))


def is_result(block: Block) -> bool:
    return isinstance(block, blocks.ToolResult | blocks.ServerResult)


def assistant_message(content: list[Block]) -> Json:
    thoughts = [each.thinking or hidden_text(each.signature) for each in content if isinstance(each, blocks.Thinking)]
    calls = [call_of(block) for block in content if isinstance(block, blocks.ToolUse)]
    parts = parts_of(block for block in content if not isinstance(block, blocks.ToolUse))
    if all("text" in part for part in parts):  # Citations cut a reply's text in the middle of its sentences.
        text = "".join(part["text"] for part in parts)
        parts = [text_part(text)] if text else []
    return {"role": "assistant", "content": parts, "reasoning_content": "".join(thoughts), "tool_calls": calls}


def call_of(block: blocks.ToolUse) -> Json:
    arguments = block.input if isinstance(block.input, str) else json.dumps(block.input, ensure_ascii=False)
    return {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": arguments}}


def result_message(block: Any) -> Json:
    if isinstance(block, blocks.ServerResult):
        parts = [text_part(json.dumps(readable(block.content), ensure_ascii=False))]
    else:
        note = STATUS_NOTES.get("failed" if block.is_error else block.status)
        parts = [text_part(note)] if note else []
        parts += parts_of(block.content)
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": parts}


def readable(value: Any) -> Any:
    """Returns the value without its encrypted fields and its files."""
    if isinstance(value, list):
        return list(map(readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return "[A file is left out.]"
    return {key: readable(each) for key, each in value.items() if not key.startswith("encrypted_")}


def as_turns(messages: list[Json], readable_types: set[str]) -> list[Json]:
    """Merges consecutive messages of one role into one turn.

    A part that the model cannot read ends its turn. Chat refuses one in the last message, with any later text.
    """
    turns: list[list[Json]] = []
    is_open = False
    for message in messages:
        if not is_open or turns[-1][0]["role"] != message["role"]:
            turns.append([])
        turns[-1].append(message)
        is_open = message["role"] != "tool" and all(part["type"] in readable_types for part in message["content"])
    return list(map(joined, turns))


def joined(turn: list[Json]) -> Json:
    return turn[0] | {
        "content": [part for message in turn for part in message["content"]],
        "reasoning_content": "".join(message.get("reasoning_content", "") for message in turn),
        "tool_calls": [call for message in turn for call in message.get("tool_calls", [])],
    }


def with_prefill(messages: list[Json]) -> list[Json]:
    if not messages or messages[-1]["role"] != "assistant" or messages[-1]["tool_calls"]:
        return messages
    *earlier, last = messages
    return [*earlier, last | {"prefix": True}] if last["content"] or last["reasoning_content"] else earlier


def parts_of(content: Iterable[Block]) -> list[Json]:
    return [part for block in content for part in block_parts(block)]


def block_parts(block: Block) -> list[Json]:
    """Converts a block to content parts. Chat refuses one that it cannot read, or notes that it was left out."""
    match block:
        case blocks.Text():
            return [text_part(block.text)]
        case blocks.Image(source=image):
            url = f"data:image/png;base64,{image.data}" if image.data else image.url
            return [{"type": "image", "image_url": url, "file_id": image.file_id}]
        case blocks.Document(source=source) if source.type in ("text", "content"):
            parts = [text_part(source.data)] if source.type == "text" else parts_of(source.content)
            return enclosed("document", parts, title=block.title, context=block.context)
        case blocks.Document():
            return [{"type": f"document ({block.source.type})"}]
        case blocks.SearchResult():
            return enclosed("search_result", parts_of(block.content), title=block.title, source=block.source)
        case blocks.ToolReference():
            return [text_part(f"The tool {block.tool_name} is now available.")]
        case blocks.ToolChange():  # It changes the list of tools.
            return []
    return [] if block.type in UNREAD else [{"type": block.type}]


def enclosed(tag: str, parts: list[Json], **fields: str) -> list[Json]:
    head = [text_part(f"<{name}>{value}</{name}>") for name, value in fields.items() if value]
    return [text_part(f"<{tag}>"), *head, *parts, text_part(f"</{tag}>")]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}
