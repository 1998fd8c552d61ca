"""Tools and the choice among them, as clients send them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from latentserve.cluster.api.chat.tools import MAX_TOOLS, Function, ToolName
from latentserve.cluster.api.responses.built_in import BUILT_IN
from latentserve.cluster.parameters import ANY_CASE, Echoed, Json, Lenient
from latentserve.cluster.spellings import UNWRAPPED


class Declared(Echoed):
    defer_loading: bool | None = None  # Nothing here searches for tools, so all are loaded from the start.
    allowed_callers: list[Literal["direct", "programmatic"]] | None = None
    is_async: bool | None = Field(None, alias="async")


class FunctionTool(Function, Declared):
    type: Literal["function"]
    output_schema: Json | None = None


class InputFormat(Echoed):
    foreign = {"grammar": UNWRAPPED}

    type: Annotated[Literal["text", "grammar"], ANY_CASE] = "text"
    syntax: Annotated[Literal["lark", "regex"] | None, ANY_CASE] = None
    definition: str | None = None

    @model_validator(mode="after")
    def complete(self) -> "InputFormat":
        if self.type == "grammar" and not (self.syntax and self.definition):
            raise ValueError("A grammar needs its syntax and its definition")
        return self


class CustomTool(Declared):
    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat()


def with_type(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    if "function" in tool and "name" not in tool:
        raise ValueError("This is a tool for chat completions; here, its name and parameters go beside its type")
    return tool | {"type": str(tool.get("type") or "function").strip().lower()}


Member = Annotated[FunctionTool | CustomTool, Field(discriminator="type"), BeforeValidator(with_type)]


class Namespace(Lenient):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Member] = Field(max_length=MAX_TOOLS)


class Environment(Lenient):
    type: Literal["local"]


class BuiltInTool(Declared):
    type: str
    environment: Environment | None = None


class HostedTool(Lenient):
    """A tool that OpenAI would run itself."""

    type: str


def kind_of(tool: Any) -> str:
    """Returns the union tag of a tool, given either a client's dict or a model that is being dumped."""
    if isinstance(tool, HostedTool):
        return "hosted"
    if not isinstance(tool, dict):
        return "built_in" if isinstance(tool, BuiltInTool) else getattr(tool, "type", "function")
    if tool["type"] in ("function", "custom", "namespace"):
        return str(tool["type"])
    environment = tool.get("environment")
    in_container = isinstance(environment, dict) and environment.get("type") != "local"
    return "built_in" if tool["type"] in BUILT_IN and not in_container else "hosted"


def without_hosted(tools: list[Any]) -> list[Any]:
    return [tool for tool in tools if not isinstance(tool, HostedTool)]


Tool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[BuiltInTool, Tag("built_in")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(kind_of),
    BeforeValidator(with_type),
]
Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS), AfterValidator(without_hosted)]


class ToolReference(Lenient):
    type: Annotated[str, ANY_CASE] = "function"
    name: str | None = None
    namespace: str | None = None

    @model_validator(mode="after")
    def complete(self) -> "ToolReference":
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise ValueError(f"A {self.type} tool is chosen by its name, which is missing")
        return self


class ForcedTool(ToolReference):
    @model_validator(mode="after")
    def can_be_called(self) -> "ForcedTool":
        if self.type not in ("function", "custom", *BUILT_IN):
            raise ValueError(f"The tool {self.type[:50]!r} is not supported, so it cannot be forced")
        return self


class AllowedTools(Lenient):
    type: Annotated[Literal["allowed_tools"], ANY_CASE]
    mode: Annotated[Literal["auto", "required"], ANY_CASE] = "auto"
    tools: list[ToolReference] = Field(max_length=MAX_TOOLS)


def kind_of_choice(choice: Any) -> str:
    if isinstance(choice, str):
        return "mode"
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None)
    return "allowed" if str(kind).strip().lower() == "allowed_tools" else "named"


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("mode")]
    | Annotated[ForcedTool, Tag("named")]
    | Annotated[AllowedTools, Tag("allowed")],
    Discriminator(kind_of_choice),
    ANY_CASE,
]
