"""What a prompt is made from."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.prompts.parts import StandIns, with_text_part
from latentserve.cluster.text.thinking import ReasoningWish


class Ending(Enum):
    """What follows a prompt's last message."""

    NEW_REPLY = auto()
    CONTINUE = auto()  # The rest of that message.
    NOTHING = auto()


@dataclass(slots=True)
class Chat:
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # These are appended to the system message.
    last_note: str = ""  # This is appended to the last user turn, where a change costs little of the cached prefix.
    options: Json = field(default_factory=dict)  # The template's own variables.
    reasoning: ReasoningWish = field(default_factory=ReasoningWish)
    ending: Ending = Ending.NEW_REPLY
    images: StandIns = field(default_factory=StandIns)


class Renderer(Protocol):
    source: str  # The template's text, which is searched for the model's markers. Empty if there is no template.
    reserved: set[str]  # Names that no option may have.

    def render(self, messages: list[Json], tools: list[Json] | None, ending: Ending, options: Json) -> str: ...


class PartsRenderer:
    """Wraps a template that reads content only as a list of parts, as SmolVLM's does."""

    def __init__(self, inner: Renderer) -> None:
        self.inner = inner
        self.source = inner.source
        self.reserved = inner.reserved

    def render(self, messages: list[Json], tools: list[Json] | None, ending: Ending, options: Json) -> str:
        return self.inner.render(list(map(with_text_part, messages)), tools, ending, options)


def said(role: str, content: Any = "text", **more: Any) -> Json:
    return {"role": role, "content": content, **more}
