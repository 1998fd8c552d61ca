"""From messages to a prompt. Templates differ in what they take, so each is asked once, by rendering samples."""

import dataclasses
import functools
import inspect
import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json
from latentserve.cluster.text import formats
from latentserve.cluster.text.bounded_json import OverLimit, check_size, parse_json
from latentserve.cluster.text.departure import check_client
from latentserve.cluster.text.reasoning import CLOSE, OPEN, Thinking
from latentserve.cluster.text.thinking import ReasoningWish, ThinkingSwitch, closed, opened
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.protocol.startup import StartupError

INSTRUCTIONS = """You have these tools:

{definitions}

To use one, write the following, with the tool's name and its arguments as JSON:

{example}"""
MAX_SECONDS = 3  # Of processor time, for one rendering.
MARK = "qzxjv"  # Stands for the text whose way into the prompt is being followed.
SAMPLE_TOOL = {"type": "function", "function": {"name": "f", "description": MARK, "parameters": {"type": "object"}}}
SAMPLE_FORMAT = {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"description": MARK}}}


class Ending(Enum):
    """What follows a prompt's last message."""

    NEW_REPLY = auto()
    CONTINUE = auto()  # The rest of that message.
    NOTHING = auto()


@dataclass(slots=True)
class Chat:
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # For the end of the system message.
    last_note: str = ""  # For the end of the user's last turn, where a change costs little of the cached prefix.
    options: Json = field(default_factory=dict)  # The template's own variables.
    reasoning: ReasoningWish = field(default_factory=ReasoningWish)
    ending: Ending = Ending.NEW_REPLY


class CallStyle(NamedTuple):
    """How a template takes an assistant's tool calls."""

    string_arguments: bool  # Or else an object.
    with_content: bool  # Whether the same message may have content.


CALL_STYLES = [CallStyle(True, True), CallStyle(False, True), CallStyle(True, False), CallStyle(False, False)]


def said(role: str, content: str | None = "text", **more: Any) -> Json:
    return {"role": role, "content": content, **more}


class WatchedMessages(list[Json]):
    """Many templates take a time that grows with the square of the messages. Their loops can be stopped here alone."""

    def __init__(self, messages: list[Json]) -> None:
        super().__init__(messages)
        self.deadline = time.thread_time() + MAX_SECONDS

    def __iter__(self) -> Iterator[Json]:
        for message in super().__iter__():
            self._check()
            yield message

    def __getitem__(self, index: Any) -> Any:
        self._check()
        return super().__getitem__(index)

    def _check(self) -> None:
        check_client()
        if time.thread_time() > self.deadline:
            message = f"The chat template takes longer over these messages than the limit of {MAX_SECONDS} s."
            raise ApiError(f"{message} Send fewer.", "messages")


class Template:
    def __init__(self, tokenizer: Tokenizer, source: str | None = None, force_think: bool = False) -> None:
        # Not apply_chat_template: it drops a null content, which is how DeepSeek's templates know a call.
        from transformers.utils.chat_template_utils import render_jinja_template

        own = source or tokenizer.wrapped.chat_template
        named = own if isinstance(own, dict) else {"default": own}
        self.source = named.get("tool_use") or named.get("default")
        self.without_tools = named.get("default") or self.source
        self.apply = functools.partial(render_jinja_template, **tokenizer.wrapped.special_tokens_map)
        self.reserved = {"messages", "self", *inspect.signature(render_jinja_template).parameters}
        if source and not self._sample(said("user", MARK)).count(MARK):
            raise StartupError("The template of --chat-template fails, or leaves out a user's message.")
        native = formats.detect(self.source or "")
        self.format = native or formats.HERMES
        user = said("user")
        self.switch = ThinkingSwitch(self.source or "", functools.partial(self._sample, user), force_think)
        system = said("system", MARK)
        self.takes_system = MARK in self._sample(system, user)
        # DeepSeek's move it to the front, where each new one would cost the whole cached prefix.
        late = self._sample(said("system"), user, said("assistant", "earlier"), system, user)
        self.takes_late_system = MARK in late.partition("earlier")[2]
        self.takes_second_system = self._sample(system, system, user).count(MARK) == 2
        self.takes_schema = MARK in self._sample(user, response_format=SAMPLE_FORMAT)
        self.takes_repeats = self._sample(said("user", MARK), said("user", MARK)).count(MARK) == 2
        self.takes_tools = bool(native) and MARK in self._sample(user, tools=[SAMPLE_TOOL])
        self.call_style = next(filter(self._takes_calls, CALL_STYLES), None) if native else None

    def render(self, chat: Chat) -> tuple[str, Thinking]:
        """The prompt, and how it leaves the think block."""
        if not self.source:
            raise ApiError("This model has no chat template; start the server with --chat-template.", "messages")
        if taken := self.reserved & chat.options.keys():
            raise ApiError(f"chat_template_kwargs cannot set {taken.pop()!r}.", "chat_template_kwargs")
        last = chat.messages[-1]
        if chat.ending is Ending.CONTINUE and last.get("reasoning_content") and len(chat.messages) > 1:
            return self._continue_reasoning(chat)
        text = self._render_chat(chat, chat.messages, chat.ending)
        if chat.ending is Ending.NEW_REPLY:
            return self.switch.open_reply(text, chat.reasoning)
        begun = last["content"] if chat.ending is Ending.CONTINUE else ""
        if begun.rfind(OPEN) > begun.rfind(CLOSE) or text.rstrip().endswith(OPEN):
            return text, Thinking.OPENED
        return text, Thinking.MAYBE if self.switch.may_think and not begun else Thinking.NEVER

    def _continue_reasoning(self, chat: Chat) -> tuple[str, Thinking]:
        """A template would close the reasoning of a message, or drop it."""
        *earlier, last = chat.messages
        thinking = dataclasses.replace(chat, reasoning=chat.reasoning._replace(enabled=True))
        start = opened(self._render_chat(thinking, earlier, Ending.NEW_REPLY))
        if not last["content"]:
            return start + last["reasoning_content"], Thinking.OPENED
        return start + last["reasoning_content"] + closed(start).removeprefix(start) + last["content"], Thinking.NEVER

    def _render_chat(self, chat: Chat, messages: list[Json], ending: Ending) -> str:
        notes = chat.notes
        if chat.tools and not self.takes_tools:
            notes = [self._tool_instructions(chat.tools), *notes]
        if self.call_style and not self.call_style.string_arguments:
            check_arguments(messages)
        messages = self._with_calls(with_notes(messages, notes))
        # Results that are written as text are the user's turns. With the note before them, small models call again.
        messages = self._with_accepted_roles(with_last_note(messages, chat.last_note))
        tools = chat.tools if chat.tools and self.takes_tools else None
        options = self.switch.options(chat.reasoning) | chat.options
        try:
            return self._render(WatchedMessages(messages), tools, ending, **options)
        except ApiError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise ApiError(f"The model's chat template refused these messages: {error}", "messages") from error

    def _tool_instructions(self, tools: list[Json]) -> str:
        definitions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.format.write([("tool_name", '{"parameter": "value"}')])
        return INSTRUCTIONS.format(definitions=definitions, example=example)

    def _with_calls(self, messages: list[Json]) -> list[Json]:
        """Calls and results in the form that the template takes, or else as text."""
        style = self.call_style
        ids: dict[str, str] = {}
        numbers = itertools.count()
        result = []
        for message in messages:
            content = message["content"]
            calls = message.get("tool_calls")
            if message["role"] == "tool" and not style:
                message = said("user", f"<tool_response>\n{content}\n</tool_response>")
            elif message.get("tool_call_id") in ids:
                message = message | {"tool_call_id": ids[message["tool_call_id"]]}
            elif calls and style and (style.with_content or not content):
                if self.format is formats.KIMI:  # It reads a call's name from its ID.
                    ids |= {call["id"]: f"functions.{call['function']['name']}:{next(numbers)}" for call in calls}
                calls = [call_in_style(call, ids.get(call["id"], call["id"]), style) for call in calls]
                message = message | {"tool_calls": calls, "content": content if style.with_content else None}
            elif calls:
                written = self.format.write((call["function"]["name"], call["function"]["arguments"]) for call in calls)
                message = said("assistant", f"{content}\n{written}" if content else written)
            result.append(message)
        return result

    def _with_accepted_roles(self, messages: list[Json]) -> list[Json]:
        result: list[Json] = []
        takes_system_here = self.takes_system
        for message in messages:
            if message["role"] == "system" and not takes_system_here:
                message = said("user", message["content"])
            result.append(message)
            at_front = takes_system_here and message["role"] == "system"
            takes_system_here = self.takes_late_system or (at_front and self.takes_second_system)
        return result if self.takes_repeats and self.takes_system else with_turns_folded(result)

    def _takes_calls(self, style: CallStyle) -> bool:
        call = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": f'{{"key": "{MARK}"}}'}}
        calls = [call_in_style(call, "call12345", style)]
        asked = said("assistant", "text" if style.with_content else None, tool_calls=calls)
        text = self._sample(said("user"), asked, said("tool", MARK, tool_call_id="call12345"))
        return text.count(MARK) == 2 and f'{MARK}\\"' not in text and f"{MARK}'" not in text

    def _sample(self, *messages: Json, tools: list[Any] | None = None, **options: Any) -> str:
        try:
            return self._render(list(messages), tools, Ending.NEW_REPLY, **options)
        except Exception:
            return ""

    def _render(self, messages: list[Json], tools: list[Json] | None, ending: Ending, /, **options: Any) -> str:
        source = self.source if tools or any("tool_calls" in message for message in messages) else self.without_tools
        ends = {
            "continue_final_message": ending is Ending.CONTINUE,
            "add_generation_prompt": ending is Ending.NEW_REPLY,
        }
        return str(self.apply([messages], tools=tools, chat_template=source, **ends, **options)[0][0])


def with_notes(messages: list[Json], notes: list[str]) -> list[Json]:
    if not notes:
        return messages
    if messages[0]["role"] == "system":
        return [said("system", "\n\n".join([messages[0]["content"], *notes])), *messages[1:]]
    return [said("system", "\n\n".join(notes)), *messages]


def with_last_note(messages: list[Json], note: str) -> list[Json]:
    if not note:
        return messages
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        return with_notes(messages, [note])
    last = messages[users[-1]]
    noted = last | {"content": f"{last['content']}\n\n{note}"}
    return [*messages[: users[-1]], noted, *messages[users[-1] + 1 :]]


def with_turns_folded(messages: list[Json]) -> list[Json]:
    result = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        turns = list(group)
        is_plain = role in ("user", "assistant") and not any("tool_calls" in turn for turn in turns)
        if is_plain and len(turns) > 1:
            turns = [said(role, "\n\n".join(turn["content"] for turn in turns))]
        result += turns
    return result


def check_arguments(messages: list[Json]) -> None:
    """They came as strings, so the limits on the body did not see inside them."""
    calls = [call for message in messages for call in message.get("tool_calls", [])]
    try:
        check_size(",".join(call["function"]["arguments"] for call in calls).encode(), long_numbers=True)
    except OverLimit as error:
        raise ApiError(f"The JSON in the tool calls' arguments {error}.", "messages") from error


def call_in_style(call: Json, call_id: str, style: CallStyle) -> Json:
    arguments = call["function"]["arguments"]
    if not style.string_arguments:
        arguments = as_object(arguments)
    return call | {"id": call_id, "function": call["function"] | {"arguments": arguments}}


def as_object(arguments: str) -> Json:
    """A call that was cut short, or whose digits ran on, comes back in every later request."""
    try:
        parsed = parse_json(arguments)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"malformed_arguments": arguments}
