"""The tool calls that a reply may hold."""

from typing import Literal, NamedTuple

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.formats import Format

PARAM = "tools"


class Arguments(NamedTuple):
    """A function's parameters. With `strict`, a keyword that cannot be enforced is refused."""

    schema: Json
    strict: bool = False


class Input(NamedTuple):
    """A custom tool's input: any text, or text that matches a grammar."""

    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class Calls(NamedTuple):
    format: Format
    tools: dict[str, Arguments | Input]  # By name.
    single: bool
    amid_text: bool  # Whether the reply is free text, with calls or without.
