"""Writing a grammar whose markers are special tokens in one vocabulary, and plain text in another.

No text matches a special token, which must be named by its ID. And llguidance's lexer never goes back, so free text
must be one lexeme with the plain marker that ends it. `Lark.sequence` sees to both.
"""

import functools
import json
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass

from latentserve.cluster.text.schemas.conversion import Part
from latentserve.cluster.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Text:
    """A lexeme or part of one, as a Lark expression."""

    expression: str

    def __and__(self, other: "Text") -> "Text":
        return Text(f"({self.expression} & {other.expression})")

    def __or__(self, other: "Text") -> "Text":
        return Text(f"({self.expression} | {other.expression})")

    def __add__(self, other: "Text") -> "Text":
        return Text(f"({self.expression} {other.expression})")

    def __sub__(self, other: "Text") -> "Text":
        return Text(f"({self.expression} & ~{other.expression})")

    def without(self, markers: Iterable[str]) -> "Text":
        return functools.reduce(operator.and_, map(lacking, markers), self)


ANY_TEXT = Text("/(?s:.*)/")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(texts: Iterable[str]) -> Text:
    return Text(f"({' | '.join(map(quoted, texts))})")


def lacking(marker: str) -> Text:
    """Returns a regex for any text without the marker. The marker's first character must not recur in it.

    With a negation, llguidance would try every length that a string may have before it saw that the marker ends it.
    """
    first, *rest = (f"\\x{{{ord(character):x}}}" for character in marker)
    others = f"[^{first}]*"
    departures = ["".join(rest[:place]) + f"(?:[^{first}{own}]{others})?" for place, own in enumerate(rest)]
    return Text(f"/{others}(?:{first}(?:{'|'.join(departures)}))*/")


class Lark:
    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str]) -> None:
        assert tokenizer.guide
        known = {marker: tokenizer.backend.token_to_id(marker) for marker in markers}
        is_special = tokenizer.guide.is_special_token
        self.tokens = {marker: token for marker, token in known.items() if token is not None and is_special(token)}
        self.splitter = re.compile(f"({'|'.join(map(re.escape, self.tokens)) or '(?!)'})")
        self.rules: list[str] = []
        self.names: dict[str, str] = {}  # Keyed by definition, so that nothing is written twice.
        self.parts: list[Part] = []

    def grammar(self, start: str) -> str:
        return json.dumps({"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *self.rules])}, *self.parts]})

    def rule(self, alternatives: Iterable[str], name: str | None = None) -> str:
        """Adds a rule and returns its name. Pass `name` only for a recursive rule."""
        body = "\n| ".join(alternatives)
        if name:
            self.rules.append(f"{name}: {body}")
            return name
        return self._named("r", body)

    def terminal(self, text: Text) -> Text:
        return Text(self._named("T", text.expression))

    def part(self, part: Part) -> str:
        """Embeds a subgrammar, and returns the name that refers to it."""
        key = json.dumps(part)
        if key not in self.names:
            self.names[key] = f"@part{len(self.parts)}"
            self.parts.append(part | {"name": f"part{len(self.parts)}"})
        return self.names[key]

    def sequence(self, *pieces: Text | str) -> str:
        """Returns an expression for the pieces in order. A marker that is a special token is written as its ID."""
        terms = []
        run: list[str] = []
        for piece in pieces:
            if isinstance(piece, Text):
                run.append(piece.expression)
                continue
            for text in filter(None, self.splitter.split(piece)):
                if text in self.tokens:
                    terms += [*self._lexeme(run), f"<[{self.tokens[text]}]>"]
                    run = []
                else:
                    run.append(quoted(text))
        return " ".join([*terms, *self._lexeme(run)])

    def _lexeme(self, run: list[str]) -> list[str]:
        return [self._named("T", " ".join(run))] if run else []

    def _named(self, prefix: str, body: str) -> str:
        """Defines `body` once and returns its name. The case of `prefix` tells Lark a rule from a terminal."""
        key = f"{prefix} {body}"
        if key not in self.names:
            self.names[key] = f"{prefix}{len(self.names)}"
            self.rules.append(f"{self.names[key]}: {body}")
        return self.names[key]
