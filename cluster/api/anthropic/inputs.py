"""A tool's `input` is an object, whatever the model wrote as its arguments."""

import json
import re

from pydantic_core import from_json

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.bounded_json import parse_json

STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)  # The last may be open.
ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
GROWTH = 64  # An eager input is parsed again when it has grown by this share, so the time stays linear.


def tool_input(arguments: str, is_cut: bool) -> Json:
    """Arguments that were cut lose their unfinished end. Broken ones are wrapped, for the tool to refuse."""
    value = parsed(escaped(arguments.strip() or "{}"), is_cut)
    return {"INVALID_JSON": arguments} if value is None else value


def escaped(arguments: str) -> str:
    """Models often write a line break in a string as it is."""
    return STRING.sub(lambda string: string[0].translate(ESCAPES), arguments)


def parsed(text: str, is_partial: bool) -> Json | None:
    try:
        value = from_json(text, allow_inf_nan=False, allow_partial=is_partial)
        # It must pass the limits on a body when it comes back, as deep as it lies there.
        parse_json(json.dumps({"messages": [{"content": [{"input": value}]}]}))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


class InputStream:
    """One call's arguments, which a client must be able to parse at any time.

    They are held until they are whole. Eager ones go on for as long as they are the start of an object.
    """

    def __init__(self, is_eager: bool) -> None:
        self.is_eager = is_eager
        self.arguments = ""
        self.checked = 0  # Characters, as is the next.
        self.sent = 0

    def push(self, piece: str) -> str:
        self.arguments += piece
        is_due = len(self.arguments) - self.checked > self.checked // GROWTH
        return self._valid_rest() if self.is_eager and is_due else ""

    def flush(self, is_cut: bool) -> str:
        if self.sent:
            return self._valid_rest()
        return json.dumps(tool_input(self.arguments, is_cut), ensure_ascii=False)

    def _valid_rest(self) -> str:
        self.checked = len(self.arguments)
        text = escaped(self.arguments)
        if parsed(text, is_partial=True) is None:
            return ""
        rest = text[self.sent :]
        self.sent = len(text)
        return rest
