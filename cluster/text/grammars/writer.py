"""From schemas, patterns and tools to one grammar in llguidance's form."""

import json
from collections.abc import Set
from typing import NamedTuple

import llguidance

from latentserve.cluster.errors import ApiError
from latentserve.cluster.text import custom_input
from latentserve.cluster.text.formats import Format
from latentserve.cluster.text.grammars.check import GrammarChecker
from latentserve.cluster.text.reasoning import CLOSE, OPEN, Thinking
from latentserve.cluster.text.schemas.conversion import MAX_BYTES, TOO_LARGE, Part
from latentserve.cluster.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"


def from_regex(pattern: str) -> Part:
    return {"lark_grammar": json.loads(llguidance.grammar_from("regex", pattern))["grammars"][0]["lark_grammar"]}


def from_choices(choices: list[str], param: str) -> Part:
    if sum(map(len, choices)) + len(choices) * len('"" | ') > MAX_BYTES:
        raise ApiError(TOO_LARGE, param)
    return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, choices))}"}


def from_ebnf(text: str, param: str) -> Part:
    try:
        return {"lark_grammar": llguidance.grammar_from("gbnf", text)}
    except Exception as error:  # Its converter raises plain Exception.
        raise ApiError(f"The grammar cannot be read: {str(error)[:300]}", param) from error


def without_calls(form: Format) -> Part:
    """Any text but the marker that begins calls."""
    marker = quoted(form.begin or form.open)
    return {"lark_grammar": f"start: TEXT\nTEXT: {ANY_TEXT} & ~({ANY_TEXT} {marker} {ANY_TEXT})"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Calls(NamedTuple):
    """The tool calls that a reply may hold."""

    format: Format
    arguments: dict[str, Part]  # By the tool's name.
    custom: Set[str]  # Of these, the part is their input alone.
    single: bool
    amid_text: bool  # Whether the reply is free text, with calls or without.


class GrammarWriter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.checker = GrammarChecker(tokenizer.file)

    def write(
        self, param: str, answer: Part | None, thinking: Thinking = Thinking.NEVER, calls: Calls | None = None
    ) -> str:
        """Any reasoning, and then either `answer` or `calls`. This compiles it, so call it in a thread."""
        if not self.tokenizer.guide:
            raise ApiError("llguidance cannot read this model's tokenizer, so replies cannot be constrained.", param)
        parts = []
        alternatives = []
        rules = [self._text_until("thought", CLOSE)] if thinking != Thinking.NEVER else []
        if answer:
            parts.append(answer | {"name": "answer"})
            alternatives.append("@answer")
        if calls:
            parts += [part | {"name": f"tool{number}"} for number, part in enumerate(calls.arguments.values())]
            rules += self._call_rules(calls)
            alternatives.append("calls")
        start = f"start: {self._reasoning(thinking)} ({' | '.join(alternatives)})"
        grammar = json.dumps({"grammars": [{"lark_grammar": "\n".join([start, *rules])}, *parts]})
        self._check(grammar, param)
        return grammar

    def _check(self, grammar: str, param: str) -> None:
        if len(grammar) > MAX_BYTES:
            raise ApiError(TOO_LARGE, param)
        if fault := self.checker.fault_of(grammar):
            raise ApiError(f"{param} cannot be enforced: {fault}", param)

    def _reasoning(self, thinking: Thinking) -> str:
        if thinking == Thinking.NEVER:
            return ""
        thought = "thought /\\n{0,2}/"
        return thought if thinking == Thinking.OPENED else f"({self._literal(OPEN)} {thought})?"

    def _text_until(self, name: str, marker: str) -> str:
        """A rule for any text, and then the marker."""
        literal = self._literal(marker)
        is_text = literal.startswith('"')  # Unlike a special token, it could be part of the text.
        return f"{name}{'[lazy]' if is_text else ''}: {ANY_TEXT} {literal}"

    def _call_rules(self, calls: Calls) -> list[str]:
        form = calls.format
        opening = self._literal(form.open)
        each = [self._call(calls, name, f"@tool{number}") for number, name in enumerate(calls.arguments)]
        call = f"call: {' | '.join(each)}"
        more = "" if calls.single else f"({self._literal(form.between + form.open)} call)*"
        section = f"{opening} call {more} {self._literal(form.end)}"
        if not calls.amid_text:
            return [f"calls: {self._literal(form.begin)} {section}", call]
        after_marker = section if form.begin else "call"
        lead = self._text_until("lead", form.begin or form.open)
        return [f"calls: (lead {after_marker})* {ANY_TEXT}", lead, call]

    def _call(self, calls: Calls, name: str, arguments: str) -> str:
        """All that follows its opening marker."""
        form = calls.format
        before, after = (custom_input.BEFORE, custom_input.AFTER) if name in calls.custom else ("", "")
        around_number = (form.head.format(name=name, number="\0") + before).split("\0")
        head = " /[0-9]{1,3}/ ".join(map(self._literal, around_number))
        return f"{head} {arguments} {self._literal(after + form.tail + form.close)}"

    def _literal(self, text: str) -> str:
        """No text matches a special token, which must be named by its ID."""
        assert self.tokenizer.guide
        tokens = self.tokenizer.encode(text, add_special=False)
        terms = []
        for token in filter(self.tokenizer.guide.is_special_token, tokens):
            before, _, text = text.partition(self.tokenizer.backend.id_to_token(token))
            if before:
                terms.append(quoted(before))
            terms.append(f"<[{token}]>")
        if text:
            terms.append(quoted(text))
        return " ".join(terms)
