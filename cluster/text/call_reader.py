"""Separates tool calls from the text around them in a streamed reply. One reader serves every model family."""

import re
from collections import deque
from collections.abc import Callable

from latentserve.cluster.text import heads
from latentserve.cluster.text.arguments.pairs import PairReader
from latentserve.cluster.text.arguments.plain import JsonReader, RawReader
from latentserve.cluster.text.candidate import Candidate
from latentserve.cluster.text.formats import Format
from latentserve.cluster.text.parts import Kind, Part
from latentserve.cluster.text.tags import BOUNDARIES, Lexeme, Lexer, Tag, joined

MAX_WRAPPERS = 2  # Objects around the arguments, one of which has the tool's name.


class CallReader:
    """A state machine over lexemes. The possible start of a call is buffered until it proves to be a call or text.

    With `exact`, a grammar enforces the calls. Only text that begins like that grammar's calls is then read as a call,
    since nothing else was constrained by a schema.
    """

    may_quote_calls = True

    def __init__(self, form: Format, schemas: heads.Schemas, think_end: str, exact: bool) -> None:
        self.form = form
        self.schemas = schemas
        self.exact = exact
        self.pairs = form.readable[-1].pairs
        self.lexer = Lexer(form, think_end, exact)
        self.state: Callable[[Lexeme], None] = self._text
        self.unread: deque[Lexeme] = deque()
        self.parts: list[Part] = []
        self.recent: list[str] = []  # The text since the last tag.
        self.call = Candidate(form, schemas, exact)
        self.earlier_name: str | None = None  # The name in a head that another opening tag interrupted.
        self.name: str | None = None
        self.reader: JsonReader | PairReader | RawReader = JsonReader(exact)
        self.unnamed: list[str] = []  # The arguments, while the name is not known.
        self.wrappers_left = 0  # While above 0, `unnamed` may yet prove to wrap the name and the real arguments.
        self.filler = ""  # The characters that may stand between the arguments and the closing tag.
        self.is_open = False  # Whether the latest call still lacks its closing tag.
        self.follows_call = False
        self.looks_back = not exact  # Whether to search emitted text for a call with no opening tag.
        self.in_think_block = False  # Whether the calls began in a think block, which the model may yet close.

    @property
    def in_call(self) -> bool:
        return self.state == self._arguments and self.name is not None

    @property
    def is_holding(self) -> bool:
        return bool(self.call.lexemes or self.lexer.held)

    def push(self, text: str) -> list[Part]:
        self.unread += self.lexer.push(text)
        self._read()
        return self._take()

    def flush(self, ended: bool) -> list[Part]:
        """`ended` says that the model itself ended the reply."""
        self.unread += self.lexer.flush()
        self._read()
        while self.call.lexemes:
            if self.state == self._arguments:
                self._add_arguments(self.reader.flush(ended))
            elif self.state == self._surplus:
                self._end_surplus(is_closed=False)
            elif not (ended and self._call_without_arguments(None)):
                self._give_up()
            self._read()
        return self._take()

    def _read(self) -> None:
        while self.unread:
            self.state(self.unread.popleft())

    def _take(self) -> list[Part]:
        parts = self.parts
        self.parts = []
        return parts

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self.parts.append(Part(kind, text))

    def _text(self, lexeme: Lexeme) -> None:
        if lexeme.tag in (None, Tag.BRACE):
            self.recent.append(lexeme.text)
            self._emit(Kind.TEXT, lexeme.text)
            return
        recent = "".join(self.recent)
        self.recent = []
        if lexeme.tag in (Tag.BEGIN, Tag.OPEN):
            self._begin_head(lexeme)
        elif lexeme.tag is Tag.END and self.call.in_section:
            self._after_call(lexeme)
        elif lexeme.tag is Tag.THINK_END and self.in_think_block:
            self._emit(Kind.MARKUP, lexeme.text)
        elif not (self.looks_back and self._recover(recent, lexeme)):
            self._emit(Kind.TEXT, lexeme.text)

    def _recover(self, recent: str, lexeme: Lexeme) -> bool:
        """Recovers a call that began, with no opening tag, in text already emitted. Returns whether there was one."""
        # V3.2's separator is `">`, which any HTML has too.
        begins_arguments = lexeme.tag is (Tag.KEY if self.pairs else Tag.SEPARATOR)
        name = heads.name_ending(recent, self.schemas, stands_alone=not begins_arguments)
        if name and (begins_arguments or (lexeme.tag is Tag.CLOSE and not heads.required_of(self.schemas[name]))):
            self._begin_head(lexeme, name)
            return True
        envelope = lexeme.tag is Tag.CLOSE and heads.ENVELOPE.search(recent)
        written = envelope and envelope[1] in self.schemas and heads.parse_object(recent[envelope.start() :])
        if written and (call := heads.unwrap(written, self.schemas)):
            self._whole_call(*call)
            self.state(lexeme)
            return True
        return False

    def _begin_head(self, lexeme: Lexeme, head: str = "") -> None:
        self.state = self._head
        self.call.head = head
        self.earlier_name = None
        self.name = None
        self.state(lexeme)

    def _head(self, lexeme: Lexeme) -> None:
        tag = lexeme.tag
        restarts = tag in (Tag.BEGIN, Tag.OPEN) or (tag is Tag.CLOSE and self.call.has(Tag.BEGIN))
        if tag in (None, Tag.SEPARATOR) or (restarts and not self.call.head.strip()):
            self.call.lexemes.append(lexeme)
            self.call.head = "" if tag in BOUNDARIES else self.call.head + (" " if tag else lexeme.text)
            if self.call.is_too_long_for_head:
                self._give_up()
        elif (
            tag is Tag.KEY_END and self.call.has(Tag.OPEN) and self.call.head.strip() in self.schemas and not self.exact
        ):
            self.call.lexemes.append(lexeme)  # GLM may close the name as it closes a key.
        elif tag is Tag.END and self.call.has(Tag.BEGIN) and not (self.call.head.strip() or self.exact):
            self.call.lexemes.append(lexeme)
            self._end_call(Kind.MARKUP)  # The section is empty.
        elif tag is Tag.OPEN and not (self.exact or self.earlier_name) and self.call.name(lexeme) in self.schemas:
            self.earlier_name = self.call.name(lexeme)
            self.call.lexemes.append(lexeme)
            self.call.head = ""
        elif not (self._call_without_arguments(lexeme) if tag in BOUNDARIES else self._begin_arguments(lexeme)):
            self.unread.appendleft(lexeme)
            self._give_up()

    def _call_without_arguments(self, boundary: Lexeme | None) -> bool:
        name = self.call.name(boundary)
        is_closed = self.call.has(Tag.SEPARATOR) or (boundary and boundary.tag is Tag.CLOSE)
        if not name or heads.is_call_id(name, self.schemas):
            return False
        if not is_closed and (not self.call.has(Tag.OPEN) or heads.required_of(self.schemas[name])):
            return False
        self._whole_call(name, "{}")
        if boundary:
            self.unread.appendleft(boundary)
        return True

    def _begin_arguments(self, lexeme: Lexeme) -> bool:
        name = self.call.name(lexeme)
        lexemes = [lexeme]
        if lexeme.tag is Tag.KEY_END and not self.exact:  # The first key has no opening tag.
            if not (split := heads.name_and_key(f"{self.earlier_name or ''} {self.call.head}", self.schemas)):
                return False
            name, key = split
            lexemes.insert(0, Lexeme(None, key))
        elif lexeme.tag not in (Tag.BRACE, Tag.KEY) or not (name or heads.is_preamble(self.call.head)):
            return False
        elif (
            lexeme.tag is Tag.BRACE and self.call.head.strip() and not self.call.has(Tag.BEGIN, Tag.OPEN, Tag.SEPARATOR)
        ):
            return False  # With no tag at all, this is the text that follows a call.
        if not name and lexeme.tag is Tag.KEY:
            name = self.earlier_name
        elif name and heads.is_call_id(name, self.schemas):
            name = next(iter(self.schemas)) if len(self.schemas) == 1 else None
        if lexeme.tag is Tag.BRACE:
            self.reader = JsonReader(self.exact and name is not None)
        elif self.pairs and (name or not self.exact):
            self.reader = PairReader(self.pairs, self.schemas.get(name or "", {}), self.exact)
        else:
            return False
        self.state = self._arguments
        self.unnamed = []
        self.wrappers_left = MAX_WRAPPERS
        if name:
            self._begin_call(name)
        self.call.lexemes.append(lexeme)
        self._add_arguments("".join(map(self.reader.push, lexemes)))
        return True

    def _begin_call(self, name: str) -> None:
        if self.earlier_name and self.earlier_name != name:  # The earlier head was a call, not a duplicate.
            is_whole = not heads.required_of(self.schemas[self.earlier_name])
            self.parts += [Part(Kind.NAME, self.earlier_name), Part(Kind.ARGUMENTS, "{}" if is_whole else "{")]
        self._emit(Kind.NAME, name)
        self.name = name
        self.earlier_name = None
        is_listed = self.call.head.strip() == "[" or ("]" in self.filler and not self.call.has(Tag.OPEN))
        self.filler = "}" + "`" * ("```" in self.call.head) + ",]" * is_listed
        self.call.in_section |= self.call.has(Tag.BEGIN)

    def _arguments(self, lexeme: Lexeme) -> None:
        if self.name is None and lexeme.tag is Tag.BRACE and self.wrappers_left:
            self.wrappers_left -= 1
            envelope = heads.ENVELOPE.fullmatch("".join(self.unnamed))
            if envelope and self.call.may_call(envelope[1]):
                self._begin_call(envelope[1])
                self.reader = JsonReader(self.exact)
        self.call.lexemes.append(lexeme)
        self._add_arguments(self.reader.push(lexeme))

    def _add_arguments(self, arguments: str) -> None:
        if self.name is None:
            self.unnamed.append(arguments)
        else:
            self._emit(Kind.ARGUMENTS, arguments)
        if self.reader.rest is None:
            return
        self.unread.extendleft(reversed(self.reader.rest))
        written = joined(self.call.lexemes).removesuffix(joined(self.reader.rest))
        self.call.lexemes = [
            *(lexeme._replace(text="") for lexeme in self.call.lexemes if lexeme.tag),
            Lexeme(None, written),
        ]
        if self.name is None:
            self._end_unnamed("".join(self.unnamed))
        else:
            self._end_call(Kind.CALL if self.reader.is_whole else Kind.BROKEN_CALL)

    def _end_unnamed(self, arguments: str) -> None:
        parsed = None if self.exact else heads.parse_object(arguments)
        call = heads.unwrap(parsed, self.schemas) if parsed else None
        is_marked = self.call.has(Tag.BEGIN, Tag.SEPARATOR, Tag.KEY)
        if parsed and call and self.call.may_call(call[0]) and (not is_marked or parsed.keys() & heads.ARGUMENT_KEYS):
            self._whole_call(*call)
        elif parsed is None or not (is_marked or self.call.has(Tag.OPEN)):
            self._give_up()
        elif name := heads.only_tool_taking(parsed, self.schemas):
            self._whole_call(name, arguments)
        elif is_marked:
            self._end_call(Kind.MARKUP)
            self._emit(Kind.NAMELESS, f"{self.call.head.strip()} {arguments}".lstrip())
        else:
            self._give_up()

    def _whole_call(self, name: str, arguments: str) -> None:
        self._begin_call(name)
        self._emit(Kind.ARGUMENTS, arguments)
        self._end_call(Kind.CALL)

    def _end_call(self, kind: Kind) -> None:
        self.parts.append(Part(kind, self.call.take()))
        self.state = self._after_call
        self.follows_call = self.is_open = True

    def _give_up(self) -> None:
        """Emits the buffered lexemes as text, unless they are only stray tags beside a call."""
        if self.state == self._head and self._unreadable_call():
            return
        is_spare = self.follows_call and not self.exact and all(each.tag or each.is_blank for each in self.call.lexemes)
        if self.earlier_name and not heads.required_of(self.schemas[self.earlier_name]) and not self.call.head.strip():
            self._whole_call(self.earlier_name, "{}")
        elif is_spare and self.call.lexemes:
            self._end_call(Kind.MARKUP)
        else:
            self.recent = [lexeme.text for lexeme in self.call.lexemes if not lexeme.tag]
            self._emit(Kind.TEXT, self.call.take())
            self.state = self._text
            self.follows_call = False

    def _unreadable_call(self) -> bool:
        """In a section, a tool's name and the separator make a call, whatever stands in place of its arguments."""
        if self.exact or not (self.call.in_section or self.call.has(Tag.BEGIN)):
            return False
        end = max((at + 1 for at, lexeme in enumerate(self.call.lexemes) if lexeme.tag is Tag.SEPARATOR), default=0)
        name = heads.name_in("".join(" " if tag else text for tag, text in self.call.lexemes[:end]), self.schemas)
        if name is None or name not in self.schemas:
            return False
        self.unread.extendleft(reversed(self.call.lexemes[end:]))
        del self.call.lexemes[end:]
        self._begin_call(name)
        self.reader = PairReader(self.pairs, self.schemas[name], exact=False) if self.pairs else RawReader()
        self.state = self._arguments
        return True

    def _after_call(self, lexeme: Lexeme) -> None:
        tag, text = lexeme
        if tag in (Tag.BEGIN, Tag.OPEN, Tag.KEY, Tag.BRACE):
            self._begin_head(lexeme)
        elif tag:
            self._emit(Kind.MARKUP, text)
            self.is_open = False
            self.call.in_section &= tag is not Tag.END
        elif lexeme.is_blank:
            self._emit(Kind.TEXT, text)
        elif len(text) > 1:
            self.unread.extendleft(Lexeme(None, character) for character in reversed(text))
        elif self.is_open and text in self.filler:
            self._emit(Kind.MARKUP, text)
        elif self.is_open and text in ',"' and not self.exact:
            self.state = self._surplus
            self.call.lexemes = [lexeme]
        else:
            self._begin_head(lexeme)

    def _surplus(self, lexeme: Lexeme) -> None:
        """Buffers JSON that continues after the arguments' braces have balanced."""
        if lexeme.tag in BOUNDARIES:
            self._end_surplus(is_closed=lexeme.tag is Tag.CLOSE)
            self.state(lexeme)
        else:
            self.call.lexemes.append(lexeme)

    def _end_surplus(self, is_closed: bool) -> None:
        surplus = joined(self.call.lexemes)
        keys = set(re.findall(r'"([^"]*)"\s*:', surplus))
        if keys - (heads.CALL_KEYS - heads.properties_of(self.schemas.get(self.name or "", {}))):
            self._emit(Kind.ARGUMENTS, surplus)  # The arguments closed too early, and must not look complete.
        elif not is_closed and surplus.strip(", \n"):
            self._give_up()
            return
        self._end_call(Kind.MARKUP)
