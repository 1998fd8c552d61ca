"""Expands a rewritten schema into plain alternatives. llguidance cannot, since keys and bare values are not JSON."""

import itertools
import math
from dataclasses import dataclass

from pydantic_core import SchemaValidator, core_schema

from latentserve.cluster.text.schemas.graph import Graph, Node, types_of
from latentserve.cluster.text.schemas.values import Keywords, Waive

MAX_ALTERNATIVES = 256


@dataclass(frozen=True, slots=True)
class Shape:
    """One form that an object may have."""

    properties: dict[str, Node]
    required: list[str]
    patterns: dict[str, Node]  # For keys that are not among the properties.
    rest: Node  # For keys that fit no pattern either.
    fewest: int
    most: float


def alternatives(node: Node, kind: str, graph: Graph, waive: Waive, depth: int = 0) -> list[list[Keywords]]:
    """Expands the node for one type. A value fits the node if it fits all the keywords of any returned list."""
    if isinstance(node, bool):
        return [[]] if node else []
    if graph.is_over_budget(depth):
        waive("$ref")
        return [[]]
    if not graph.operands(node):
        return [[node]] if kind in types_of(node) else []
    each = [alternatives(operand, kind, graph, waive, depth + 1) for operand in graph.operands(node)]
    if "allOf" not in node:
        return list(itertools.chain(*each))
    if sum(len(choices) > 1 for choices in each) > 1 and math.prod(map(len, each)) > MAX_ALTERNATIVES:
        waive("anyOf")
        each = [choices for choices in each if len(choices) < 2]
    return [list(itertools.chain(*chosen)) for chosen in itertools.product(*each)]


def shapes_of(root: Node, graph: Graph, waive: Waive) -> list[Shape]:
    shapes = []
    for parts in alternatives(root, "object", graph, waive):
        listed = next((part["enum"] for part in parts if "enum" in part), None)
        choices = [[]] if listed is None else [[exactly(value)] for value in listed if isinstance(value, dict)]
        shapes += [merged(parts + choice, waive) for choice in choices]
    return shapes


def exactly(value: dict) -> Keywords:
    properties = {key: {"enum": [each]} for key, each in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def merged(parts: list[Keywords], waive: Waive) -> Shape:
    required = list(dict.fromkeys(key for part in parts for key in part.get("required", [])))
    keys = dict.fromkeys([*(key for part in parts for key in part.get("properties", {})), *required])
    patterned = [part for part in parts if "patternProperties" in part]
    if len(patterned) > 1:
        waive("patternProperties")
    others = [part.get("additionalProperties", True) for part in parts if "patternProperties" not in part]
    patterns = patterned[0]["patternProperties"] if patterned else {}
    return Shape(
        properties={key: all_of([node for part in parts for node in nodes_of(part, key)]) for key in keys},
        required=required,
        patterns={pattern: all_of([node, *others]) for pattern, node in patterns.items()},
        rest=all_of([part.get("additionalProperties", True) for part in parts]),
        fewest=max((part.get("minProperties", 0) for part in parts), default=0),
        most=min((part.get("maxProperties", math.inf) for part in parts), default=math.inf),
    )


def nodes_of(part: Keywords, key: str) -> list[Node]:
    """Returns every subschema that the value of `key` must fit."""
    nodes = [node for pattern, node in part.get("patternProperties", {}).items() if matches(pattern, key)]
    if key in part.get("properties", {}):
        nodes.append(part["properties"][key])
    return nodes or [part.get("additionalProperties", True)]


def matches(pattern: str, text: str) -> bool:
    return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(text)  # Rust's regex engine.


def all_of(nodes: list[Node]) -> Node:
    if any(node is False for node in nodes):
        return False
    telling = [node for node in nodes if node is not True]
    if len(telling) > 1:
        return {"allOf": telling}
    return telling[0] if telling else True
