"""Analyses a rewritten schema: which types a node allows, which nodes are disjoint, and where references lead.

A node is a bool, a lone `$ref`, `anyOf` or `allOf`, or a dict of other keywords.
"""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from latentserve.cluster.text.schemas.values import TYPES, Keywords

Node = Any
MAX_STEPS = 500_000  # The budget for one schema. Past it, or past MAX_DEPTH, every analysis is conservative.
MAX_DEPTH = 40
RANGES = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
}
PYTHON_TYPES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


class Graph:
    def __init__(self) -> None:
        self.definitions: dict[str, Node] = {}  # The keys are `$ref` values.
        self.referrers: dict[str, set[str]] = defaultdict(set)  # For each definition, those that refer to it.
        self.steps = 0

    def is_over_budget(self, depth: int = 0) -> bool:
        self.steps += 1
        return depth > MAX_DEPTH or self.steps > MAX_STEPS

    def are_disjoint(self, nodes: list[Node]) -> bool:
        """Whether it can be proved that no value fits two of the nodes."""
        tags = [self._tags(node) for node in nodes]
        if all(tags) and len({key for each in tags for key, _ in each}) == 1:  # This avoids comparing all pairs.
            listed = [tag for each in tags for tag in each]
            if len(set(listed)) == len(listed):
                return True
        return all(self._disjoint(*pair, 0) for pair in itertools.combinations(nodes, 2))

    def _tags(self, node: Node) -> set[tuple[str | None, str]]:
        """The values of the node's `enum`, or else of its first required property that has an `enum`."""
        node = self._followed(node)
        if not isinstance(node, dict):
            return set()
        places: list[tuple[str | None, Node]] = [(None, node)]
        if node.get("type") == ["object"]:
            places += [(key, self._followed(property_of(node, key))) for key in node.get("required", [])]
        for key, place in places:
            if isinstance(place, dict) and "enum" in place:
                return {(key, canonical(value)) for value in place["enum"]}
        return set()

    def _followed(self, node: Node) -> Node:
        return self.definitions[node["$ref"]] if isinstance(node, dict) and "$ref" in node else node

    def _disjoint(self, one: Node, other: Node, depth: int) -> bool:
        if one is False or other is False:
            return True
        if one is True or other is True or self.is_over_budget(depth):
            return False
        for keyword, combine in (("$ref", all), ("anyOf", all), ("allOf", any)):
            for left, right in ((one, other), (other, one)):
                if keyword in left:
                    return combine(self._disjoint(each, right, depth + 1) for each in self.operands(left))
        if "enum" in one and "enum" in other:
            self.steps += len(one["enum"]) + len(other["enum"])
            return set(map(canonical, one["enum"])).isdisjoint(map(canonical, other["enum"]))
        return all(self._disjoint_as(kind, one, other, depth) for kind in types_of(one) & types_of(other))

    def _disjoint_as(self, kind: str, one: Keywords, other: Keywords, depth: int) -> bool:
        if kind == "object":
            required = one.get("required", []) + other.get("required", [])
            self.steps += len(required) // 8
            return any(self._disjoint(property_of(one, key), property_of(other, key), depth + 1) for key in required)
        if kind not in RANGES:
            return False
        low, high = RANGES[kind]
        return any(a.get(high, math.inf) < b.get(low, -math.inf) for a, b in ((one, other), (other, one)))

    def operands(self, node: Keywords) -> list[Node]:
        return [self.definitions[node["$ref"]]] if "$ref" in node else node.get("anyOf") or node.get("allOf", [])

    def in_place(self, node: Node) -> Iterator[Keywords]:
        """The node, and every subschema that applies to the same value through `$ref`, `anyOf` or `allOf`."""
        seen = set()
        pending = [node]
        for each in pending:
            if isinstance(each, dict) and id(each) not in seen and not self.is_over_budget():
                seen.add(id(each))
                pending += self.operands(each)
                yield each

    def types(self, node: Node, depth: int = 0) -> set[str]:
        """The types that a value of the node may have. The result may include types that no value has."""
        if node is False:
            return set()
        if node is True or self.is_over_budget(depth):
            return set(TYPES)
        if not self.operands(node):
            return types_of(node)
        each = [self.types(operand, depth + 1) for operand in self.operands(node)]
        return set.intersection(*each) if "allOf" in node else set.union(*each)

    def leading_to(self, name: str) -> set[str]:
        """The named definition, and all those that refer to it directly or indirectly."""
        found = {name}
        pending = [name]
        for each in pending:
            if self.is_over_budget():
                break
            self.steps += len(self.referrers[each]) // 8
            pending += self.referrers[each] - found
            found |= self.referrers[each]
        return found


def children(node: Keywords) -> dict[tuple[str, str | int], Node]:
    """The schemas of the node's properties and items."""
    found: dict[tuple[str, str | int], Node] = {}
    for keyword in ("properties", "patternProperties"):
        found |= {(keyword, key): child for key, child in node.get(keyword, {}).items()}
    found |= {("prefixItems", index): child for index, child in enumerate(node.get("prefixItems", []))}
    return found | {(keyword, ""): node[keyword] for keyword in ("additionalProperties", "items") if keyword in node}


def property_of(node: Keywords, key: str) -> Node:
    rest = True if "patternProperties" in node else node.get("additionalProperties", True)
    return node.get("properties", {}).get(key, rest)


def types_of(node: Keywords) -> set[str]:
    kinds = set(node.get("type", TYPES))
    if "number" in kinds:
        kinds.add("integer")
    if "enum" in node:
        kinds &= {PYTHON_TYPES.get(type(value)) or ("number" if value % 1 else "integer") for value in node["enum"]}
    return kinds


def canonical(value: Any) -> str:
    """A text that is the same for values that are equal in JSON Schema, such as 1 and 1.0."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)
