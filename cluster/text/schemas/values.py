"""Rewrites the keywords that hold no subschema into forms that llguidance enforces."""

import math
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from latentserve.cluster.text.schemas.patterns import Patterns

Keywords = dict[str, Any]
Waive = Callable[[str], None]  # Reports a keyword that is not fully enforced. With `strict`, it raises.

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-%s[0-9a-fA-F]{3}-%s[0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
UUIDS = {f"uuid{version}": UUID % (version, "[89abAB]") for version in range(1, 9)}  # Pydantic's formats.
# Every `duration` fits this pattern, so its look-arounds need no enforcing.
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
MAX_COUNT = 1 << 24  # No reply has so many characters, items or properties.
# llguidance reads a number as a float, and then works in 64-bit integers.
MAX_EXACT = 1 << 53
MAX_BOUND = 9.2e18
MAX_LOWER_BOUND = 9.9e17
NUDGE = 1e-12
MIN_BOUND = 1e-50  # Each digit of a bound nests llguidance's regex deeper.
MAX_MULTIPLE = 400_000_000  # Ten times a remainder must fit in 32 bits.
MAX_BOUNDED_MULTIPLE = 10_000  # Between bounds, llguidance searches through the remainders.


def types(schema: Keywords, waive: Waive) -> Keywords:
    if "type" not in schema:
        return {}
    given = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    names = ["null" if name is None else str(name).lower() for name in given]
    if names and set(names) <= set(TYPES):
        return {"type": list(dict.fromkeys(names))}
    waive("type")
    return {}


def constants(schema: Keywords, waive: Waive) -> Iterator[Keywords]:
    for keyword in ("const", "enum"):
        if keyword in schema:
            values = [schema[keyword]] if keyword == "const" else schema[keyword]
            if isinstance(values, list) and is_exact(values):
                yield {"enum": values}
            else:
                waive(keyword)


def is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(is_exact, value.values() if isinstance(value, dict) else value))
    return not is_number(value) or abs(value) <= MAX_EXACT


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def counts(schema: Keywords, what: str, waive: Waive) -> Keywords:
    kept = {}
    for keyword in (f"min{what}", f"max{what}"):
        count = schema.get(keyword)
        if count is None or (is_number(count) and count > MAX_COUNT and keyword.startswith("max")):
            continue
        if is_number(count) and 0 <= count <= MAX_COUNT and count == int(count):
            kept[keyword] = int(count)
        else:
            waive(keyword)
    return kept


def strings(schema: Keywords, waive: Waive) -> list[Keywords]:
    """Returns the rules that a string must fit. An unknown format is an annotation, as the standard says."""
    name = str(schema.get("format"))
    pattern = schema.get("pattern")
    found = [{"pattern": UUIDS[name]}] if name in UUIDS else []
    # Zod gives these formats to times without a zone, which its pattern then spells out.
    is_spelled_out = name in ("time", "date-time") and str(pattern).startswith("^") and str(pattern).endswith("$")
    if name in FORMATS and not is_spelled_out:
        found.append({"format": name})
    if pattern is None or (name, pattern) == ("duration", ZOD_DURATION):
        return found
    patterns = Patterns(pattern) if isinstance(pattern, str) else None
    if not patterns or not patterns.exact:
        waive("pattern")
    return found + [{"pattern": regex} for regex in (patterns.regexes if patterns else [])]


def numbers(schema: Keywords, waive: Waive, strict: bool) -> Keywords:
    kept = bounds(schema, "minimum", waive, strict) | bounds(schema, "maximum", waive, strict)
    kept |= narrow_range(kept)
    if "multipleOf" in schema:
        if is_enforceable_multiple(schema["multipleOf"], MAX_BOUNDED_MULTIPLE if kept else MAX_MULTIPLE):
            kept["multipleOf"] = schema["multipleOf"]
        else:
            waive("multipleOf")
    return kept


def bounds(schema: Keywords, inclusive: str, waive: Waive, strict: bool) -> Keywords:
    exclusive = f"exclusive{inclusive.title()}"
    given = {keyword: schema[keyword] for keyword in (inclusive, exclusive) if keyword in schema}
    if isinstance(given.get(exclusive), bool):  # Draft 4.
        keyword = exclusive if given.pop(exclusive) else inclusive
        given = dict.fromkeys([keyword], given[inclusive]) if given else {}
    sign = 1 if inclusive == "maximum" else -1
    kept: Keywords = {}
    for keyword, bound in given.items():
        if not is_number(bound) or bound != bound:
            waive(keyword)
        elif 0 < abs(bound) < MIN_BOUND:  # Such as JavaScript's Number.MIN_VALUE.
            kept[exclusive if sign * bound < 0 else inclusive] = 0
        elif abs(bound) < MAX_EXACT:
            kept[keyword] = bound
        elif sign * bound < -MAX_LOWER_BOUND:
            waive(keyword)
            kept[keyword] = -sign * MAX_LOWER_BOUND
        elif sign * bound <= MAX_BOUND:  # With `strict` no wrong number may pass, and without it no right one fail.
            kept[keyword] = math.nextafter(bound, (-sign if strict else sign) * math.inf)
        elif strict and sign * bound < sys.float_info.max:
            kept[keyword] = sign * MAX_BOUND
    return kept


def narrow_range(kept: Keywords) -> Keywords:
    """In a range narrower than 1, llguidance accepts an exclusive bound that is an integer, so this tightens it."""
    low = max(kept.get(keyword, -math.inf) for keyword in ("minimum", "exclusiveMinimum"))
    high = min(kept.get(keyword, math.inf) for keyword in ("maximum", "exclusiveMaximum"))
    if not 2 * NUDGE < high - low < 1:
        return {}
    steps = {"exclusiveMinimum": NUDGE, "exclusiveMaximum": -NUDGE}
    return {keyword: kept[keyword] + step for keyword, step in steps.items() if kept.get(keyword, 0.5) % 1 == 0}


def is_enforceable_multiple(step: Any, limit: int) -> bool:
    """llguidance finds the digits by multiplying a float by ten, which goes wrong for 0.07."""
    if not is_number(step) or not 0 < step <= limit:
        return False
    digits = float(step)
    places = 0
    while digits % 1:
        digits *= 10
        places += 1
    return digits <= limit and Decimal(str(step)).scaleb(places) == digits


def negation(schema: Any, waive: Waive) -> Keywords | bool:
    if schema in ({}, True, False):
        return schema is False
    if isinstance(schema, dict) and schema.keys() == {"type"}:
        kinds = types(schema, waive).get("type", ["integer"])
        if "number" in kinds or "integer" not in kinds:
            others = [kind for kind in TYPES if kind not in (*kinds, "integer")]
            return {"type": others} if others else False
    waive("not")
    return True
