"""From schemas, patterns and tools to one grammar in llguidance's form."""

import functools
import json
from collections.abc import Callable
from typing import Any

import llguidance

from latentserve.cluster.errors import ApiError
from latentserve.cluster.text.formats import Format
from latentserve.cluster.text.reasoning import CLOSE, OPEN, Thinking
from latentserve.cluster.text.tokenizer import Tokenizer

MAX_DEPTH, MAX_BYTES = 64, 1 << 20
# With free white space, a model can pad for ever.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
Part = dict[str, Any]  # One of llguidance's grammars.


def from_schema(schema: dict[str, Any], param: str) -> Part:
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        level = [each for item in level for each in (item.values() if isinstance(item, dict) else item)]
        level = [item for item in level if isinstance(item, dict | list)]
    if level:
        raise ApiError(f"The schema is nested deeper than the limit of {MAX_DEPTH}.", param)
    return {"json_schema": schema | {"x-guidance": SPACING}}


def from_regex(pattern: str) -> Part:
    return {"lark_grammar": json.loads(llguidance.grammar_from("regex", pattern))["grammars"][0]["lark_grammar"]}


def from_choices(choices: list[str]) -> Part:
    return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, choices))}"}


def from_ebnf(text: str, param: str) -> Part:
    try:
        return {"lark_grammar": llguidance.grammar_from("gbnf", text)}
    except Exception as error:  # Its converter raises plain Exception.
        raise ApiError(f"The grammar cannot be read: {str(error)[:300]}", param) from error


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class GrammarWriter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.fault: Callable[[str], str] = functools.lru_cache(256)(self._fault)

    def write(
        self, param: str, answer: Part | None, thinking: Thinking = Thinking.NEVER,
        tools: dict[str, Part] | None = None, form: Format | None = None, single: bool = False,
    ) -> str:  # fmt: skip
        """Any reasoning, and then either `answer` or calls of `tools`. This compiles it, so call it in a thread."""
        if not self.tokenizer.guide:
            raise ApiError("llguidance cannot read this model's tokenizer, so replies cannot be constrained.", param)
        parts = [answer | {"name": "answer"}] if answer else []
        options, rules = ["@answer"] if answer else [], []
        if tools and form:
            parts += [schema | {"name": f"tool{number}"} for number, schema in enumerate(tools.values())]
            calls = [self._call(form, name, f"@tool{number}") for number, name in enumerate(tools)]
            more = "" if single else f"({self._literal(form.between)} call)*"
            options.append(f"{self._literal(form.begin)} call {more} {self._literal(form.end)}")
            rules.append(f"call: {' | '.join(calls)}")
        start = ""
        if thinking != Thinking.NEVER:
            close = self._literal(CLOSE)
            rules.append(f"thought{'[lazy]' * close.startswith(chr(34))}: /(?s:.*)/ {close}")
            start = "thought /\\n{0,2}/"
            start = start if thinking == Thinking.OPENED else f"({self._literal(OPEN)} {start})?"
        lark = "\n".join([f"start: {start} ({' | '.join(options)})", *rules])
        grammar = json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})
        if len(grammar) > MAX_BYTES:
            raise ApiError(f"The schemas or grammar are over the limit of {MAX_BYTES >> 20} MiB.", param)
        if fault := self.fault(grammar):
            raise ApiError(f"{param} cannot be enforced: {' '.join(fault.split())[:500]}", param)
        return grammar

    def _fault(self, grammar: str) -> str:
        assert self.tokenizer.guide
        matcher = llguidance.LLMatcher(self.tokenizer.guide, grammar, log_level=0)
        matcher.compute_bitmask()
        return matcher.get_error()

    def _call(self, form: Format, name: str, arguments: str) -> str:
        head = (form.open + form.head.format(name=name, number="\0")).split("\0")
        return f"{' /[0-9]{1,3}/ '.join(map(self._literal, head))} {arguments} {self._literal(form.tail + form.close)}"

    def _literal(self, text: str) -> str:
        """No text matches a special token, which must be named by its ID."""
        assert self.tokenizer.guide
        tokens, terms = self.tokenizer.encode(text, add_special=False), []
        for token in filter(self.tokenizer.guide.is_special_token, tokens):
            before, _, text = text.partition(self.tokenizer.backend.id_to_token(token))
            terms += [quoted(before)] * bool(before) + [f"<[{token}]>"]
        return " ".join(terms + [quoted(text)] * bool(text))
