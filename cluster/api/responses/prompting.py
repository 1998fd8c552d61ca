"""From a request and its history to a chat."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.cluster.api.chat.constraints import Constraints
from latentserve.cluster.api.foreign_fields import from_text_format
from latentserve.cluster.api.responses import states
from latentserve.cluster.api.responses.history import as_chat
from latentserve.cluster.api.responses.items import Reference, as_stored, resolve
from latentserve.cluster.api.responses.output import OutputOptions
from latentserve.cluster.api.responses.requests import ResponseRequest
from latentserve.cluster.api.responses.toolset import Toolset
from latentserve.cluster.api.stateful.prompting import Turn
from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.database import TenantStore
from latentserve.cluster.store.records import Records
from latentserve.cluster.text.departure import check_client

ASK_FOR_SUMMARY = (
    "Stop here and summarise this conversation. From now on you will see the summary in place of your own messages "
    "and of the tools' results. Say what was asked, what has been done and found, and what is left to do. Keep the "
    "names, paths and figures that you will need. Write nothing but the summary."
)


@dataclass(frozen=True, slots=True)
class History:
    earlier: list[Json]  # The items of the conversation, or of the previous responses.
    new: list[Json]  # The request's own items, as they will be stored.
    last_number: int = 0  # The number of the conversation's last item.


@dataclass(frozen=True, slots=True)
class Chat:
    history: History
    turn: Turn
    output: OutputOptions


async def load_chat(store: TenantStore, request: ResponseRequest) -> Chat:
    has_references = any(isinstance(item, Reference) for item in request.input)
    history = History([], await asyncio.to_thread(lambda: [as_stored(item) for item in request.input]))
    if request.conversation or request.previous_response_id or has_references:
        history = await store.read(lambda records: with_stored_items(records, request, history.new))
    return await asyncio.to_thread(write_chat, request, history)


def with_stored_items(records: Records, request: ResponseRequest, new: list[Json]) -> History:
    earlier: list[Json] = []
    last_number = 0
    if request.conversation:
        records.get("conversation", request.conversation)
        earlier, last_number = records.children("item", request.conversation)
    elif request.previous_response_id:
        earlier = states.chained_items(records, request.previous_response_id)
    return History(earlier, [resolve(records, item) for item in new], last_number)


def write_chat(request: ResponseRequest, history: History) -> Chat:
    items = history.earlier + history.new
    messages = as_chat(items, earlier_reasoning=request.reasoning.context != "current_turn")
    fields = request.for_chat()
    given = request.tool_fields()
    tools = Toolset(given["tools"])
    for item in items:
        apply_changes(item, fields, tools)
    fields |= {"tools": tools.for_chat(), "tool_choice": tools.choice_for_chat(given["tool_choice"])}
    if request.compacts:
        messages.append({"role": "user", "content": ASK_FOR_SUMMARY})
        fields |= {"tool_choice": "none"} | dict.fromkeys(Constraints.model_fields)
    output = OutputOptions(
        call_fields=tools.call_fields(),
        shows_reasoning=not request.reasoning.exclude,
        summarises_reasoning=bool(request.reasoning.summary),
        compacts=request.compacts,
    )
    new_messages = len(as_chat(history.new)) + request.compacts if history.earlier else len(messages)
    turn = Turn(fields, request.instructions or "", messages, request.truncation == "auto", max(1, new_messages))
    return Chat(history, turn, output)


@contextlib.contextmanager
def blaming_input() -> Iterator[None]:
    """Makes chat's errors name `input` and not `messages`, a field that this client never sent."""
    try:
        yield
    except ApiError as error:
        if error.param == "messages":
            error.param = "input"
            error.args = (str(error).removeprefix("messages: "),)
        raise


def apply_changes(item: Json, fields: Json, tools: Toolset) -> None:
    """Some items change the tools or the settings for all that follows."""
    if item["type"] in ("additional_tools", "tool_search_output"):
        tools.add(item["tools"])
    if item["type"] != "configuration_update":
        return
    check_client()
    tools.update(item.get("tools", {}))
    if effort := item.get("reasoning", {}).get("effort"):
        fields["reasoning_effort"] = effort
    text = item.get("text", {})
    if "format" in text:
        fields["response_format"] = from_text_format(text["format"])
    if "verbosity" in text:
        fields["verbosity"] = text["verbosity"]
