"""The messages of a chat, as clients send them."""

import itertools
import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, ValidationError, WrapValidator, field_validator, model_validator
from pydantic_core import InitErrorDetails

from latentserve.cluster.api.chat.image_parts import ImagePart, image_part, is_image
from latentserve.cluster.api.chat.tools import ChatTools
from latentserve.cluster.api.foreign_fields import FOREIGN_IN_MESSAGES
from latentserve.cluster.parameters import ANY_CASE, Json, Lenient
from latentserve.cluster.text.custom_input import as_arguments
from latentserve.cluster.text.prompts.parts import StandIns

Role = Literal["system", "developer", "user", "assistant", "tool", "function", "latest_reminder"]
ROLE_FOR_TEMPLATES = {"developer": "system", "function": "tool"}
RESULT_ROLES = {"tool", "function"}
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def texts(content: Any) -> list[str]:
    return list(map(text_of, content if isinstance(content, list) else [content]))


def text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = type_of(part)
    if kind not in TEXT_PARTS:
        raise ValueError(f"Content of the type {kind[:50]!r} is not supported here")
    text = part.get(TEXT_PARTS[kind]) if isinstance(part, dict) else None
    if not isinstance(text, str):
        raise ValueError("A content part should be an object with a string as its text")
    return text


def type_of(part: Any) -> str:
    return str(part.get("type") or "text").lower() if isinstance(part, dict) else "text"


class JoinedText(str):
    """Text that came in parts. It remembers them, because models differ in what they put between parts."""

    parts: list[str]  # A part that is not text has a note in its place.
    images: dict[int, ImagePart]  # By their places among the parts.


def readable(content: Any, as_string: Callable[[Any], str]) -> str:
    """Joins content parts into text, noting each that is not text. A refusal would recur on every later turn."""
    if not isinstance(content, list):
        return as_string(content)
    parts = [text_of(part) if type_of(part) in TEXT_PARTS else left_out(type_of(part)) for part in content]
    text = JoinedText(as_string("\n".join(parts)))
    text.parts = parts
    kinds = enumerate(map(type_of, content))
    text.images = {place: image_part(content[place], kind) for place, kind in kinds if is_image(content[place], kind)}
    return text


def left_out(kind: str) -> str:
    name = kind[:50].removeprefix("input_").removesuffix("_url")
    return f"[The {name} that was here is left out: this model cannot read it.]"


def is_new_turn(roles: list[str]) -> bool:
    """Whether a user has just sent the last message. After a tool result, an agent may have sent it as the user."""
    return roles[-1:] == ["user"] and RESULT_ROLES.isdisjoint(roles[-2:])


def check_last_turn(messages: Any) -> Any:
    """Refuses a part that the user has just sent, and that no model reads."""
    if isinstance(messages, list) and all(isinstance(message, dict) for message in messages[-2:]):
        roles = [str(message.get("role")).strip().lower() for message in messages[-2:]]
        if is_new_turn(roles) and isinstance(content := messages[-1].get("content"), list):
            check_parts(content, len(messages) - 1)
    return messages


def check_parts(content: list[Any], index: int) -> None:
    """Raises for a part that is neither text nor an image, with the path of that message's content."""
    try:
        texts([part for part in content if not is_image(part, type_of(part))])
    except ValueError as error:
        details = InitErrorDetails(type="value_error", loc=(index, "content"), input=content, ctx={"error": error})
        raise ValidationError.from_exception_data("messages", [details]) from error


class Invocation(Lenient):
    name: str
    arguments: str = "{}"

    @field_validator("arguments", mode="before")
    @classmethod
    def as_text(cls, value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value or "{}"


class ToolCall(Lenient):
    id: str = ""
    function: Invocation

    @model_validator(mode="before")
    @classmethod
    def custom_as_function(cls, call: Any) -> Any:
        custom = call.get("custom") if isinstance(call, dict) else None
        if not isinstance(custom, dict):
            return call
        return call | {"function": {"name": custom.get("name"), "arguments": as_arguments(custom.get("input") or "")}}


class Message(Lenient):
    foreign = FOREIGN_IN_MESSAGES

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "function", "latest_reminder"], ANY_CASE
    ]
    content: Annotated[str, WrapValidator(readable, json_schema_input_type=str | list[Json])] = ""
    refusal: str = ""
    name: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    function_call: Invocation | None = None  # The legacy form of a call. Its name serves as its ID.
    prefix: bool = Field(False, validation_alias=AliasChoices("prefix", "partial"))  # DeepSeek; Moonshot.
    tools: ChatTools = []  # These two, and the role `latest_reminder`, are DeepSeek V4's.
    task: Any = None

    @model_validator(mode="before")
    @classmethod
    def reasoning_by_either_name(cls, message: Any) -> Any:
        """Clients that fill in every field send both names, and one of them empty."""
        if isinstance(message, dict) and not message.get("reasoning_content"):
            return message | {"reasoning_content": message.get("reasoning") or ""}
        return message

    @field_validator("function_call", mode="before")
    @classmethod
    def empty_is_absent(cls, value: Any) -> Any:
        return value or None

    @field_validator("tools", mode="before")
    @classmethod
    def empty_is_no_tools(cls, value: Any) -> Any:
        return value or []

    @property
    def images(self) -> list[ImagePart]:
        """The images of a user's turn or a tool's result. In other roles, an image is only noted."""
        return [image for image in self.image_parts.values() if image.has_source]

    @property
    def image_parts(self) -> dict[int, ImagePart]:
        if isinstance(self.content, JoinedText) and (self.role == "user" or self.role in RESULT_ROLES):
            return self.content.images
        return {}

    def for_template(self, between_parts: str = "\n", stand_ins: StandIns | None = None) -> Json:
        """Returns the message for a template. Empty fields are left out, since templates test whether a key exists."""
        calls = self.tool_calls
        if self.function_call and not calls:
            calls = [ToolCall(id=self.function_call.name, function=self.function_call)]
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [{"id": call.id, "type": "function", "function": dict(call.function)} for call in calls],
            "tool_call_id": self.name if self.role == "function" else self.tool_call_id,
        }
        content = self._joined(between_parts, stand_ins)
        role = self.role if self.tools else ROLE_FOR_TEMPLATES.get(self.role, self.role)
        message = {"role": role, "content": content or self.refusal}
        return message | {name: value for name, value in optional.items() if value}

    def _joined(self, between_parts: str, stand_ins: StandIns | None) -> str:
        """Without `stand_ins`, each image is noted as left out. With them, nothing is put between it and its text."""
        if not isinstance(self.content, JoinedText):
            return self.content
        places = [place for place, image in self.image_parts.items() if image.has_source] if stand_ins else []
        runs = itertools.pairwise([-1, *places, len(self.content.parts)])
        first, *rest = (between_parts.join(self.content.parts[start + 1 : end]) for start, end in runs)
        return first + "".join(stand_ins.new() + text for text in rest) if stand_ins else first
