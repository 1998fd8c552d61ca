"""The rules for free text that may mention the markers: reasoning, and an answer that quotes them.

Such text becomes an enforced call only once it has spelled one of `Format.openings`, which include a tool's name.
llguidance's lexer never backtracks, so the text is split into lexemes at the same markers as a call is.
"""

from typing import NamedTuple

from latentserve.cluster.text.grammars.calls.tools import Calls
from latentserve.cluster.text.grammars.lark import ANY_TEXT, Lark, Text, one_of
from latentserve.cluster.text.tags import Tag, spellings

GAP = one_of(["", " ", "\n"])
WORDS = Text(r"/[ \n]*[^ \t\r\n<}`](?s:.*)/")


class Ways(NamedTuple):
    """How one kind of free text can end."""

    exits: list[tuple[str, str]]  # A marker, and the rule that follows it.
    may_end: bool


class MentionRules:
    def __init__(self, lark: Lark, calls: Calls, section: str) -> None:
        """`section` is the rule for calls, from just after the first call's opening marker."""
        self.lark = lark
        self.form = form = calls.format
        self.section = section
        self.ways: dict[str, Ways] = {}
        # An opening is the first marker, then each step's text and marker, and then a name with what surrounds it.
        self.steps = [(form.padding, form.open)] if form.begin else []
        before, endings = form.around_name
        *leading, before = lark.splitter.split(before)
        self.steps += zip(leading[::2], leading[1::2], strict=True)
        lead = GAP + one_of([before.lstrip()]) if before[:1].isspace() else one_of([before])
        self.name = lead + one_of(calls.tools) + (GAP if form.pairs and not before else one_of([""]))
        self.endings = endings
        tags = (marker for marker, tag in spellings(form).items() if tag is not Tag.BEGIN)
        with_tokens = [marker for marker in (*tags, *lark.tokens) if lark.splitter.search(marker)]
        self.others = [marker for marker in dict.fromkeys(with_tokens) if marker not in form.first_marker]
        if form.begin and form.open not in self.others:
            self.others.append(form.open)

    def write(self, name: str, exits: list[tuple[str, str]], may_end: bool) -> None:
        """Write the rule of that name, and one for each stage of an opening."""
        self.ways[name] = Ways(exits, may_end)
        self.lark.rule(self._going_on(name, self._text(name)), name)
        after_calls = name
        if not may_end:  # Calls may end the reply even so. If words follow them, they were only a draft.
            after_calls = self.lark.rule(self._going_on(name, self.lark.terminal(self._text(name) & WORDS))) + "?"
        for stage in range(len(self.steps) + 1):
            alternatives = self._stage(name, stage, self._text(name))
            if stage == bool(self.form.begin):
                alternatives.append(f"{self.section} {after_calls}")
            self.lark.rule(alternatives, f"{name}_{stage}")

    def from_text(self, name: str, text: Text) -> list[str]:
        """Returns the alternatives that enter the rule `name` by any marker that follows `text`."""
        return self._going_on(name, text, may_end=False)

    def after_marker(self, name: str, start: Text) -> list[str]:
        """Returns the alternatives that continue after the first marker with text that matches `start`."""
        return self._stage(name, 0, self.lark.terminal(self._text(name) & start), is_step=False)

    def _text(self, name: str) -> Text:
        markers = [self.form.first_marker, self.form.open, *(marker for marker, _ in self.ways[name].exits)]
        return self.lark.terminal(ANY_TEXT.without(dict.fromkeys(markers)))

    def _stage(self, name: str, stage: int, text: Text, is_step: bool = True) -> list[str]:
        lark = self.lark
        if stage < len(self.steps):
            between, marker = self.steps[stage]
            onward = [f"{lark.sequence(between + marker)} {name}_{stage + 1}"] if is_step else []
            return onward + self._going_on(name, text, {marker: lark.terminal(text - one_of([between]))})
        no_call = lark.terminal(text - (self.name + one_of(self.endings) + ANY_TEXT))
        return self._going_on(name, no_call, dict.fromkeys(self.endings, lark.terminal(no_call - self.name)))

    def _going_on(
        self, name: str, text: Text, before: dict[str, Text] | None = None, may_end: bool = True
    ) -> list[str]:
        """Returns an alternative for each marker that may follow `text`. `before` narrows the text for some markers."""
        ways = self.ways[name]
        onward = dict.fromkeys(self.others, name) | {self.form.first_marker: f"{name}_0"} | dict(ways.exits)
        texts = before or {}
        alternatives = [f"{self.lark.sequence(texts.get(each, text), each)} {rule}" for each, rule in onward.items()]
        return [*alternatives, text.expression] if may_end and ways.may_end else alternatives
