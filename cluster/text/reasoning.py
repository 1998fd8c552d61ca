"""Splitting a reply into its reasoning and its answer, as it arrives."""

import itertools
from dataclasses import dataclass
from enum import Enum, auto

from latentserve.cluster.text import xtml_markup as markup
from latentserve.cluster.text.call_reader import CallReader
from latentserve.cluster.text.markers import Scanner
from latentserve.cluster.text.parts import WRITTEN, Kind, Part

MAX_START = 256  # Characters of white space that are held in case a tag follows.


@dataclass(frozen=True, slots=True)
class ThinkTags:
    open: str = "<think>"
    close: str = "</think>"
    padding: str = "\n"  # This follows `open` when the server writes that tag.


MISTRAL_TAGS = ThinkTags("[THINK]", "[/THINK]", padding="")
K3_TAGS = ThinkTags(markup.opening("think"), markup.closing("think") + markup.opening("response"), padding="")


class Thinking(Enum):
    NEVER = auto()
    MAYBE = auto()  # The model may open a think block.
    OPENED = auto()  # The prompt has opened a think block.


class ReasoningParser:
    """Calls that are the last thing in a think block are real, and pass to the answer.

    If more reasoning follows a call, the model was only drafting it. So a call is held until that is known.
    """

    def __init__(self, thinking: Thinking, tags: ThinkTags, reader: CallReader | None, prefix: str = "") -> None:
        """`prefix` is the end of what the reply has already said in the prompt."""
        self.tags = tags
        self.reader = reader
        if reader:
            reader.looks_back = False  # Text already sent as reasoning cannot move to the answer.
        self.reasoning = thinking == Thinking.OPENED
        self.has_thought = self.reasoning and bool(prefix.rpartition(tags.open)[2].strip())
        self.may_be_answer = self.reasoning and not self.has_thought  # The model may ignore the open block.
        self.expected = ""  # A tag that is dropped if it comes next, since it may be there already.
        if thinking != Thinking.NEVER and not self.has_thought:
            self.expected = tags.open
        elif prefix.rstrip().endswith(tags.close):
            self.expected = tags.close
        self.start = ""  # What may be the beginning of that tag.
        self.trimming = self.may_be_answer  # Newlines after a tag belong to it.
        self.ends = Scanner([tags.close])
        self.written: list[str] = []  # All of the block so far.
        self.calls: list[str] = []  # The block's latest calls as written, until text follows them.
        self.has_whole_call = False
        self.ended_by_call = False  # Whether the answer has begun, though the block is not closed.
        self.repeats: Scanner | None = None  # Finds the calls that ended the block, if the answer repeats them.

    @property
    def holds_marker(self) -> bool:
        return bool(self.ends.held or self.calls or (self.reader and self.reader.is_holding))

    def push(self, text: str) -> tuple[str, str]:
        """Returns more of the reasoning, and more of the answer."""
        thought = ""
        answer = ""
        while text := self._trim(self._past_tag(text)):
            if not self.reasoning:
                return thought, answer + self._without_repeat(text)
            more, calls, text = self._think(text)
            thought += more
            answer += calls
        return thought, answer

    def flush(self, ended: bool) -> tuple[str, str]:
        """If the model `ended` its reply inside a block that the prompt opened, then that block was its answer."""
        held = self._trim(self.start) + self.ends.flush()
        if not self.reasoning:
            return "", (self.repeats.flush() if self.repeats else "") + held
        self.written.append(held)
        thought = self._sort(self.reader.push(held) + self.reader.flush(ended)) if self.reader else held
        if self.calls:
            return thought, "".join(self.calls)
        return thought, "".join(self.written) if ended and self.may_be_answer else ""

    def _past_tag(self, text: str) -> str:
        while self.expected and text:
            text = self.start + text
            self.start = ""
            if text.lstrip().startswith(self.expected):
                text = text.lstrip().removeprefix(self.expected)
                self.reasoning = self.expected == self.tags.open
                self.may_be_answer = False
                self.trimming = True
            elif self.expected.startswith(text.lstrip()) and len(text) < MAX_START:
                self.start = text
                return ""
            else:
                self.expected = ""
        return text

    def _think(self, text: str) -> tuple[str, str, str]:
        """Returns more of the reasoning, any calls that end it, and the text that is left."""
        text, end, rest = self.ends.push(text)
        self.written.append(text)
        thought = text
        if self.reader:
            parts = self.reader.push(text)
            if not self.has_thought and begins_with_call(parts):  # This call is no draft, so it is not held.
                self.reasoning = False
                self.ended_by_call = True
                space = "".join(part.text for part in itertools.takewhile(lambda part: part.kind is Kind.TEXT, parts))
                return space, "".join(self.written).lstrip() + self.ends.flush() + (end or ""), rest
            if end and self.reader.exact and self.reader.in_call:  # The tag is inside an argument.
                parts += self.reader.push(end)
                self.written.append(end)
                end = None
            thought = self._sort(parts + self.reader.flush(ended=True) if end else parts)
        if not end:
            return thought, "", rest
        self.reasoning = False
        self.expected = self.tags.close
        self.trimming = True
        calls = "".join(self.calls)
        if not self.has_whole_call:
            return thought + calls, "", rest
        self.repeats = Scanner([calls.strip()])
        return thought, calls, rest

    def _without_repeat(self, text: str) -> str:
        if not self.repeats:
            return text
        text, repeat, rest = self.repeats.push(text)
        if repeat:
            self.repeats = None
        return text + rest

    def _sort(self, parts: list[Part]) -> str:
        """Buffers the calls among the parts, and returns the text that is now known to be reasoning."""
        thought = []
        for kind, text in parts:
            if kind is Kind.TEXT and not (self.calls and text.isspace()):
                thought += [*self.calls, text]
                self.calls = []
                self.has_whole_call = False
                self.has_thought |= not text.isspace()
            elif kind in WRITTEN:
                self.calls.append(text)
                self.has_whole_call |= kind is Kind.CALL
        return "".join(thought)

    def _trim(self, text: str) -> str:
        if self.trimming:
            text = text.lstrip("\n")
            self.trimming = not text
        return text


def begins_with_call(parts: list[Part]) -> bool:
    return next((part.kind for part in parts if not part.text.isspace()), None) is Kind.NAME
