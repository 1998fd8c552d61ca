"""Repairs each `allOf` that llguidance would refuse. It expands intersections, so it fails on recursive ones."""

import itertools
from collections.abc import Callable

from latentserve.cluster.text.schemas.graph import Graph, Node, children, property_of, types_of
from latentserve.cluster.text.schemas.values import Keywords


def repair_intersection(node: Keywords, owner: str, graph: Graph, waive: Callable[[], None]) -> None:
    """Drops the parts that llguidance cannot intersect. `owner` is the definition that contains the node."""
    recursive = graph.leading_to(owner)
    parts = without_implied_types(node["allOf"], graph)
    if any(graph.are_disjoint(list(pair)) for pair in itertools.pairwise(parts)):
        # Zod closes both objects of an intersection, and means one object with the properties of both.
        names = [name for each in graph.in_place(node) for name in each.get("properties", {})]
        parts = [opened(part, names, recursive, graph) for part in parts]
    node["allOf"] = []
    for part in parts:
        if all(can_intersect(part, other, recursive, graph) for other in node["allOf"]):
            node["allOf"].append(part)
        else:
            waive()


def without_implied_types(parts: list[Node], graph: Graph) -> list[Node]:
    """Drops a `type` that the other parts imply, so `{"type": "object", "oneOf": […]}` is no intersection."""
    possible = graph.types({"allOf": [part for part in parts if part.keys() != {"type"}]})
    return [part for part in parts if part.keys() != {"type"} or not possible <= types_of(part)] or [True]


def opened(node: Node, names: list[str], recursive: set[str], graph: Graph, depth: int = 0) -> Node:
    """A copy of the node whose closed objects also allow the named properties."""
    if not isinstance(node, dict) or node.get("$ref") in recursive or graph.is_over_budget(depth):
        return node
    if "$ref" in node:
        graph.steps += len(str(graph.operands(node))) // 4  # Each copy adds to the grammar.
    if operands := graph.operands(node):
        keyword = "anyOf" if "anyOf" in node else "allOf"
        return {keyword: [opened(each, names, recursive, graph, depth + 1) for each in operands]}
    if node.get("additionalProperties") is not False:
        return node
    graph.steps += len(names)
    return node | {"properties": dict.fromkeys(names, True) | node.get("properties", {})}


def can_intersect(one: Node, other: Node, recursive: set[str], graph: Graph, depth: int = 0) -> bool:
    """llguidance cannot expand a definition that it is still compiling, which may be any of `recursive`."""
    if isinstance(one, bool) or isinstance(other, bool):
        return True
    if graph.is_over_budget(depth):
        return False
    lefts = list(graph.in_place(one))
    rights = list(graph.in_place(other))
    if any(each.get("$ref") in recursive for each in lefts + rights):
        return False
    for left in lefts:
        for right in rights:
            if graph.is_over_budget() or not can_share_properties(left, right) or not can_share_properties(right, left):
                return False
            if not all(can_intersect(*pair, recursive, graph, depth + 1) for pair in overlapping_children(left, right)):
                return False
    return not graph.is_over_budget()


def can_share_properties(one: Keywords, other: Keywords) -> bool:
    if "patternProperties" in one and "patternProperties" in other:
        return one["patternProperties"].keys() == other["patternProperties"].keys()
    is_counted = "minProperties" in one or "maxProperties" in one
    return not is_counted or other.get("properties", {}).keys() <= set(other.get("required", []))


def overlapping_children(one: Keywords, other: Keywords) -> list[tuple[Node, Node]]:
    """The pairs of subschemas that may apply to the same property or item."""
    names = one.get("properties", {}) | other.get("properties", {})
    pairs = [(property_of(one, name), property_of(other, name)) for name in names]
    lefts, rights = (
        [child for (keyword, _), child in children(each).items() if keyword != "properties"] for each in (one, other)
    )
    for listing, rest in ((one, other), (other, one)):
        if "enum" in listing and types_of(listing) & {"array", "object"}:  # An enum constrains nested values too.
            pairs += [(listing, child) for child in children(rest).values()]
    return pairs + [(left, right) for left in lefts for right in rights]
