"""Parses a streamed XTML reply: a think channel, a response channel, and then any tool calls.

Only control tokens make a tag, so the model can write about its own markup. The detokenizer gives those tokens as lone
surrogates, which no other token decodes to.
"""

import json
import re

from latentserve.cluster.text import xtml_markup as markup
from latentserve.cluster.text.arguments.bare import BareValue
from latentserve.cluster.text.arguments.pairs import NOT_STRING, STRING
from latentserve.cluster.text.formats import K3
from latentserve.cluster.text.heads import Schemas
from latentserve.cluster.text.parts import Kind, Part
from latentserve.cluster.text.schemas.argument_types import ArgumentTypes
from latentserve.cluster.text.tokenizer import Tokenizer

OPEN, CLOSE, SEPARATOR = "\ud800", "\ud801", "\ud802"
SPELLINGS = dict(zip((OPEN, CLOSE, SEPARATOR), markup.BRACKETS, strict=True))
INSIDE = f"[^{OPEN}{CLOSE}{SEPARATOR}]{{0,1024}}"
# A tag that has lost its separator ends where the next tag begins.
TAG = re.compile(f"([{OPEN}{CLOSE}]{INSIDE}(?:{SEPARATOR}|(?=[{OPEN}{CLOSE}])))")
UNFINISHED_TAG = re.compile(rf"[{OPEN}{CLOSE}]{INSIDE}\Z")
ENDS_THINKING = ("/think", "response", "tools")
FRAMING = ("think", "/think", "response", "/response", "message", "/message")
ENDS_CALL = ("call", "/call", "/tools", "/message")


def stand_ins(tokenizer: Tokenizer) -> dict[int, str]:
    """Returns the surrogate for each bracket's token."""
    return {tokenizer.backend.token_to_id(bracket): stand_in for stand_in, bracket in SPELLINGS.items()}


def name_of(piece: str) -> str | None:
    """Returns a tag's name, after a slash if the tag closes, or None if the piece is text."""
    if not piece.startswith((OPEN, CLOSE)):
        return None
    name = piece[1:].removesuffix(SEPARATOR).strip().partition(" ")[0]
    return name if piece.startswith(OPEN) else f"/{name}"


def as_text(piece: str) -> str:
    """Spells out the brackets of a tag that has no meaning where it stands."""
    return piece.translate(str.maketrans(SPELLINGS))


class ChannelParser:
    """Splits the reasoning from the answer, as `ReasoningParser` does. Each tag reaches the answer in one piece."""

    ended_by_call = False

    def __init__(self, reasoning: bool, is_continued: bool) -> None:
        self.reasoning = reasoning
        self.may_be_answer = not is_continued
        self.has_answered = False
        self.held = ""
        self.written: list[str] = []

    @property
    def holds_marker(self) -> bool:
        return bool(self.held)

    def push(self, text: str) -> tuple[str, str]:
        """Returns more of the reasoning, and more of the answer."""
        *pieces, last = TAG.split(self.held + text)
        unfinished = UNFINISHED_TAG.search(last)
        self.held = unfinished[0] if unfinished else ""
        pieces.append(last.removesuffix(self.held))
        thought = ""
        answer = ""
        for place, piece in enumerate(pieces):
            piece = piece.removesuffix(SEPARATOR) + SEPARATOR if place % 2 else as_text(piece)
            name = name_of(piece)
            if name in ENDS_THINKING:
                self.reasoning = False
            elif name == "think" and not self.has_answered:
                self.reasoning = True
            if not self.reasoning:
                answer += piece
                self.has_answered |= bool(piece) and name not in FRAMING
            elif name not in FRAMING:
                thought += as_text(piece)
        self.written.append(thought)
        return thought, answer

    def flush(self, ended: bool) -> tuple[str, str]:
        """Drops a tag that was cut off. If the model `ended` its reply in the think channel, that was its answer."""
        thought, answer = self.push(SEPARATOR) if self.held and ended else ("", "")
        return thought, "".join(self.written) if self.reasoning and ended and self.may_be_answer else answer


class ResponseReader:
    """Cuts an answer into its text and its calls, as `CallReader` does. With no `schemas`, a call is only text."""

    form = K3
    exact = True
    may_quote_calls = False
    in_think_block = False

    def __init__(self, schemas: Schemas) -> None:
        self.schemas = schemas
        self.call: CallArguments | None = None

    def push(self, text: str) -> list[Part]:
        return [part for piece in filter(None, TAG.split(text)) for part in self._read(piece) if part.text]

    def flush(self, ended: bool) -> list[Part]:
        """If the model `ended` the reply between two arguments, the call is complete. Otherwise its JSON stays open."""
        return self._end_call() if ended and self.call and not self.call.value else []

    def _read(self, piece: str) -> list[Part]:
        name = name_of(piece)
        if self.call and name not in ENDS_CALL:
            return [Part(Kind.ARGUMENTS, self.call.push(piece, name))]
        parts = self._end_call()
        if name == "call" and self.schemas and (tool := markup.attributes_of(piece).get("tool")):
            self.call = CallArguments(self.schemas.get(tool, {}))
            parts.append(Part(Kind.NAME, tool))
        elif name not in (*FRAMING, "tools", "/tools", "/call"):
            parts.append(Part(Kind.TEXT, as_text(piece)))
        return parts

    def _end_call(self) -> list[Part]:
        call = self.call
        self.call = None
        return [Part(Kind.ARGUMENTS, call.close())] if call else []


class CallArguments:
    """Converts the content of a call to JSON. A lost argument leaves the JSON open, so that it cannot look complete."""

    def __init__(self, schema: dict) -> None:
        self.types = ArgumentTypes(schema)
        self.value: BareValue | None = None
        self.has_argument = False
        self.has_loss = False
        self.is_json = False  # A call may have one `json` element in place of its `argument` elements.

    def push(self, piece: str, name: str | None) -> str:
        """Returns the next fragment of the JSON."""
        if name == "json" and not self.has_argument:
            self.is_json = True
            return ""
        if self.is_json:
            return "" if name == "/json" else as_text(piece)
        if name == "argument":
            return self._end_value() + self._begin_value(markup.attributes_of(piece))
        if name == "/argument":
            return self._end_value()
        if self.value:
            return self.value.push(as_text(piece))
        self.has_loss |= not piece.isspace()
        return ""

    def close(self) -> str:
        if self.is_json:
            return ""
        return self._end_value() + ("" if self.has_argument else "{") + ("" if self.has_loss else "}")

    def _begin_value(self, attributes: dict[str, str]) -> str:
        if (key := attributes.get("key")) is None:
            self.has_loss = True
            return ""
        if "type" in attributes:
            self.value = BareValue(STRING if attributes["type"] == "string" else NOT_STRING)
        else:
            self.value = BareValue(self.types.of(key))
        before = ", " if self.has_argument else "{"
        self.has_argument = True
        return f"{before}{json.dumps(key, ensure_ascii=False)}: "

    def _end_value(self) -> str:
        value = self.value
        self.value = None
        return value.close() if value else ""
