"""Arguments that a model writes as JSON."""

from pydantic_core import from_json

from latentserve.cluster.text.tags import BOUNDARIES, Lexeme, joined


class Quotes:
    """Tracks whether streamed JSON is inside a string."""

    def __init__(self) -> None:
        self.inside = False
        self.escaped = False

    def push(self, character: str) -> None:
        if self.escaped:
            self.escaped = False
        elif character == '"':
            self.inside = not self.inside
        elif character == "\\":
            self.escaped = self.inside


class JsonReader:
    """The arguments end where their braces balance. They are passed on as written, so broken ones stay broken.

    A tag inside a string is only text, unless the string's closing quote is missing. What follows such a tag is held
    until the string has ended as a JSON string can.
    """

    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self.quotes = Quotes()
        self.depth = 0
        self.held: list[Lexeme] = []
        self.rest: list[Lexeme] | None = None  # Once the arguments have ended, what was read past their end.

    @property
    def is_whole(self) -> bool:
        return not self.depth

    def push(self, lexeme: Lexeme) -> str:
        """Returns the next fragment of the arguments' JSON."""
        if lexeme.tag in BOUNDARIES and not self.quotes.inside:
            self.rest = [*self.held, lexeme]
            return ""
        if self.held or (lexeme.tag in BOUNDARIES and not self.exact):
            return self._hold(lexeme)
        return self._read(lexeme.text)

    def flush(self, ended: bool) -> str:
        self.rest = self.held if ended else []
        return "" if ended else joined(self.held)

    def _read(self, text: str) -> str:
        for at, character in enumerate(text):
            self.quotes.push(character)
            if self.quotes.inside:
                continue
            self.depth += (character == "{") - (character == "}")
            if not self.depth or character in "<`\\":  # JSON has none of these outside a string.
                end = at if self.depth else at + 1
                self.rest = [Lexeme(None, text[end:])] if text[end:] else []
                return text[:end]
        return text

    def _hold(self, lexeme: Lexeme) -> str:
        for at, character in enumerate(lexeme.text):
            if self.quotes.inside:
                self.quotes.push(character)
            elif character in ",:]}":
                held = joined(self.held)
                self.held = []
                return held + lexeme.text[:at] + self._read(lexeme.text[at:])
            elif not character.isspace():
                self.rest = [*self.held, lexeme]
                return ""
        self.held.append(lexeme)
        return ""


class RawReader:
    """Reads arguments that do not begin as an object. Models also write the object inside a JSON string."""

    def __init__(self) -> None:
        self.is_whole = False
        self.held: list[Lexeme] = []
        self.rest: list[Lexeme] | None = None

    def push(self, lexeme: Lexeme) -> str:
        if lexeme.tag not in BOUNDARIES:
            self.held.append(lexeme)
            return ""
        arguments = self.flush(ended=True)
        self.rest = [lexeme]
        return arguments

    def flush(self, ended: bool) -> str:
        self.rest = []
        written = joined(self.held).strip()
        try:
            inner = from_json(written)
        except ValueError:
            return written
        self.is_whole = isinstance(inner, str) and inner.lstrip().startswith("{")
        return inner if self.is_whole else written
