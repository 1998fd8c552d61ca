"""How a reply is to be written. A request says so, and an item in the history may change it."""

from typing import Annotated, Literal, get_args

from pydantic import Field, model_validator

from latentserve.cluster.api.chat.constraints import Schema
from latentserve.cluster.api.chat.requests import MAX_TOOLS
from latentserve.cluster.api.responses.tools import Tool, ToolReference
from latentserve.cluster.parameters import ANY_CASE, Json, Lenient

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS = get_args(Effort)


class TextFormat(Lenient):
    type: Annotated[Literal["text", "json_object", "json_schema"], ANY_CASE] = "text"
    name: str = "reply"
    definition: Schema | None = Field(None, alias="schema")
    description: str | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def complete(self) -> "TextFormat":
        if self.type == "json_schema" and self.definition is None:
            raise ValueError("text.format needs its schema")
        return self


class Text(Lenient):
    format: TextFormat = TextFormat.model_validate({})
    verbosity: Annotated[Literal["low", "medium", "high"] | None, ANY_CASE] = None


class EffortUpdate(Lenient):
    unsupported = dict.fromkeys(["experimental"])

    effort: Annotated[Effort | None, ANY_CASE] = None


class ToolEntry(Lenient):
    definition: Tool | None = None
    reference: ToolReference | None = None

    @model_validator(mode="after")
    def complete(self) -> "ToolEntry":
        if not (self.definition or self.reference):
            raise ValueError("A tool needs its definition or a reference")
        return self


class ToolUpdate(Lenient):
    add: list[ToolEntry] | None = Field(None, max_length=MAX_TOOLS)
    remove: list[ToolReference] | None = Field(None, max_length=MAX_TOOLS)
    replace: list[ToolEntry] | None = Field(None, max_length=MAX_TOOLS)


class ConfigurationUpdate(Lenient):
    type: str
    reasoning: EffortUpdate | None = None
    text: Text | None = None
    tools: ToolUpdate | None = None


def response_format(text_format: Json) -> Json:
    """Chat's, from a `TextFormat` as it is stored."""
    return {"type": text_format["type"], "json_schema": text_format if "schema" in text_format else None}
