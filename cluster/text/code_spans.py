"""Tracks whether streamed Markdown is inside code: between backticks, or in a fenced block."""

import re

PIECES = re.compile(r"`+|~+|\n|[^`~\n]+")
FENCE = 3  # The fewest characters of a fence.


class CodeSpans:
    """Tracks code spans more leniently than CommonMark, since models begin and end fences in the middle of a line."""

    def __init__(self) -> None:
        self.opening = ""  # The backticks or tildes that opened the code.
        self.is_block = False
        self.run = ""  # Backticks or tildes that may yet go on.
        self.line_has_text = False
        self.endings: list[bool] = []

    def push(self, text: str) -> list[bool]:
        """Returns whether each span that ends in this text was closed. A lone backtick's span ends with its line."""
        self.endings = []
        for piece in PIECES.findall(text):
            if self.run and piece[0] != self.run[0]:
                self._end_run(piece[0])
            if piece[0] in "`~":
                self.run += piece
            elif piece == "\n":
                self._end_line()
            elif not piece.isspace():
                self.line_has_text = True
        return self.endings

    def interrupt(self) -> list[bool]:
        """Marks the end of the text or the start of a call. What follows a call counts as the start of a line."""
        self.endings = []
        if self.run:
            self._end_run("\n")
        self.line_has_text = False
        return self.endings

    def _end_run(self, following: str) -> None:
        run = self.run
        self.run = ""
        if not self.opening:
            if run[0] == "`" or (len(run) >= FENCE and not self.line_has_text):
                self.opening = run
        elif self.is_block:
            stands_alone = following in "\r\n" or not (self.line_has_text or following.isalnum())
            if run.startswith(self.opening) and stands_alone:
                self._end_span(is_closed=True)
        elif run == self.opening:
            self._end_span(is_closed=True)
        self.line_has_text = True

    def _end_line(self) -> None:
        self.line_has_text = False
        if len(self.opening) >= FENCE:
            self.is_block = True
        elif self.opening:
            self._end_span(is_closed=False)

    def _end_span(self, is_closed: bool) -> None:
        self.endings.append(is_closed)
        self.opening = ""
        self.is_block = False
