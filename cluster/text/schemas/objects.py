"""Rewrites the keywords of objects into forms that llguidance enforces."""

import itertools
import json
import re
from typing import Any

from latentserve.cluster.text.schemas import values
from latentserve.cluster.text.schemas.graph import Graph, Node
from latentserve.cluster.text.schemas.patterns import ANYTHING, Patterns
from latentserve.cluster.text.schemas.values import UUID, Keywords, Waive

MAX_OPTIONAL = 2000  # The optional properties of one object. Compile time is quadratic in their number.
ANY_UUID = UUID % ("[0-9a-fA-F]", "[0-9a-fA-F]")
OTHER_RULES = {"$ref", "allOf", "anyOf", "oneOf", "not", "if"}


def required_names(schema: Keywords, waive: Waive) -> list[str]:
    names = schema.get("required", [])
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return names
    waive("required")
    return []


def rewrite_pattern_properties(own: Keywords, waive: Waive, strict: bool) -> None:
    """llguidance refuses patterns that overlap. With `strict` it decides, since a refusal is then right."""
    given = own.pop("patternProperties")
    patterns = [Patterns(pattern) for pattern in given]
    regexes = [each.regexes[0] for each in patterns if each.exact and len(each.regexes) == 1]
    if len(set(regexes)) == len(given) and (strict or have_distinct_prefixes(regexes)):
        own["patternProperties"] = dict(zip(regexes, given.values(), strict=True))
    else:
        waive("patternProperties")
        own["additionalProperties"] = True


def have_distinct_prefixes(regexes: list[str]) -> bool:
    found = [re.match(r"\^((?:\w|\\[-.])*)(?![*?{])[^|]*$", regex) for regex in regexes]
    starts = sorted(start[1] if start else "" for start in found)
    return not any(later.startswith(earlier) for earlier, later in itertools.pairwise(starts))


def restrict_names(own: Keywords, names: Any, waive: Waive) -> None:
    if not isinstance(names, dict):
        names = {"enum": []} if names is False else {}
    rest = own.get("additionalProperties", True)
    listed = listed_names(names)
    patterns = name_patterns(names, waive)
    if listed is None and not patterns and OTHER_RULES.isdisjoint(names):
        return
    if "patternProperties" in own or len(listed or []) > MAX_OPTIONAL:
        waive("propertyNames")
    elif listed is not None:
        declared = own.get("properties", {})
        allowed = dict.fromkeys(listed, rest)
        own["properties"] = {name: declared[name] for name in declared if name in allowed}
        own["properties"] |= {name: rest for name in allowed if name not in declared}
        own["additionalProperties"] = False
        if patterns:
            waive("propertyNames")
    else:
        if len(patterns) != 1 or "properties" in own or not OTHER_RULES.isdisjoint(names):
            waive("propertyNames")
        if patterns and "properties" not in own:
            own["patternProperties"] = {patterns[0]: rest}
            own["additionalProperties"] = False


def listed_names(names: Any) -> list[str] | None:
    match names:
        case {"const": name}:
            return listed_names({"enum": [name]})
        case {"enum": list(listed)}:  # Pydantic lists the keys of an IntEnum as numbers.
            return [name if isinstance(name, str) else json.dumps(name) for name in listed]
        case {"anyOf": list(branches)}:
            lists = [listed_names(branch) for branch in branches]
            return None if None in lists else [name for each in lists for name in each or []]
    return None


def name_patterns(names: Keywords, waive: Waive) -> list[str]:
    rules = values.strings(names, waive)
    patterns = [rule["pattern"] for rule in rules if "pattern" in rule]
    if not patterns and {"format": "uuid"} in rules:
        patterns.append(ANY_UUID)
    elif not patterns and rules:
        waive("format")
    if lengths := values.counts(names, "Length", waive):
        patterns.append(f"^{ANYTHING}{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}$")
    return patterns


def property_counts(schema: Keywords, own: Keywords, waive: Waive) -> Keywords:
    """llguidance can count optional properties only up to one, and only in a closed object."""
    required = set(own.get("required", []))
    optional = own.get("properties", {}).keys() - required
    is_closed = own.get("additionalProperties") is False and "patternProperties" not in own
    kept = {}
    for keyword, count in values.counts(schema, "Properties", waive).items():
        more = count - len(required)
        is_met = more <= 0 if keyword == "minProperties" else is_closed and more >= len(optional)
        if is_met:
            continue
        if not optional or (is_closed and more == 1):
            kept[keyword] = count
        else:
            waive(keyword)
    return kept


def close_unevaluated(node: Keywords, rest: Node, graph: Graph, waive: Waive) -> None:
    """`unevaluatedProperties` is `additionalProperties` over the names in all the parts of an `allOf`."""
    parts = list(graph.in_place(node))
    if graph.is_over_budget() or any("additionalProperties" in part or "patternProperties" in part for part in parts):
        waive("unevaluatedProperties")
        return
    if any("anyOf" in part for part in parts):  # Only the branch that fits should count.
        waive("unevaluatedProperties")
    names = [name for part in parts for name in part.get("properties", {})]
    node["allOf"].append({"properties": dict.fromkeys(names, True), "additionalProperties": rest})
