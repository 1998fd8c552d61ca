"""The rules for a call whose arguments are keys and bare values, in any order."""

import functools
import math
from collections.abc import Iterator

from latentserve.cluster.errors import ApiError
from latentserve.cluster.text.formats import Format
from latentserve.cluster.text.grammars.calls.shapes import Shape, shapes_of
from latentserve.cluster.text.grammars.calls.strings import containing
from latentserve.cluster.text.grammars.calls.tools import PARAM, Arguments, Input, head_of
from latentserve.cluster.text.grammars.calls.values import ValueRules
from latentserve.cluster.text.grammars.lark import ANY_TEXT, Lark, Text, one_of
from latentserve.cluster.text.grammars.quoting import bare_grammar
from latentserve.cluster.text.schemas.argument_types import AllowedTypes, ArgumentTypes
from latentserve.cluster.text.schemas.conversion import check_size
from latentserve.cluster.text.schemas.graph import Graph, Node
from latentserve.cluster.text.schemas.rewriter import Rewriter
from latentserve.cluster.text.schemas.values import Waive

BITS = 63  # Each bit says whether one key has been written. llguidance counts no more bits of a rule's parameter.
ANY_KEY = Text(r'/[^\s<>"](?:[^\n<>"]{0,126}[^\s<>"])?/')


class PairRules:
    def __init__(self, lark: Lark, form: Format) -> None:
        assert form.pairs
        self.lark = lark
        self.form = form
        self.pairs = form.pairs
        self.optional_tail = one_of(["", form.tail]) if form.tail else ""
        # Ling's instructions show a newline between arguments, and its template writes none.
        self.next_key = lark.sequence(form.pairs.between or self.optional_tail, form.pairs.open)
        self.closing = lark.sequence(form.tail + form.close)
        self.written: dict[str, list[tuple[str | None, bool]]] = {}  # Agents' tools often share a schema.

    def calls(self, name: str, tool: Arguments | Input) -> Iterator[str]:
        """Yields the alternatives for a call to this tool, from just after the opening marker."""
        form = self.form
        head = head_of(form, self.pairs.escaped(name))
        if repr(tool) not in self.written:
            self.written[repr(tool)] = [(self._input(tool), False)] if isinstance(tool, Input) else self._shapes(tool)
        for pairs, may_be_empty in self.written[repr(tool)]:
            if pairs:
                yield f"{self.lark.sequence(*head, self.pairs.open)} {pairs}"
            if may_be_empty:
                yield self.lark.sequence(*head, self.optional_tail, form.close)

    def _input(self, tool: Input) -> str:
        close = self.pairs.close
        if tool.syntax:
            as_text = self.lark.splitter.split(close)[0]
            part = bare_grammar(tool.syntax, tool.definition, PARAM, close, as_text)
            value = f"{self.lark.part(part)} {self.lark.sequence(close.removeprefix(as_text))}"
        else:
            value = ValueRules(self.lark, self.pairs, Graph(), True, lambda _: None).text(ANY_TEXT)
        return f"{self.lark.sequence('input' + self.pairs.before_text)} {value} {self.closing}"

    def _shapes(self, tool: Arguments) -> list[tuple[str | None, bool]]:
        """Returns, for each shape of the arguments, its rule from the first key on, and whether it may be empty."""
        schema = tool.schema | {"type": "object"}
        check_size(schema, PARAM)
        rewriter = Rewriter(schema, PARAM, tool.strict)
        [root] = rewriter.rewrite()["allOf"]
        waive = functools.partial(rewriter.waive, "#")
        values = ValueRules(self.lark, self.pairs, rewriter.graph, tool.strict, waive)
        types = ArgumentTypes(tool.schema)
        rules = []
        for shape in shapes_of(root, rewriter.graph, waive):
            listed = {
                key: pair
                for key, node in shape.properties.items()
                if (pair := self._pair(one_of([self.pairs.escaped(key)]), node, types.of(key), values))
            }
            if listed.keys() >= set(shape.required):
                others = [self._pair(key, node, types.of(None), values) for key, node in other_keys(shape)]
                rules.append(self._in_any_order(shape, listed, list(filter(None, others)), waive))
        if not rules:
            raise ApiError("No arguments fit the schema of one of the tools.", PARAM)
        return rules

    def _pair(self, key: Text, node: Node, allowed: AllowedTypes, values: ValueRules) -> str | None:
        """Returns the rule for one key and its value, or None if no value fits the schema."""
        choices = [f"{self.lark.sequence(key, before)} {value}" for before, value in values.choices(node, allowed)]
        return self.lark.rule(choices) if choices else None

    def _in_any_order(
        self, shape: Shape, listed: dict[str, str], others: list[str], waive: Waive
    ) -> tuple[str | None, bool]:
        required = [listed[key] for key in shape.required]
        optional = [pair for key, pair in listed.items() if key not in shape.required]
        fixed = required[BITS:]  # These come first, in the schema's order.
        once = (required[:BITS] + optional)[:BITS]
        repeatable = optional[len(once) - len(required[:BITS]) :] + others
        may_be_empty = not required and not shape.fewest
        may_end = [f"is_ones([0:{len(required[:BITS])}])"] if required else []
        most = len(once)
        if shape.fewest > max(1, len(required)) or shape.most < (math.inf if others else len(listed)):
            if fixed or not once or len(once) < shape.fewest:
                waive("minProperties" if shape.fewest else "maxProperties")
            else:  # Only keys with a bit can be counted.
                repeatable = []
                most = int(min(most, shape.most))
                may_end.append(f"bit_count_ge([0:{len(once)}], {shape.fewest})")
        if not repeatable and not most:
            return None, may_be_empty
        name = f"pairs{len(self.lark.rules)}"
        choices = [f"{pair} after_{name}::set_bit({bit}) %if bit_clear({bit})" for bit, pair in enumerate(once)]
        self.lark.rule(choices + [f"{pair} after_{name}::_" for pair in repeatable], f"{name}::_")
        may_go_on = [] if repeatable else [f"bit_count_lt([0:{len(once)}], {most})"]
        after = [f"{self.next_key} {name}::_{condition(may_go_on)}", f"{self.closing}{condition(may_end)}"]
        self.lark.rule(after, f"after_{name}::_")
        return " ".join([*(f"{pair} {self.next_key}" for pair in fixed), f"{name}::0x0"]), may_be_empty


def other_keys(shape: Shape) -> Iterator[tuple[Text, Node]]:
    unlisted = ANY_KEY - one_of(shape.properties) if shape.properties else ANY_KEY
    for pattern, node in shape.patterns.items():
        yield unlisted & containing(pattern), node
        unlisted -= containing(pattern)
    yield unlisted, shape.rest


def condition(parts: list[str]) -> str:
    return " %if " + functools.reduce(lambda one, other: f"and({one}, {other})", parts) if parts else ""
