"""The rules for one bare value. Whatever they let through, the parser reads as a value that fits the schema."""

import functools
import operator

from latentserve.cluster.text.formats import Pairs
from latentserve.cluster.text.grammars.calls.shapes import alternatives
from latentserve.cluster.text.grammars.calls.strings import regex, string_text
from latentserve.cluster.text.grammars.lark import ANY_TEXT, Lark, Text, lacking, one_of
from latentserve.cluster.text.schemas.argument_types import AllowedTypes
from latentserve.cluster.text.schemas.conversion import as_part
from latentserve.cluster.text.schemas.graph import Graph, Node, children
from latentserve.cluster.text.schemas.rewriter import DEFINITIONS
from latentserve.cluster.text.schemas.values import Keywords, Waive

INTEGER = "-?(?:0|[1-9][0-9]*)"
LOOKS_LIKE = {
    "null": "null",
    "boolean": "true|false",
    "integer": INTEGER,
    "number": rf"{INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
    # The lexer must choose between text and JSON at the first character.
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}
NUMBER_LIMITS = {"enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
LIMITS = {"null": set(), "boolean": {"enum"}, "integer": NUMBER_LIMITS, "number": NUMBER_LIMITS}


class ValueRules:
    """Each rule goes from the end of a key to the end of its value's closing marker."""

    def __init__(self, lark: Lark, pairs: Pairs, graph: Graph, strict: bool, waive: Waive) -> None:
        self.lark = lark
        self.pairs = pairs
        self.graph = graph
        self.strict = strict
        self.waive = waive
        self.lacks_close = lark.terminal(lacking(pairs.close))

    def choices(self, node: Node, allowed: AllowedTypes) -> list[tuple[str, str]]:
        """Returns, for each way to write the value, the text between the key and the value, and the value's rule."""
        pairs = self.pairs
        if node is True and not pairs.is_typed:
            return [(pairs.before_text, self.text(ANY_TEXT))]
        strings = alternatives(node, "string", self.graph, self.waive)
        texts = list(map(string_text, strings))
        kinds = self.graph.types(node) - {"string"}
        if not pairs.is_typed and "string" in allowed.kinds:
            kinds &= allowed.json_kinds
            texts = self._told_from_json(texts, allowed)
        if not pairs.is_typed and texts:
            # As JSON, these would have lexemes of their own, which lose to the longer one for text.
            free = [kind for kind in sorted(kinds - {"array", "object"}) if self._allows_any(node, kind)]
            kinds -= set(free)
            texts += [regex(LOOKS_LIKE[kind]) for kind in free]
        choices = []
        if texts:
            choices.append((pairs.before_text, self.text(functools.reduce(operator.or_, texts))))
        for before in sorted(set(map(pairs.before, kinds))):
            alike = {kind for kind in kinds if pairs.before(kind) == before}
            part = self.lark.part(as_part(self._standing_alone(node, alike), self.strict))
            choices.append((before, f"{part} {self.lark.sequence(pairs.close)}"))
        return choices

    def text(self, text: Text) -> str:
        unclosed = self.lark.terminal(text & self.lacks_close)
        closed = self.lark.sequence(unclosed, self.pairs.close)
        tokens = [marker for marker in self.lark.tokens if marker not in self.pairs.close]
        if text != ANY_TEXT or not tokens or self.pairs.close not in self.lark.tokens:
            return closed
        # Free text may hold other markers, which the tokenizer makes special tokens of.
        any_token = " | ".join(map(self.lark.sequence, tokens))
        return self.lark.rule([f"({unclosed.expression} ({any_token}))* {closed}"])

    def _told_from_json(self, texts: list[Text], allowed: AllowedTypes) -> list[Text]:
        if not allowed.json_kinds:
            return texts
        taken = regex("|".join(LOOKS_LIKE[kind] for kind in sorted(allowed.json_kinds)))
        if allowed.texts:
            taken -= one_of(sorted(allowed.texts))
        return [text - taken for text in texts]

    def _allows_any(self, node: Node, kind: str) -> bool:
        limits = LIMITS[kind]
        choices = alternatives(node, kind, self.graph, self.waive)
        return any(all(limits.isdisjoint(part) for part in parts) for parts in choices)

    def _standing_alone(self, node: Node, kinds: set[str]) -> Keywords:
        """Returns the node as a standalone schema, limited to `kinds`, with the definitions that it refers to."""
        definitions: dict[str, Node] = {}
        pending = [node]
        for each in pending:
            if not isinstance(each, dict) or each.get("$ref", "").removeprefix(DEFINITIONS) in definitions:
                continue
            if "$ref" in each:
                definitions[each["$ref"].removeprefix(DEFINITIONS)] = self.graph.definitions[each["$ref"]]
            pending += [*self.graph.operands(each), *children(each).values()]
        is_narrower = kinds != self.graph.types(node)
        return {"allOf": [node, {"type": sorted(kinds)}] if is_narrower else [node], "$defs": definitions}
