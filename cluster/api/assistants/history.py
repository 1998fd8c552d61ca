"""Converts a thread and a run to a chat request's messages and fields."""

import heapq
import itertools

from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import Records

MOST_CHARACTERS_PER_TOKEN = 32


def chat_fields(run: Json, resumed: bool = False) -> Json:
    """Returns the chat fields of a run or an assistant. A resumed run forces no call, or it would never end."""
    fields = {name: run.get(name) for name in ("tools", "temperature", "top_p", "reasoning_effort", "tool_choice")}
    response_format = run.get("response_format")
    fields["response_format"] = None if response_format == "auto" else response_format
    if resumed:
        fields["tool_choice"] = "auto"
    return run.get("_chat", {}) | fields


def history(records: Records, run: Json, context: int) -> list[Json]:
    """Returns the thread's messages, interleaved with every run's tool calls and their outputs."""
    messages = recent_messages(records, run, context)
    steps = answered_steps(records, run, after=messages[0]["_number"] if messages else 0)
    chat: list[Json] = []
    turns: dict[str, Json] = {}  # Keyed by the ID of the turn's first call.
    for body in heapq.merge(messages, steps, key=lambda body: body["_number"]):
        if "role" not in body:
            turn = add_calls(chat, body)
            turns[turn["tool_calls"][0]["id"]] = turn
        elif earlier := turns.get(body.get("_after_call", "")):  # It was written before the calls had outputs.
            earlier["content"] = "".join([*earlier.get("content", []), *texts_in(body)])
        else:
            chat.append({"role": body["role"], "content": list(map(part_of, body["content"])), "run": body["run_id"]})
    return chat


def recent_messages(records: Records, run: Json, context: int) -> list[Json]:
    """Returns the thread's latest messages, oldest first, and not many more than could fit the context."""
    truncation = run["truncation_strategy"]
    count = context
    if truncation["type"] == "last_messages":
        count = min(count, truncation["last_messages"])
    newest_first = (message for message in records.newest_first("message", run["thread_id"]) if message["content"])
    room = MOST_CHARACTERS_PER_TOKEN * context
    found = []
    for message in itertools.islice(newest_first, count):
        found.append(message)
        room -= sum(map(len, texts_in(message)))
        if room < 0:
            break
    return found[::-1]


def answered_steps(records: Records, run: Json, after: int) -> list[Json]:
    """The tool calls that have their outputs, oldest first: all of this run's, and others from `after` on."""
    found = []
    for step in records.newest_first("step", run["thread_id"], containing='"tool_calls"'):
        if step["_number"] <= after and step["run_id"] != run["id"]:
            break
        if step["type"] == "tool_calls" and step["status"] == "completed":
            found.append(step)
    return found[::-1]


def add_calls(chat: list[Json], step: Json) -> Json:
    """Adds a step's calls to the message that their run wrote before them, or a new one. Returns that message."""
    if not chat or chat[-1].get("run") != step["run_id"]:
        chat.append({"role": "assistant"})
    calls = step["step_details"]["tool_calls"]
    turn = chat[-1]
    turn |= {"tool_calls": calls, "reasoning_content": step.get("_reasoning")}
    for call in calls:
        chat.append({"role": "tool", "tool_call_id": call["id"], "content": call["function"]["output"]})
    return turn


def texts_in(message: Json) -> list[str]:
    return [block["text"]["value"] for block in message["content"] if "text" in block]


def part_of(block: Json) -> str | Json:
    if "text" in block:
        return str(block["text"]["value"])
    image = block[block["type"]]
    return {"type": block["type"], "image_url": image.get("url"), "file_id": image.get("file_id")}
