"""Arguments that a model writes as keys and bare values: GLM's, and DeepSeek's DSML."""

import json
from collections import deque
from collections.abc import Callable

from latentserve.cluster.text.arguments.bare import BareValue
from latentserve.cluster.text.formats import Pairs
from latentserve.cluster.text.heads import properties_of, required_of
from latentserve.cluster.text.schemas.argument_types import ALL, AllowedTypes, ArgumentTypes
from latentserve.cluster.text.tags import BOUNDARIES, Lexeme, Tag, joined

MAX_KEY = 1024  # Characters.
AFTER_KEY = (Tag.KEY_END, Tag.VALUE, Tag.SEPARATOR)
STRING = AllowedTypes(frozenset({"string"}))
NOT_STRING = AllowedTypes(ALL - {"string"})


class PairReader:
    """Converts key-value arguments to JSON, despite missing or doubled tags. A lost argument leaves the JSON open.

    Values are not escaped, so after a tag that may end a value, text is buffered until it shows whether the tag did.
    """

    def __init__(self, pairs: Pairs, schema: dict, exact: bool) -> None:
        self.pairs = pairs
        self.exact = exact
        self.listed = properties_of(schema)
        self.required = required_of(schema)
        self.types = ArgumentTypes(schema)
        self.state: Callable[[Lexeme], None] = self._key
        self.unread: deque[Lexeme] = deque()
        self.rest: list[Lexeme] | None = None  # Once the arguments have ended, what was read past their end.
        self.written = "{"
        self.seen: set[str] = set()
        self.expected: set[str] = set()  # Keys that, if they never come, were probably taken for part of a value.
        self.has_loss = False
        self.follows_value = False  # Whether the next tag is the one that ended a value.
        self.is_whole = False
        self.held: list[Lexeme] = []
        self.word = ""  # The text since the last tag, as far as it could be a key.
        self.key = ""
        self.unclosed = ""  # Text that a wrong tag ended. It was a key if a value comes next, and is lost otherwise.
        self.value = BareValue(AllowedTypes())
        self.is_empty = True
        self.pending = ""  # A newline or a wrong tag. It is dropped if the value ends there, without its own tag.
        self.has_text = False  # Whether `held` has more than closing tags and white space.
        self.has_call = False  # Whether `held` has the start of another call.

    def push(self, lexeme: Lexeme) -> str:
        """Returns the next fragment of the arguments' JSON."""
        self.unread.append(lexeme)
        return self._read()

    def flush(self, ended: bool) -> str:
        """If the model `ended` the reply, the call is complete without its last tag. A truncated call stays open."""
        written = ""
        if self.state == self._after_tag and self.held[0].tag is not Tag.KEY and (ended or not self.has_text):
            self._end_value()
            written = self._read()
        if self.rest is None:
            if self.state in (self._value, self._after_tag):
                self._add(self.pending + joined(self.held))
                self.held = []
            self._end(self.state == self._key and ended)
        return written + self._read()

    def _read(self) -> str:
        while self.unread and self.rest is None:
            self.state(self.unread.popleft())
        written = self.written
        self.written = ""
        return written

    def _end(self, is_closed: bool) -> None:
        has_key = any(lexeme.tag is Tag.KEY for lexeme in self.held)
        self.is_whole = is_closed and not (has_key or self.has_loss or self.unclosed) and self.expected <= self.seen
        self.written += "}" if self.is_whole else ""
        self.rest = [*([] if has_key and is_closed else self.held), *self.unread]

    def _key(self, lexeme: Lexeme) -> None:
        if lexeme.tag in BOUNDARIES:
            self.has_loss |= lexeme.tag is Tag.CLOSE and bool(self.word.strip())
            self.unread.appendleft(lexeme)
            self._end(True)
        elif lexeme.tag in AFTER_KEY:
            self.key = self._as_key(self.word) or self.unclosed
            self.has_loss |= self.unclosed not in ("", self.key)
            self.unclosed = ""
            self._enter(self._before_value)
            self.state(lexeme)
        elif lexeme.tag in (Tag.KEY, Tag.VALUE_END):
            if any(map(str.isalnum, self.word)):
                self.has_loss |= bool(self.unclosed)
                self.unclosed = self._as_key(self.word)
            if lexeme.tag is Tag.VALUE_END and not self.follows_value:
                self.expected |= self.required  # The tag was doubled, or it closed a value that had no key.
            self.follows_value = False
            self._enter(self._key)
            self.held = [lexeme] if lexeme.tag is Tag.KEY else []
        else:
            self.held.append(lexeme)
            self.word += lexeme.text
            if len(self.word) > MAX_KEY:
                self._end(False)

    def _before_value(self, lexeme: Lexeme) -> None:
        if lexeme.is_blank:
            self.word += lexeme.text
        elif lexeme.tag in (Tag.VALUE, Tag.SEPARATOR):
            self._begin_value(lexeme.text)
        elif lexeme.tag is Tag.KEY or lexeme.tag in BOUNDARIES:
            self.expected.add(self.key)
            self._enter(self._key)
            self.state(lexeme)
        elif lexeme.tag is not Tag.KEY_END:  # The value has no opening tag.
            space = self.word
            self._begin_value("")
            text = (space + ("" if lexeme.tag else lexeme.text)).removeprefix("\n")
            self.unread.extendleft(each for each in (lexeme if lexeme.tag else None, Lexeme(None, text)) if each)

    def _begin_value(self, tag: str) -> None:
        self.written += f"{', ' if self.seen else ''}{json.dumps(self.key, ensure_ascii=False)}: "
        self.seen.add(self.key)
        if self.pairs.is_typed and "string=" in tag:
            self.value = BareValue(STRING if "true" in tag else NOT_STRING)
        else:
            self.value = BareValue(self.types.of(self.key))
        self.is_empty = True
        self._enter(self._value)

    def _value(self, lexeme: Lexeme) -> None:
        if lexeme.tag is Tag.VALUE and self.is_empty and not (self.exact or self.pairs.is_typed):
            return
        if lexeme.tag is Tag.VALUE and lexeme.text.endswith("/>") and not self.pairs.is_typed:
            lexeme = lexeme._replace(tag=Tag.VALUE_END)
        is_suspect = not self.exact and (lexeme.tag is Tag.CLOSE or lexeme.text == self.pairs.open)
        if (lexeme.tag is Tag.VALUE_END or is_suspect) and not self.value.is_quoted:
            self._enter(self._after_tag)
            self.held = [lexeme]
            self.has_text = lexeme.tag is not Tag.VALUE_END
            return
        text = self.pending + lexeme.text
        if self.pairs.between:
            self.pending = self.pairs.between if text.endswith(self.pairs.between) else ""
        elif self.pending and lexeme.is_blank and len(text) < MAX_KEY:
            self.pending = text
        else:
            self.pending = lexeme.text if lexeme.tag in AFTER_KEY else ""
        self._add(text.removesuffix(self.pending))

    def _after_tag(self, lexeme: Lexeme) -> None:
        tag = lexeme.tag
        first = self.held[0].tag
        key = self._as_key(self.word) if tag in AFTER_KEY else ""
        is_next_key = key not in self.seen and (key in self.listed if self.listed else key.isidentifier())
        follows_value = not self.has_text and (tag is Tag.KEY or tag in BOUNDARIES)
        if follows_value or is_next_key or (self.has_call and tag is Tag.KEY and first is not Tag.KEY):
            self.unread.appendleft(lexeme)
            self._end_value()
        elif first is Tag.KEY and key and key == self.key and self.is_empty:  # The key was written twice.
            self.pending = ""
            self._enter(self._value)
        elif self.has_text and (tag is Tag.VALUE_END or (first is Tag.KEY and tag in (Tag.KEY, Tag.CLOSE))):
            self._keep_in_value()
            self.state(lexeme)
        else:
            self.held.append(lexeme)
            self.word = "" if tag else (self.word + lexeme.text)[:MAX_KEY]
            self.has_text |= not (lexeme.is_blank or tag is Tag.VALUE_END)
            self.has_call |= tag is Tag.OPEN

    def _keep_in_value(self) -> None:
        text = joined(self.held)
        if self.held[0].tag is Tag.VALUE_END:
            begins_line = self.pairs.between and text.startswith(self.pairs.close + self.pairs.between)
            self.expected |= self.required | (self.listed if begins_line else set())
        self._add(self.pending + text)
        self.pending = ""
        self._enter(self._value)

    def _end_value(self) -> None:
        """Ends the value at the first held tag, and queues the held lexemes to be read again."""
        if self.held[0].tag is Tag.VALUE_END:
            self._add(self.pending)
        self.pending = ""
        self.written += self.value.close()
        self.follows_value = True
        self.unread.extendleft(reversed(self.held))
        self._enter(self._key)

    def _add(self, text: str) -> None:
        if text:
            self.written += self.value.push(text)
            self.is_empty = False

    def _as_key(self, word: str) -> str:
        return word if word in self.listed else word.strip()

    def _enter(self, state: Callable[[Lexeme], None]) -> None:
        self.state = state
        self.held = []
        self.word = ""
        self.has_call = False
