"""A thread and a run, as chat would have them."""

import heapq
import itertools
from collections.abc import Iterable

from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import Records

MOST_CHARACTERS_PER_TOKEN = 32


def chat_fields(run: Json, resumed: bool = False) -> Json:
    """For an assistant too. A forced call that stayed forced after its outputs would never end."""
    fields = {name: run.get(name) for name in ("tools", "temperature", "top_p", "reasoning_effort", "tool_choice")}
    fields |= {"response_format": None if run.get("response_format") == "auto" else run.get("response_format")}
    return run.get("_chat", {}) | fields | ({"tool_choice": "auto"} if resumed else {})


def recent(newest_first: Iterable[Json], context: int) -> list[Json]:
    """Oldest first, and not many more than could fit."""
    found, room = [], MOST_CHARACTERS_PER_TOKEN * context
    for message in itertools.islice(newest_first, context):
        found.append(message)
        if (room := room - sum(len(block["text"]["value"]) for block in message["content"])) < 0:
            break
    return found[::-1]


def history(records: Records, run: Json, context: int) -> list[Json]:
    """Messages, and between them the calls of every run with their outputs."""
    thread, truncation = run["thread_id"], run["truncation_strategy"]
    count = truncation["last_messages"] if truncation["type"] == "last_messages" else None
    newest = records.newest_first("message", thread)
    messages = recent(itertools.islice((message for message in newest if message["content"]), count), context)
    first = messages[0]["_number"] if messages else 0
    steps = itertools.takewhile(
        lambda step: step["_number"] > first or step["run_id"] == run["id"], records.newest_first("step", thread)
    )
    answered = [step for step in steps if (step["type"], step["status"]) == ("tool_calls", "completed")]
    chat: list[Json] = []
    for body in heapq.merge(messages, answered[::-1], key=lambda body: body["_number"]):
        if "role" in body:
            content = [block["text"]["value"] for block in body["content"]]
            chat.append({"role": body["role"], "content": content, "run": body["run_id"]})
            continue
        calls = body["step_details"]["tool_calls"]
        said = chat.pop() if chat and chat[-1].get("run") == body["run_id"] else {"role": "assistant"}
        chat.append(said | {"tool_calls": calls, "reasoning_content": body.get("_reasoning")})
        chat += [{"role": "tool", "tool_call_id": call["id"], "content": call["function"]["output"]} for call in calls]
    return chat
