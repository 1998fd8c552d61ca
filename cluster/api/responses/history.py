"""Stored items as a chat's messages. No item is refused here, so none can end a conversation."""

import json
from typing import Any

from latentserve.cluster.api.responses.built_in import BUILT_IN
from latentserve.cluster.api.responses.content import for_chat, media_part, unpack
from latentserve.cluster.api.responses.items import COMPACTIONS
from latentserve.cluster.api.responses.toolset import entries_of, flat_name
from latentserve.cluster.parameters import Json

# OpenAI ran these itself, so one item holds both the call and its result.
HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call")
ARGUMENT_FIELDS = ("action", "actions", "arguments", "code", "operation", "queries", "revised_prompt")
RESULT_FIELDS = ("error", "output", "outputs", "result", "results")
SUMMARY = "The conversation up to here has been shortened. This is a summary of it:\n\n{summary}"
UNREADABLE_SUMMARY = "Some of the earlier conversation is missing here: its summary cannot be read."


def as_chat(items: list[Json], earlier_reasoning: bool = True) -> list[Json]:
    """Converts items to chat messages. The reasoning, text and calls of one reply become one message."""
    items = without_cut_calls(without_summarised(items))
    chat: list[Json] = []
    for item in items:
        add_item(chat, item)
    if not earlier_reasoning:
        forget_earlier_reasoning(chat)
    return chat


def without_summarised(items: list[Json]) -> list[Json]:
    """Drops the items before this server's latest summary, except user, system and developer messages."""
    summaries = [at for at, item in enumerate(items) if summary_in(item)]
    start = summaries[-1] if summaries else 0
    return [item for item in items[:start] if is_from_people(item)] + items[start:]


def is_from_people(item: Json) -> bool:
    return item["type"] == "message" and item["role"] != "assistant"


def summary_in(item: Json) -> str:
    return unpack(item.get("encrypted_content")) if item["type"] in COMPACTIONS else ""


def without_cut_calls(items: list[Json]) -> list[Json]:
    """A call that a limit cut short stays only if the client answered it."""
    answered = {item.get("call_id") for item in items if item["type"].endswith("_output")}

    def is_cut(item: Json) -> bool:
        return item["type"] in ("function_call", "custom_tool_call") and item["status"] != "completed"

    return [item for item in items if not is_cut(item) or item["call_id"] in answered]


def add_item(chat: list[Json], item: Json) -> None:
    kind = item["type"]
    if is_from_people(item):
        chat.append({"role": item["role"], "content": for_chat(item["content"])})
    elif kind == "message":
        open_reply(chat)["content"] += for_chat(item["content"])
    elif kind == "reasoning":
        if reasoning := reasoning_in(item):
            open_reply(chat)["reasoning_content"] += reasoning
    elif kind in HOSTED_CALLS:
        call_id = f"call_{len(chat)}"  # The item's own ID is new in each request, and would spoil a cached prefix.
        open_reply(chat)["tool_calls"].append(as_call(item, call_id))
        chat.append(as_result(item, call_id))
    elif kind.endswith("_call") or kind == "program":
        open_reply(chat)["tool_calls"].append(as_call(item, call_id_of(item)))
    elif kind.endswith("_output"):
        chat.append(as_result(item, call_id_of(item)))
    elif notice := notice_in(item):
        chat.append({"role": "user", "content": notice})


def open_reply(chat: list[Json]) -> Json:
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []})
    return chat[-1]


def reasoning_in(item: Json) -> str:
    """Returns a reasoning item's text from whichever field has it, since clients keep different fields."""
    content = "".join(part["text"] for part in item.get("content", []))
    summary = "\n\n".join(part["text"] for part in item.get("summary", []))
    return content or unpack(item.get("encrypted_content")) or summary


def forget_earlier_reasoning(chat: list[Json]) -> None:
    last_user = max((at for at, message in enumerate(chat) if message["role"] == "user"), default=0)
    for message in chat[:last_user]:
        message.pop("reasoning_content", None)


def tool_of(item: Json) -> str:
    return str(item["type"].removesuffix("_output").removesuffix("_call"))


def call_id_of(item: Json) -> str:
    """Returns the item's call ID, or makes one up: a tool search that OpenAI ran has none in its call or its output."""
    return str(item.get("call_id") or f"call_{tool_of(item)}")


def as_call(item: Json, call_id: str) -> Json:
    name = flat_name(item.get("name") or tool_of(item), item.get("namespace") or item.get("server_label"))
    if item["type"] == "custom_tool_call":
        return {"id": call_id, "type": "custom", "custom": {"name": name, "input": item["input"]}}
    return {"id": call_id, "function": {"name": name, "arguments": arguments_in(item)}}


def arguments_in(item: Json) -> str:
    if isinstance(item.get("arguments"), str):
        return str(item["arguments"])
    given = {name: item[name] for name in ARGUMENT_FIELDS if name in item}
    arguments = next((value for value in given.values() if isinstance(value, dict)), given)
    if built_in := BUILT_IN.get(tool_of(item)):  # Keep only the arguments that the model wrote, in their order.
        names = built_in.parameters["properties"]
        arguments = {name: arguments[name] for name in names if arguments.get(name) is not None}
    return as_text(arguments)


def as_result(item: Json, call_id: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": result_in(item)}


def result_in(item: Json) -> str | list[Any]:
    kind = item["type"]
    if kind in ("function_call_output", "custom_tool_call_output"):
        return for_chat(item["output"])
    if kind in ("computer_call_output", "image_generation_call", "video_read_call_output"):
        return [media_part("input_image", image_in(item))]
    if kind == "tool_search_output":
        return "Found: " + ", ".join(entry.flat_name for entry in entries_of(item["tools"]))
    results = [as_text(item[name]) for name in RESULT_FIELDS if item.get(name)]
    if results and item["status"] == "completed":
        return results
    return [f"Status: {as_text(item['status'])}", *results]


def image_in(item: Json) -> Json:
    if isinstance(item.get("result"), str):
        return {"image_url": f"data:image/png;base64,{item['result']}"}
    return item["output"] if isinstance(item.get("output"), dict) else {}


def notice_in(item: Json) -> list[Any]:
    """Returns the text that tells the model of an item, or [] if it only configures or concerns only OpenAI."""
    if item["type"] in COMPACTIONS:
        summary = summary_in(item)
        return [SUMMARY.format(summary=summary) if summary else UNREADABLE_SUMMARY]
    if item["type"] == "current_time_reminder":
        return [f"The time is now {item.get('current_time')}."]
    if item["type"] == "agent_message":
        return [f"A message from {item.get('author')}:", *for_chat(item.get("content", []))]
    return []


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
