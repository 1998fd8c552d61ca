"""The tool calls that a reply may hold."""

from typing import Literal, NamedTuple

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.formats import Format
from latentserve.cluster.text.grammars.lark import Text

PARAM = "tools"
CALL_NUMBER = Text("/[0-9]{1,4}/")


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


def head_of(form: Format, name: str) -> list[Text | str]:
    """Returns the pieces of a call's head, in which the call may have any number."""
    start, number, end = form.head.format(name=name, number="\0").partition("\0")
    return [start, CALL_NUMBER, end] if number else [start]
