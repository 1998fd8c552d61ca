"""Questions about rewritten schemas. A node is a bool, a lone `$ref`, `anyOf` or `allOf`, or other keywords alone."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from latentserve.cluster.text.schemas.values import TYPES, Keywords

Node = Any
MAX_STEPS = 500_000  # For all the questions about one schema. Past it, or past MAX_DEPTH, each gets the safe answer.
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
        self.definitions: dict[str, Node] = {}  # By `$ref`.
        self.users: dict[str, set[str]] = defaultdict(set)  # The definitions that refer to each.
        self.steps = 0

    def is_spent(self, depth: int = 0) -> bool:
        self.steps += 1
        return depth > MAX_DEPTH or self.steps > MAX_STEPS

    def are_disjoint(self, nodes: list[Node]) -> bool:
        """True only if no value fits two of them."""
        tags = [self._tags(node) for node in nodes]
        if all(tags) and len({key for each in tags for key, _ in each}) == 1:  # Spares a long union the pairs.
            listed = [tag for each in tags for tag in each]
            if len(set(listed)) == len(listed):
                return True
        return all(self._disjoint(*pair, 0) for pair in itertools.combinations(nodes, 2))

    def _tags(self, node: Node) -> set[tuple[str | None, str]]:
        """The strings that it may be, or that its first required property with an `enum` may be."""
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
        if one is True or other is True or self.is_spent(depth):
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
        return one.get(high, math.inf) < other.get(low, -math.inf) or other.get(high, math.inf) < one.get(
            low, -math.inf
        )

    def operands(self, node: Keywords) -> list[Node]:
        return [self.definitions[node["$ref"]]] if "$ref" in node else node.get("anyOf") or node.get("allOf", [])

    def in_place(self, node: Node) -> Iterator[Keywords]:
        """The node, and all others that speak of the same value."""
        seen = set()
        pending = [node]
        for each in pending:
            if isinstance(each, dict) and id(each) not in seen and not self.is_spent():
                seen.add(id(each))
                pending += self.operands(each)
                yield each

    def types(self, node: Node, depth: int = 0) -> set[str]:
        """No value of another type fits."""
        if node is False:
            return set()
        if node is True or self.is_spent(depth):
            return set(TYPES)
        if not self.operands(node):
            return types_of(node)
        each = [self.types(operand, depth + 1) for operand in self.operands(node)]
        return set.intersection(*each) if "allOf" in node else set.union(*each)

    def leading_to(self, name: str) -> set[str]:
        """The definitions from which references lead to this one, and itself."""
        found = {name}
        pending = [name]
        for each in pending:
            if self.is_spent():
                break
            self.steps += len(self.users[each]) // 8
            pending += self.users[each] - found
            found |= self.users[each]
        return found


def children(node: Keywords) -> dict[tuple[str, str | int], Node]:
    """The schemas of its properties and items."""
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
    """The same for values that JSON Schema holds equal, such as 1 and 1.0."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)
