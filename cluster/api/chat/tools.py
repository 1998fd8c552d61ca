"""A chat's tools as clients send them, and which of them a reply may call."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator
from pydantic.json_schema import SkipJsonSchema

from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import ANY_CASE, Echoed, Json, Lenient
from latentserve.cluster.spellings import renamed
from latentserve.cluster.text.formats import NAME
from latentserve.cluster.text.grammars.calls.tools import Arguments, Input

ToolName = Annotated[str, Field(pattern=f"^{NAME}$", max_length=128)]
MAX_TOOLS = 512
OWN_KINDS = ("function", "custom")  # A provider would run a tool of any other kind itself.


class Function(Echoed):
    foreign = {"input_schema": renamed("parameters"), "inputSchema": renamed("parameters")}

    name: ToolName
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool | None = None
    best_effort: SkipJsonSchema[bool] = False  # Enforce the schema if possible, and never refuse it.

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def arguments(self) -> Arguments:
        return Arguments(self.parameters, bool(self.strict) and not self.best_effort)


class InputGrammar(Lenient):
    syntax: Annotated[Literal["lark", "regex"], ANY_CASE]
    definition: str = Field(max_length=32 << 10)


class InputFormat(Lenient):
    foreign = {name: renamed(f"grammar.{name}") for name in ("definition", "syntax")}

    type: Annotated[Literal["text", "grammar"], ANY_CASE] = "text"
    grammar: InputGrammar | None = None

    @model_validator(mode="after")
    def complete(self) -> "InputFormat":
        if self.type == "grammar" and not self.grammar:
            raise ValueError("a format of the type grammar needs its grammar")
        return self


class Custom(Lenient):
    """A tool that takes free text. Models know only functions, so it is shown as a function with one string."""

    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat()

    @property
    def parameters(self) -> Json:
        described = "All of the tool's input, as text."
        if grammar := self.format.grammar:
            described += f" It must fit this {grammar.syntax} grammar:\n{grammar.definition}"
        text = {"type": "string", "description": described}
        return {"type": "object", "properties": {"input": text}, "required": ["input"]}

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def arguments(self) -> Input:
        grammar = self.format.grammar
        return Input(grammar.syntax, grammar.definition) if grammar else Input()


def kind_of(tool: Any) -> str:
    if not isinstance(tool, dict):
        return "function"
    return str(tool.get("type") or ("custom" if tool.get("custom") else "function")).strip().lower()


# The Responses API has these fields beside a tool's type, and chat has them inside its function.
BESIDE_FUNCTION = {name: renamed(f"function.{name}", False) for name in ("description", "parameters", "strict")}


class FunctionTool(Lenient):
    foreign = BESIDE_FUNCTION

    definition: Function = Field(alias="function")


class CustomTool(Lenient):
    definition: Custom = Field(alias="custom")


def without_hosted(tools: Any) -> Any:
    return [tool for tool in tools if kind_of(tool) in OWN_KINDS] if isinstance(tools, list) else tools


def as_its_kind(tool: Any) -> FunctionTool | CustomTool:
    """Validates a tool as its own kind. A tagged union would put its tag into the path of an error."""
    return (CustomTool if kind_of(tool) == "custom" else FunctionTool).model_validate(tool)


ChatTool = Annotated[FunctionTool | CustomTool, BeforeValidator(as_its_kind)]
ChatTools = Annotated[list[ChatTool], Field(max_length=MAX_TOOLS), BeforeValidator(without_hosted)]


class Named(Lenient):
    name: str


class NamedChoice(Lenient):
    function: Named

    @model_validator(mode="before")
    @classmethod
    def of_either_kind(cls, choice: Any) -> Any:
        kind = kind_of(choice)
        if kind not in OWN_KINDS:
            raise ValueError(f"The tool {kind[:50]!r} is not supported, so a call of it cannot be forced")
        return {"function": choice.get(kind)} if isinstance(choice, dict) else choice


class Allowed(Lenient):
    mode: Annotated[Literal["auto", "required"], ANY_CASE] = "auto"
    tools: Annotated[list[NamedChoice], BeforeValidator(without_hosted)]


class AllowedChoice(Lenient):
    allowed_tools: Allowed


def form_of(choice: Any) -> str:
    if isinstance(choice, str):
        return "mode"
    return "allowed" if kind_of(choice) == "allowed_tools" else "named"


ChatToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("mode")]
    | Annotated[NamedChoice, Tag("named")]
    | Annotated[AllowedChoice, Tag("allowed")],
    Discriminator(form_of),
    ANY_CASE,
]


def forces_call(choice: ChatToolChoice) -> bool:
    mode = choice.allowed_tools.mode if isinstance(choice, AllowedChoice) else choice
    return mode not in ("auto", "none")


def callable_tools(tools: list[ChatTool], choice: ChatToolChoice) -> dict[str, Function | Custom]:
    """Returns the tools that the reply may call, by name."""
    offered = {tool.definition.name: tool.definition for tool in tools}
    if len(tools) > MAX_TOOLS:
        raise ApiError(f"A request and its messages may have {MAX_TOOLS} tools in all.", "tools")
    if len(offered) < len(tools):
        raise ApiError("Two tools have the same name.", "tools")
    if isinstance(choice, str):
        names = [] if choice == "none" else list(offered)
    else:
        listed = choice.allowed_tools.tools if isinstance(choice, AllowedChoice) else [choice]
        names = [each.function.name for each in listed]
    if unknown := set(names) - offered.keys():
        raise ApiError(f"tool_choice names {unknown.pop()[:200]!r}, which is not among the tools.", "tool_choice")
    if forces_call(choice) and not names:
        raise ApiError("tool_choice is required, but there are no tools that this server can call.", "tool_choice")
    return {name: offered[name] for name in names}
