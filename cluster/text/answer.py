"""An answer's content and its tool calls, as they arrive, up to the first stop string."""

import secrets
from collections.abc import Sequence, Set

from latentserve.cluster.text.call_reader import CallReader
from latentserve.cluster.text.calls import Call, merge
from latentserve.cluster.text.custom_input import InputReader
from latentserve.cluster.text.examples import ExampleFilter
from latentserve.cluster.text.markers import Scanner
from latentserve.cluster.text.parts import WRITTEN, Kind, Part
from latentserve.cluster.text.xtml_reply import ResponseReader

Reader = CallReader | ResponseReader


class AnswerParser:
    """A stop string is looked for in the content alone, unless it is itself a marker that begins or ends calls.

    White space is content, except where it only sets calls apart from the text before them.
    """

    def __init__(
        self, stops: Sequence[str], keep_stop: bool, reader: Reader | None, single: bool, custom: Set[str]
    ) -> None:
        """Without `reader` there are no calls. `custom` names the tools that take free text."""
        self.stops = Scanner(stops)
        self.keep_stop = keep_stop
        self.reader = reader
        self.single = single
        self.custom = custom
        self.examples = ExampleFilter()
        self.input_reader: InputReader | None = None  # Set if the latest call is to a custom tool.
        self.early: list[Part] = []  # The parts of a call that began in the prompt.
        self.skip = 0  # Characters of the prompt that are still to come out of the reader.
        self.may_stop = True
        self.stop: str | None = None
        self.done = False
        self.count = 0
        self.has_content = False
        self.space: list[str] = []
        self.content: list[str] = []
        self.calls: list[Call] = []

    def continue_from(self, prefix: str) -> None:
        """Resumes an answer that began in the prompt, perhaps inside code or a call. `prefix` is not sent again."""
        if not self.reader:
            return
        self.has_content = True
        parts = [Part(Kind.TEXT, prefix)] if self.reader.exact else self.reader.push(prefix)
        written = [at for at, part in enumerate(parts) if part.kind in WRITTEN]
        self.examples.push([part for part in parts if part.kind is Kind.TEXT])
        self.early = parts[written[-1] + 1 :] if written else parts
        self.skip = len(prefix) - sum(len(parts[at].text) for at in written)

    def expect_think_end(self) -> None:
        """The answer begins inside a think block, so the tag that closes the block is not content."""
        assert self.reader
        self.reader.in_think_block = True

    def push(self, text: str, may_stop: bool) -> tuple[str, list[Call]]:
        """Returns the new content and the new tool call deltas."""
        self.may_stop = may_stop
        if self.reader:
            self._read(self._without_examples(self.reader.push(text)))
        else:
            self._text(text)
        return self._take()

    def flush(self, ended: bool) -> tuple[str, list[Call]]:
        """`ended` says that the model itself ended the reply."""
        if self.reader:
            self._read(self._without_examples(self.reader.flush(ended)))
            self._read(self.examples.flush(ended))
        self._add_content(self.stops.flush())
        if not self.count:
            self.content += self.space
        return self._take()

    def _take(self) -> tuple[str, list[Call]]:
        taken = "".join(self.content), self.calls
        self.content = []
        self.calls = []
        return taken

    def _without_examples(self, parts: list[Part]) -> list[Part]:
        assert self.reader
        return self.examples.push(self._past_prefix(parts)) if self.reader.may_quote_calls else parts

    def _past_prefix(self, parts: list[Part]) -> list[Part]:
        if not (self.skip or self.early):
            return parts
        kept = self.early
        self.early = []
        for kind, text in parts:
            skipped = min(self.skip, len(text)) if kind in WRITTEN else 0
            self.skip -= skipped
            if skipped < len(text):
                kept.append(Part(kind, text[skipped:]))
        return kept

    def _read(self, parts: list[Part]) -> None:
        for kind, text in parts:
            if kind is Kind.MARKUP:
                self._markers(text)
            if self.single and self.count and kind in (Kind.TEXT, Kind.MARKUP, Kind.NAME, Kind.NAMELESS):
                self.done = True
            if self.done:
                return
            if kind is Kind.NAME:
                self._begin_call(text)
            elif kind is Kind.ARGUMENTS and self.count:
                self._add_piece(text)
            elif kind in (Kind.TEXT, Kind.NAMELESS):
                self._text(text)

    def _text(self, text: str) -> None:
        if self.may_stop:
            text, self.stop, _ = self.stops.push(text)
        if self.stop:
            self.done = True
            text += self.stop if self.keep_stop else ""
        self._add_content(text)

    def _markers(self, *markers: str) -> None:
        if self.may_stop and not self.done:
            self.stop = next((stop for stop in self.stops.markers if len(stop) > 1 and stop.strip() in markers), None)
            self.done = self.stop is not None

    def _add_content(self, text: str) -> None:
        trimmed = text.rstrip() if self.reader else text
        if trimmed:
            start = "".join(self.space) + trimmed
            self.content.append(start.lstrip() if self.count and not self.has_content else start)
            self.has_content = True
            self.space = []
        if len(trimmed) < len(text):
            self.space.append(text[len(trimmed) :])

    def _begin_call(self, name: str) -> None:
        assert self.reader
        self._add_content(self.stops.flush())
        self._markers(self.reader.form.first_marker, self.reader.form.open)
        if not self.done:
            self.count += 1
            self.input_reader = InputReader() if name in self.custom else None
            self._add_piece("", f"call_{secrets.token_hex(12)}", name)

    def _add_piece(self, arguments: str, call_id: str | None = None, name: str | None = None) -> None:
        text = self.input_reader.push(arguments) if self.input_reader else arguments
        merge(self.calls, [Call(self.count - 1, text, call_id, name, custom=bool(self.input_reader))])
