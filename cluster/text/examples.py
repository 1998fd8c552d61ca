"""Separates an answer's real tool calls from those that it only shows, as code or in quotation marks."""

from latentserve.cluster.text.code_spans import CodeSpans
from latentserve.cluster.text.parts import WRITTEN, Kind, Part

# ruff: noqa: RUF001
CLOSING_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’", "「": "」"}


class ExampleFilter:
    """Buffers a call inside code. The call is text if the code then closes, and real if the code never does.

    A call right after a quotation mark is buffered too, until the next character shows whether the quotation closes.
    Backticks in a call's own arguments close nothing. White space between calls is dropped.
    """

    def __init__(self) -> None:
        self.code = CodeSpans()
        self.held: list[Part] = []  # The parts to emit if the buffered calls are real.
        self.written: list[str] = []  # The raw text to emit if they are examples.
        self.gap: list[str] | None = None  # White space since the latest call, until text follows.
        self.passed: list[Part] = []
        self.last_characters = "  "  # The last two characters of plain text.
        self.closing_quote = ""  # Set while the held calls follow a quotation mark.

    def push(self, parts: list[Part]) -> list[Part]:
        self.passed = []
        for part in parts:
            if part.kind is Kind.TEXT:
                self._text(part.text)
            else:
                self._markup(part)
        return self.passed

    def flush(self, ended: bool) -> list[Part]:
        """Releases the buffered calls. In a truncated reply they are text, since the code might still have closed."""
        self.passed = []
        self._settle([*self.code.interrupt(), not ended])
        return self.passed

    def _text(self, text: str) -> None:
        if self.held:
            self.written.append(text)
        if self.gap is not None:
            self.gap.append(text)
            if text.isspace():
                return
            text = "".join(self.gap)
            self.gap = None
        (self.held or self.passed).append(Part(Kind.TEXT, text))
        if self.closing_quote:
            self._settle([text.startswith(self.closing_quote)])
        self.last_characters = (self.last_characters + text)[-2:]
        self._settle(self.code.push(text))

    def _markup(self, part: Part) -> None:
        self._settle(self.code.interrupt())
        self.gap = []
        before, last = self.last_characters[0], self.last_characters[1]
        self.last_characters = "  "
        if not self.code.opening and last in CLOSING_QUOTES and (before in " \n(:" or CLOSING_QUOTES[last] != last):
            self.closing_quote = CLOSING_QUOTES[last]
        if not (self.code.opening or self.closing_quote):
            self.passed.append(part)
            return
        self.held.append(part)
        if part.kind in WRITTEN:
            self.written.append(part.text)
        if part.kind is Kind.BROKEN_CALL:  # An example that breaks off may have swallowed the end of its code.
            self._settle(self.code.push(part.text))

    def _settle(self, endings: list[bool]) -> None:
        if endings and self.held:
            is_example = endings[0]
            self.passed += [Part(Kind.TEXT, "".join(self.written))] if is_example else self.held
            self.gap = None if is_example else self.gap
            self.held = []
            self.written = []
            self.closing_quote = ""
