"""Telling the calls that an answer makes from those that it only shows, as code."""

from latentserve.cluster.text.call_reader import WRITTEN, Kind, Part
from latentserve.cluster.text.code_spans import CodeSpans


class ExampleFilter:
    """A call inside code is held. It is text if the code then closes, and a call if the code never does.

    Backticks in a call's own arguments close nothing. White space between calls is dropped.
    """

    def __init__(self) -> None:
        self.code = CodeSpans()
        self.held: list[Part] = []  # As they will be passed on if the calls are real.
        self.written: list[str] = []  # The same, as the model wrote it.
        self.gap: list[str] | None = None  # White space since the latest call, until text follows.
        self.passed: list[Part] = []

    def push(self, parts: list[Part]) -> list[Part]:
        self.passed = []
        for part in parts:
            if part.kind is Kind.TEXT:
                self._text(part.text)
            else:
                self._markup(part)
        return self.passed

    def flush(self, ended: bool) -> list[Part]:
        """If the reply was cut short, its code might still have closed."""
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
        self._settle(self.code.push(text))

    def _markup(self, part: Part) -> None:
        self._settle(self.code.interrupt())
        self.gap = []
        if not self.code.opening:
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
