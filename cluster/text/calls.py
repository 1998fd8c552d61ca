"""Picking tool calls out of an answer as it arrives."""

import re
import secrets
from collections.abc import Set
from dataclasses import dataclass

from latentserve.cluster.text.custom_input import InputReader
from latentserve.cluster.text.formats import Format, read_whole
from latentserve.cluster.text.markers import Scanner

MAX_HEAD = 512  # Characters.


@dataclass(slots=True)
class Call:
    """A piece of a tool call. Its first has the ID and the name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None
    custom: bool = False  # Then its arguments are the tool's input, as plain text.


class ToolCallParser:
    """Each state takes text, and returns what is left of it for the next state."""

    def __init__(
        self,
        tool_format: Format,
        schemas: dict[str, dict],
        single: bool = False,
        custom: Set[str] = frozenset(),
        continues: bool = False,
    ) -> None:
        """`custom` names the tools that take free text. With `continues`, the answer has begun in the prompt."""
        self.format = tool_format
        self.schemas = schemas
        self.single = single
        self.custom = custom
        self.input_reader: InputReader | None = None  # For the latest call, if it is of a custom tool.
        self.head = re.compile(tool_format.pattern + r"(?=\{)")
        self.outside = Scanner([marker for marker in (tool_format.begin, tool_format.open, tool_format.end) if marker])
        self.closing = Scanner([tool_format.close])
        self.state = self._text
        self.count = 0
        self.done = False
        self.content = ""
        self.calls: list[Call] = []
        self.space = ""  # Held back: white space is content only between other content.
        self.has_content = continues
        self.body = ""
        self.depth = 0
        self.quoted = False
        self.escaped = False

    def push(self, text: str) -> tuple[str, list[Call]]:
        """Returns more of the content, and pieces of calls."""
        self.content = ""
        self.calls = []
        while text and not self.done:
            text = self.state(text)
        return self.content, self.calls

    def flush(self) -> tuple[str, list[Call]]:
        self.content = ""
        self.calls = []
        self._add_content(self.outside.flush())
        if self.state == self._head:
            self._parse_whole(self.body, "")
        return self.content, self.calls

    def _text(self, text: str) -> str:
        text, marker, rest = self.outside.push(text)
        self._add_content(text)
        if marker == self.format.open:
            self.state = self._head
            self.body = ""
        return rest

    def _head(self, text: str) -> str:
        known = len(self.body)
        self.body += text
        end = self.body.find(self.format.close, max(0, known - len(self.format.close)))
        if head := self.head.match(self.body, 0, MAX_HEAD if end < 0 else min(end, MAX_HEAD)):
            self._begin_call(head[1], "")
            self.state = self._arguments
            self.depth = 0
            return self.body[head.end() :]
        if end < 0:
            return ""
        self._parse_whole(self.body[:end], self.format.close)
        self.state = self._text
        self.done = self.single and self.count > 0
        return self.body[end + len(self.format.close) :]

    def _arguments(self, text: str) -> str:
        """They end where their braces balance, so a marker inside a string is only text."""
        end = len(text)
        for at, character in enumerate(text):
            if self.quoted:
                if self.escaped:
                    self.escaped = False
                elif character == "\\":
                    self.escaped = True
                elif character == '"':
                    self.quoted = False
                continue
            if character == '"':
                self.quoted = True
            elif character == "{":
                self.depth += 1
            elif character == "}":
                self.depth -= 1
            if not self.depth or character in "<`":  # Those two begin a marker, though braces are still open.
                end = at if self.depth else at + 1
                self.state = self._tail
                break
        self.calls.append(self._piece(text[:end]))
        self.done = self.single and self.state == self._tail
        return text[end:]

    def _tail(self, text: str) -> str:
        _, closed, rest = self.closing.push(text)
        if closed:
            self.state = self._text
        return rest

    def _parse_whole(self, body: str, close: str) -> None:
        # Without its closing marker, only JSON shows that it is complete.
        call = read_whole(self.format, body, self.schemas) if close or body.lstrip().startswith("{") else None
        if call:
            self._begin_call(*call)
        else:
            self._add_content(self.format.open + body + close)

    def _begin_call(self, name: str, arguments: str) -> None:
        self.count += 1
        self.input_reader = InputReader() if name in self.custom else None
        self.calls.append(self._piece(arguments, f"call_{secrets.token_hex(12)}", name))

    def _piece(self, arguments: str, call_id: str | None = None, name: str | None = None) -> Call:
        if self.input_reader:
            return Call(self.count - 1, self.input_reader.push(arguments), call_id, name, custom=True)
        return Call(self.count - 1, arguments, call_id, name)

    def _add_content(self, text: str) -> None:
        text = self.space + text if self.has_content else text.lstrip()
        trimmed = text.rstrip()
        self.space = text[len(trimmed) :]
        if trimmed:
            self.content += trimmed
            self.has_content = True


def merge(calls: list[Call], pieces: list[Call]) -> None:
    for piece in pieces:
        if calls and calls[-1].index == piece.index:
            calls[-1].arguments += piece.arguments
        else:
            calls.append(Call(piece.index, piece.arguments, piece.id, piece.name, piece.custom))
