"""Kimi K3's prompt. Its checkpoint has no template, and defines this in a script that is never run here."""

import json
import re
from collections.abc import Iterator
from typing import Any

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.bounded_json import parse_json
from latentserve.cluster.text.prompts.chat import Ending
from latentserve.cluster.text.schemas.argument_types import kind_of
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.cluster.text.xtml_markup import BRACKETS, END_OF_MESSAGE, closing, element, opening

# The model was trained on these very lines.
TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{tools}\n```"
EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={effort}`."
)
EFFORTS = ("low", "high", "max")  # The script refuses `medium`, although its note lists it.
TOOL_CHOICES = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
RESPONSE_FORMAT = (
    "The system is invoked with `response_format={kind}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{schema}\n```"
MESSAGE_END = closing("message") + END_OF_MESSAGE
BEFORE_ITEM = re.compile(r"\s*+[{:,]\s*+(?!\})")  # What precedes a key or a value in a JSON object.


class K3Renderer:
    def __init__(self) -> None:
        self.source = "".join([*BRACKETS, END_OF_MESSAGE, EFFORT])
        self.reserved: set[str] = set()

    @staticmethod
    def serves(tokenizer: Tokenizer) -> bool:
        return all(map(tokenizer.has_token, (*BRACKETS, END_OF_MESSAGE)))

    def render(self, messages: list[Json], tools: list[Json] | None, ending: Ending, options: Json) -> str:
        thinks = bool(options.get("thinking", True))
        history = "".join([*leading_notes(tools, thinks, options), *turns(messages, thinks)])
        if ending is Ending.CONTINUE:
            return history.removesuffix(MESSAGE_END).removesuffix(closing("response"))
        reply = opening("message", role="assistant") + opening("think" if thinks else "response")
        return "".join([history, *trailing_notes(options), reply if ending is Ending.NEW_REPLY else ""])


def leading_notes(tools: list[Json] | None, thinks: bool, options: Json) -> Iterator[str]:
    if tools:
        yield note("tool-declare", TOOLS.format(tools=sorted_json(tools)))
    effort = options.get("thinking_effort", "max")
    if thinks and effort is not None:
        if effort not in EFFORTS:
            raise ValueError(f"the reasoning effort must be one of {', '.join(EFFORTS)}")
        yield note("thinking-effort", EFFORT.format(effort=effort))


def trailing_notes(options: Json) -> Iterator[str]:
    if choice := TOOL_CHOICES.get(options.get("tool_choice", "")):
        yield note("tool-choice", choice)
    form = options.get("response_format") or {}
    if form.get("type") in ("json_object", "json_schema"):
        schema = SCHEMA.format(schema=sorted_json(form["json_schema"]["schema"])) if "json_schema" in form else ""
        yield note("response-format", RESPONSE_FORMAT.format(kind=form["type"]) + schema)


def turns(messages: list[Json], thinks: bool) -> Iterator[str]:
    """A result is tied to its call by their position, so results must be in the order of their calls."""
    unanswered: Iterator[tuple[int, Json]] = iter(())
    for turn in messages:
        if turn["role"] == "tool":
            index, call = next(unanswered, (0, {}))
            if not call:
                raise ValueError("a tool's result must follow its call")
            yield message(turn["content"], role="tool", tool=call["function"]["name"], index=index)
            continue
        content = turn["content"] or ""
        if turn["role"] == "assistant":
            content = reply_text(turn, thinks)
            unanswered = enumerate(turn.get("tool_calls", []), 1)
        yield message(content, role=turn["role"], **({"name": turn["name"]} if turn.get("name") else {}))


def reply_text(turn: Json, thinks: bool) -> str:
    reasoning = turn.get("reasoning_content", "")
    text = element("think", reasoning if reasoning.strip() else "") if thinks else ""
    text += element("response", turn["content"] or "")
    calls = [
        element("call", arguments_text(call["function"]["arguments"]), tool=call["function"]["name"], index=index)
        for index, call in enumerate(turn.get("tool_calls", []), 1)
    ]
    return text + element("tools", "".join(calls)) if calls else text


def arguments_text(arguments: str) -> str:
    """Arguments that are not a JSON object are shown as they were written."""
    try:
        is_object = isinstance(parse_json(arguments), dict)
    except ValueError:
        is_object = False
    if is_object:
        return "".join(argument_elements(arguments))
    return element("json", arguments, type="object") if arguments.strip() else ""


def argument_elements(arguments: str) -> Iterator[str]:
    """A value that is not a string keeps its spelling, so the history has the tokens that the model wrote."""
    items = items_of(arguments)
    for (key, _), (value, written) in zip(items, items, strict=True):
        kind = kind_of(value).replace("integer", "number")
        yield element("argument", value if kind == "string" else written, key=key, type=kind)


def items_of(text: str) -> Iterator[tuple[Any, str]]:
    """Yields a valid JSON object's keys and values in turn, each parsed and as it was written."""
    decoder = json.JSONDecoder()
    end = 0
    while gap := BEFORE_ITEM.match(text, end):
        item, end = decoder.raw_decode(text, gap.end())
        yield item, text[gap.end() : end]


def note(kind: str, text: str) -> str:
    return message(text, role="system", type=kind)


def message(content: str, **attributes: object) -> str:
    return opening("message", **attributes) + content + MESSAGE_END


def sorted_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
