"""Assistants support only function tools. Any other tool is refused at creation, and not when a run starts."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Tag

from latentserve.cluster.api.chat.tools import BESIDE_FUNCTION, Function, Named
from latentserve.cluster.parameters import ANY_CASE, Json, Lenient


def unsupported_tool(kind: object) -> ValueError:
    return ValueError(f"The tool {str(kind)[:50]!r} is not supported; an assistant has function tools alone")


def function_only(kind: Any) -> str:
    if str(kind).lower() != "function":
        raise unsupported_tool(kind)
    return "function"


def no_resources(resources: Any) -> Json:
    if not isinstance(resources, dict):
        return {}
    for name, given in resources.items():
        in_use = any(given.values()) if isinstance(given, dict) else given
        if in_use:
            raise unsupported_tool(name)
    return {}


FunctionKind = Annotated[Literal["function"], BeforeValidator(function_only)]
Resources = Annotated[Json, BeforeValidator(no_resources)]


class Tool(Lenient):
    foreign = BESIDE_FUNCTION

    type: FunctionKind = "function"
    function: Function


class NamedTool(Lenient):
    type: FunctionKind = "function"
    function: Named


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("mode")] | Annotated[NamedTool, Tag("named")],
    Discriminator(lambda choice: "mode" if isinstance(choice, str) else "named"),
    ANY_CASE,
]
