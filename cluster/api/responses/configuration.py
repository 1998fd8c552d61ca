"""A response's text format, effort and tools. A request sets them, and an item in the history may change them."""

from typing import Annotated, Literal, get_args

from pydantic import Field, model_validator

from latentserve.cluster.api.chat.constraints import Schema
from latentserve.cluster.api.chat.tools import MAX_TOOLS
from latentserve.cluster.api.responses.tools import Tool, ToolReference
from latentserve.cluster.parameters import ANY_CASE, Echoed, Lenient
from latentserve.cluster.spellings import UNWRAPPED, all_refused, renamed

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS = get_args(Effort)


class TextFormat(Echoed):
    foreign = {"json_schema": UNWRAPPED, "value": renamed("schema")} | all_refused("grammar", "properties", "regex")

    type: Annotated[Literal["text", "json_object", "json_schema"], ANY_CASE] = "text"
    name: str | None = None
    definition: Schema | None = Field(None, alias="schema")
    description: str | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def complete(self) -> "TextFormat":
        if self.type == "json_schema" and self.definition is None:
            raise ValueError("text.format needs its schema")
        return self


class Text(Echoed):
    foreign = {"response_format": renamed("format")}

    format: TextFormat = TextFormat.model_validate({})
    verbosity: Annotated[Literal["low", "medium", "high"] | None, ANY_CASE] = None


class EffortUpdate(Lenient):
    foreign = all_refused("experimental")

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
