"""A tool's `input` is an object, whatever the model wrote as its arguments."""

import json
import re

from pydantic_core import from_json

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.bounded_json import parse_json

STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)  # The last string may be unterminated.
ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
GROWTH = 64  # An eager input is parsed again once it has grown by 1/GROWTH, so the total time stays linear.


def tool_input(arguments: str, is_cut: bool) -> Json:
    """Parses arguments. Truncated ones lose their unfinished end. Broken ones are wrapped, for the tool to refuse."""
    value = parsed(escaped(arguments.strip() or "{}"), is_cut)
    return {"INVALID_JSON": arguments} if value is None else value


def escaped(arguments: str) -> str:
    """Escapes control characters inside strings, since models often write a raw line break there."""
    return STRING.sub(lambda string: string[0].translate(ESCAPES), arguments)


def parsed(text: str, is_partial: bool) -> Json | None:
    try:
        value = from_json(text, allow_inf_nan=False, allow_partial=is_partial)
        # The input must pass the limits on a request body when the client sends it back, at its depth there.
        parse_json(json.dumps({"messages": [{"content": [{"input": value}]}]}))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


class InputStream:
    """Streams one call's arguments so that a client can parse them at any time.

    They are buffered until they are complete. Eager ones are sent for as long as they are a valid prefix of an object.
    """

    def __init__(self, is_eager: bool) -> None:
        self.is_eager = is_eager
        self.arguments = ""
        self.checked = 0  # `checked` and `sent` count characters.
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
