"""Splits a streamed reply into plain text and the tags of a tool call format.

Each family spells its tags in its own way. From here on, a tag is known by its role.
"""

import functools
import re
from enum import Enum, auto
from typing import NamedTuple

from latentserve.cluster.text.formats import DSML, DSML_TOKEN, DSML_V4, DSML_V4_1, KIMI, Format


class Tag(Enum):
    BEGIN = auto()  # BEGIN and END enclose a section of calls.
    END = auto()
    OPEN = auto()  # OPEN and CLOSE enclose one call.
    CLOSE = auto()
    SEPARATOR = auto()  # Between a name and what it names.
    KEY = auto()
    KEY_END = auto()
    VALUE = auto()
    VALUE_END = auto()
    BRACE = auto()  # A "{", which may begin JSON arguments.
    THINK_END = auto()


BOUNDARIES = (Tag.BEGIN, Tag.END, Tag.OPEN, Tag.CLOSE)  # No call goes on past one of these.


class Lexeme(NamedTuple):
    tag: Tag | None  # None for plain text.
    text: str

    @property
    def is_blank(self) -> bool:
        return self.text.isspace()


def joined(lexemes: list[Lexeme]) -> str:
    return "".join(lexeme.text for lexeme in lexemes)


class Lexer:
    """Splits streamed text into lexemes, and holds back only what may be the start of a tag."""

    def __init__(self, form: Format, think_end: str, exact: bool) -> None:
        self.tags, self.whole, self.partial = vocabulary(form, think_end, exact)
        self.first_characters = frozenset(spelling[0] for spelling in self.tags)
        self.longest = max(map(len, self.tags))
        self.held = ""

    def push(self, text: str) -> list[Lexeme]:
        if not self.held and self.first_characters.isdisjoint(text):
            return [Lexeme(None, text)] if text else []
        *pieces, last = self.whole.split(self.held + text)
        partial = self.partial.search(last, max(0, len(last) - self.longest))
        self.held = partial[0] if partial else ""
        pieces.append(last.removesuffix(self.held))
        return [Lexeme(self.tags.get(piece), piece) for piece in pieces if piece]

    def flush(self) -> list[Lexeme]:
        held = self.held
        self.held = ""
        return [Lexeme(None, held)] if held else []


@functools.cache
def vocabulary(form: Format, think_end: str, exact: bool) -> tuple[dict[str, Tag], re.Pattern[str], re.Pattern[str]]:
    """The tags by their spellings, a pattern for any of them, and a pattern for a text that ends inside one."""
    tags = spellings(form)
    if not exact:
        tags |= misspellings(form, tags)
    tags |= {"{": Tag.BRACE, think_end: Tag.THINK_END}
    starts = {spelling[:length] for spelling in tags for length in range(1, len(spelling))}
    whole = re.compile(f"({'|'.join(map(re.escape, tags))})")
    return tags, whole, re.compile(rf"(?:{'|'.join(map(re.escape, sorted(starts)))})\Z")


def spellings(form: Format) -> dict[str, Tag]:
    tags = {form.begin: Tag.BEGIN, form.end: Tag.END, form.open: Tag.OPEN, form.close: Tag.CLOSE}
    tags |= {marker: Tag.SEPARATOR for marker in form.markers if marker in form.head}
    if DSML_TOKEN in form.open:
        tags['">'] = Tag.SEPARATOR
    for pairs in filter(None, (each.pairs for each in form.readable)):
        tags |= {pairs.open: Tag.KEY, pairs.close: Tag.VALUE_END}
        if pairs.is_typed:
            tags |= {pairs.before_text: Tag.VALUE, pairs.before_json: Tag.VALUE}
        else:
            key_end, value = re.findall("<.*?>", pairs.before_text)
            tags |= {key_end: Tag.KEY_END, value: Tag.VALUE}
    tags.pop("", None)
    return tags


def misspellings(form: Format, tags: dict[str, Tag]) -> dict[str, Tag]:
    """What models write in place of the tags that they were trained on."""
    closable = {spelling: tag for spelling, tag in tags.items() if spelling.endswith(">")}
    found = {spelling[:-1] + ending: tag for spelling, tag in closable.items() for ending in ("/>", " />")}
    if form.open == KIMI.open:
        found |= {spelling.replace("calls", "call"): tag for spelling, tag in tags.items()}
    if DSML_TOKEN in form.open:
        found |= spellings(DSML) | spellings(DSML_V4) | spellings(DSML_V4_1)
        for section in ("toolcalls", "function_call"):
            found |= {spelling.replace("function_calls", section): tag for spelling, tag in spellings(DSML).items()}
        found |= {spelling.replace(DSML_TOKEN, "|DSML|"): tag for spelling, tag in tags.items()}
        found['<parameter name="'] = Tag.KEY
    return found
