"""Schemas become grammars that agree with jsonschema, or with the Pydantic type that they came from."""

import datetime
import enum
import functools
import ipaddress
import itertools
import json
import random
import re
import uuid
from collections import Counter, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from matching import Matcher
from openai.lib._pydantic import to_strict_json_schema
from pydantic import BaseModel, Field, TypeAdapter

from latentserve.cluster.errors import ApiError
from latentserve.cluster.text.schemas.conversion import from_schema

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def spellings(value):
    """A grammar fixes the order of properties, which validity does not depend on."""
    if isinstance(value, list):
        return [f"[{', '.join(items)}]" for items in itertools.product(*map(spellings, value))]
    if not isinstance(value, dict):
        return [json.dumps(value, ensure_ascii=False)]
    members = [[f"{json.dumps(key)}: {text}" for text in spellings(each)] for key, each in value.items()]
    orders = (order for chosen in itertools.product(*members) for order in itertools.permutations(chosen))
    return [f"{{{', '.join(order)}}}" for order in orders]


def accepted(schema, strict, values):
    matcher = Matcher(from_schema(schema, "schema", strict))
    return [value for value in values if any(map(matcher.accepts, spellings(value)))]


def valid(schema, values):
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema)
    return list(filter(validator.is_valid, values))


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    barks: int


class Pack(BaseModel):
    kind: Literal["pack"]
    members: list[Annotated["Cat | Dog | Pack", Field(discriminator="kind")]]


class Tree(BaseModel):
    left: "Tree | None" = Field(description="A sibling of the reference.")


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1


class Point(NamedTuple):
    x: int
    y: str


class Keywords(BaseModel):
    uniqueItems: int
    negation: str = Field(alias="not")
    reference: bool = Field(alias="$ref")


UUID4 = "123e4567-e89b-42d3-a456-426614174000"
DOG = {"kind": "dog", "barks": 1}
PYDANTIC = [  # A type, a value of it, and a value that is not.
    (Annotated[Cat | Dog, Field(discriminator="kind")], DOG, {}),
    (Pack, {"kind": "pack", "members": [{"kind": "pack", "members": [DOG]}]}, {"kind": "pack", "members": [{}]}),
    (Tree, {"left": {"left": None}}, {"left": {"left": 1}}),
    (Keywords, {"uniqueItems": 1, "not": "a", "$ref": True}, {"uniqueItems": 1, "$ref": True}),
    (Point, [1, "a"], [1, 1]),
    (tuple[int, str], [1, "a"], [1, "a", 2]),
    (tuple[()], [], [1]),
    (tuple[int, ...], [1, 2], ["a"]),
    (deque[int], [1], ["a"]),
    (Counter[str], {"a": 1}, {"a": "b"}),
    (dict[str, Any], {"a": [None]}, []),
    (dict[Colour, int], {"blue": 1}, {"green": 1}),
    (dict[Level, int], {"1": 1}, {"2": 1}),
    (dict[Literal["a", "b"], Cat], {"b": {"kind": "cat"}}, {"c": {"kind": "cat"}}),
    (dict[uuid.UUID, int], {UUID4: 1}, {"a": 1}),
    (dict[Annotated[str, Field(min_length=2)], int], {"ab": 1}, {"a": 1}),
    (Annotated[dict[str, int], Field(min_length=1, max_length=2)], {"a": 1}, {}),
    (Path, "/a b", 1),
    (Decimal, "-1.50", None),
    (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], "123.45", None),
    (Fraction, "1/3", None),
    (complex, "1+2j", None),
    (bytes, "a", 1),
    (pydantic.Base64Bytes, "YQ==", 1),
    (pydantic.SecretStr, "a", 1),
    (pydantic.Json[list[int]], "[1]", 1),
    (pydantic.JsonValue, {"a": [1]}, ...),
    (pydantic.ByteSize, "1 MB", None),
    (pydantic.HttpUrl, "https://example.com/a", "a b"),
    (pydantic.UUID4, UUID4, UUID4.replace("-4", "-1", 1)),
    (pydantic.IPvAnyAddress, "::1", None),
    (ipaddress.IPv4Address, "10.0.0.1", "10.0.0"),
    (ipaddress.IPv6Network, "::/0", None),
    (re.Pattern, "a+", 1),
    (datetime.datetime, "2020-01-31T10:00:00Z", "today"),
    (datetime.date, "2020-01-31", "2020-13-01"),
    (datetime.timedelta, "P1DT2H", "long"),
    (Literal[1, "a", None], None, 2),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 2**62, 0.5),
    (Annotated[int, Field(ge=0, lt=10**30)], 2**62, -1),
    (Annotated[int, Field(multiple_of=5)], -15, 7),
    (Annotated[float, Field(multiple_of=0.01)], 1.25, 1.255),
    (Annotated[float, Field(gt=0, le=0.5)], 0.25, 0),
    (Annotated[str, Field(pattern=r"^\p{Lu}[[:digit:]]+$", max_length=3)], "É12", "É123"),
]


@pytest.mark.parametrize(("kind", "good", "bad"), PYDANTIC, ids=lambda value: str(value)[:30])
def test_pydantic_types_are_enforced_as_pydantic_and_openai_send_them(kind, good, bad):
    model = pydantic.create_model("Answer", value=(kind, ...))
    values = [{"value": good}, {} if bad is ... else {"value": bad}]
    model.model_validate_json(json.dumps(values[0]))
    with pytest.raises((pydantic.ValidationError, TypeError)):
        model.model_validate_json(json.dumps(values[1]))
    plain = model.model_json_schema()
    for schema, strict in [(plain, False), (plain, True), (to_strict_json_schema(model), True)]:
        assert accepted(schema, strict, values) == values[:1]


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
LINK = {"type": "object", "properties": {"next": ref("link") | {"type": "object"}}}
ENFORCED = [  # A schema, and values on both sides of it.
    (DRAFT_7 | {"items": [STRING], "additionalItems": INTEGER}, [["a", 1], ["a", "b"], [1]]),
    (DRAFT_4 | {"minimum": 0, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}, [0, 1, 2, 3]),
    ({"$schema": "https://example.com/mine", "prefixItems": [STRING], "unevaluatedItems": False}, [["a"], ["a", 1]]),
    (record(a=STRING, b={"$ref": "#/properties/a"}), [{"a": "", "b": ""}, {"a": "", "b": 1}]),
    ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": STRING, "unused": {"uniqueItems": True}}}, ["a", 1]),
    ({"$ref": "#word", "$defs": {"a": STRING | {"$anchor": "word"}}}, ["a", 1]),
    ({"$ref": "urn:a", "$defs": {"a": {"$id": "urn:a", **ref("a"), "$defs": {"a": STRING}}}}, ["a", 1]),
    (ref("link") | {"$defs": {"link": LINK}}, [{"next": {"next": {}}}, {"next": {"next": 1}}]),
    ({"properties": {"a": {"not": {}}, "b": ref("never")}, "$defs": {"never": {"not": {}}}}, [{}, {"a": 1}, {"b": 1}]),
    ({"anyOf": [{"not": {}}, STRING]}, ["a", 1]),
    ({"not": {"type": "null"}}, [None, 1, "a"]),
    ({"oneOf": [STRING, INTEGER | {"maximum": 0}, INTEGER | {"minimum": 2}]}, ["a", 0, 1, 2]),
    ({"oneOf": [record(a=STRING), record(b=STRING)]}, [{"a": ""}, {"b": ""}, {"a": "", "b": ""}]),
    ({"oneOf": [{"const": number} for number in range(2000)]}, [1999, 2000]),
    (
        {"type": "object", "required": ["a"], "oneOf": [{"properties": {"a": {"const": tag}}} for tag in "xy"]},
        [{"a": "x"}, {"a": "z"}, {}],
    ),
    (
        {"allOf": [{"properties": {"a": STRING}}, {"properties": {"b": STRING}}], "unevaluatedProperties": False},
        [{"a": "", "b": ""}, {"c": ""}],
    ),
    ({"propertyNames": STRING, "additionalProperties": INTEGER}, [{"a": 1}, {"a": "b"}]),
    ({"propertyNames": {"pattern": "^a"}, "additionalProperties": INTEGER}, [{"ab": 1}, {"b": 1}, {"a": ""}]),
    ({"patternProperties": {"^a": STRING, "^b": INTEGER}}, [{"a": "", "b": 1}, {"b": ""}]),
    (
        {"properties": {"child": {"$ref": "#"}}, "patternProperties": {"^x-": {"type": "array", "items": STRING}}},
        [{"child": {"x-tags": ["a"]}}, {"child": {"x-tags": [1]}}],
    ),
    (record(a=STRING, b=STRING) | {"required": [], "minProperties": 1}, [{}, {"b": ""}]),
    ({"const": {"uniqueItems": True}}, [{"uniqueItems": True}, {}]),
    ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3.4e38}, [-(10**30), 1.5, "a"]),
    ({"minimum": 5e-324}, [0, 0.5]),
    ({"maxLength": 2**53 - 1, "minLength": 1.0}, ["", "a"]),
    ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5", ".5", "", "-.", "a"]),
    ({"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@b$"}, ["a.a@b", ".a@b", "a..a@b"]),
    ({"pattern": r"^(?=.*\d)(?=.*[A-Z]).{3,}?$"}, ["aB3", "aBc", "ab3", "B3"]),
    ({"pattern": r"^\<\é[.[&&]{x}/$"}, ["<é[{x}/", "<é&{x}/", "<éa{x}/"]),
    ({"format": "time", "pattern": r"^\d\d:\d\d$"}, ["10:00", "10"]),
]


@pytest.mark.filterwarnings("ignore:Possible", "ignore:The metaschema")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("schema", "values"), ENFORCED)
def test_what_can_be_enforced_is_enforced(schema, values, strict):
    assert [] != valid(schema, values) != values
    assert accepted(schema, strict, values) == valid(schema, values)


LOOP = {"type": "object", "properties": {"next": ref("loop") | {"required": ["id"]}}}
WAIVED = [  # A keyword, a schema with it, a valid value, and one that the other keywords forbid.
    ("uniqueItems", TypeAdapter(set[str]).json_schema(), ["a", "b"], [1]),
    ("contains", {"items": INTEGER, "contains": {"const": 1}}, [2, 1], ["a"]),
    ("not", STRING | {"not": {"const": "a"}}, "b", 1),
    ("if", INTEGER | {"if": {"minimum": 1}, "then": {"minimum": 5}}, 0, "a"),
    ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1.5, "a"),
    ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}, {"b": 1}, 1),
    ("minProperties", {"properties": {"a": STRING, "b": STRING}, "minProperties": 2}, {"a": "", "b": ""}, {"a": 1}),
    ("propertyNames", {"propertyNames": {"format": "date"}, "additionalProperties": STRING}, {}, {"a": 1}),
    ("patternProperties", record() | {"patternProperties": {"^(?!a)": STRING}}, {"b": ""}, 1),
    ("pattern", {"pattern": r"^(?!ab)[a-z]+\b$"}, "ba", "B"),
    ("pattern", {"pattern": r"^(a|b)-\1$"}, "a-a", "c-c"),
    ("pattern", STRING | {"pattern": "(a"}, "a", 1),
    ("multipleOf", {"multipleOf": 0.07, "minimum": 0}, 0.14, -7),
    ("multipleOf", INTEGER | {"multipleOf": 10**9}, 2 * 10**9, 0.5),
    ("minimum", {"minimum": 10**30}, 10**30, 1),
    ("const", INTEGER | {"const": 2**53 + 1}, 2**53 + 1, "a"),
    ("$ref", STRING | {"$ref": "#/nowhere"}, "a", 1),
    ("type", {"type": "text", "maxLength": 1}, "a", "ab"),
    ("required", STRING | {"required": True, "type": ["string", "object"]}, "a", 1),
]


@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), WAIVED)
def test_other_keywords_are_left_to_the_model_or_with_strict_are_named(keyword, schema, good, bad):
    schema = record(**{"a/b": schema})
    assert accepted(schema, False, [{"a/b": good}, {"a/b": bad}]) == [{"a/b": good}]
    with pytest.raises(ApiError, match=re.escape(f"{keyword} at #/properties/a~1b cannot")) as refusal:
        from_schema(schema, "tools", strict=True)
    assert (refusal.value.status, refusal.value.param) == (400, "tools")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (ref("loop") | {"$defs": {"loop": LOOP}}, {"next": {"id": 1}}, {"next": 1}),
        (
            {"allOf": [ref("a"), ref("b")], "$defs": {name: {"type": "array", "items": ref(name)} for name in "ab"}},
            [[]],
            [1],
        ),
        ({"type": "object", "patternProperties": {"a": STRING, "b": STRING}}, {"ab": ""}, 1),
        ({"type": "object", "allOf": [{"patternProperties": {name: STRING}} for name in "ab"]}, {"ab": ""}, {"a": 1}),
    ],
)
def test_intersections_that_llguidance_refuses_are_served_without_strict(schema, good, bad):
    assert accepted(schema, False, [good, bad]) == [good]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
        (
            {"properties": {"a": {"allOf": [{"$ref": "#"}], "nullable": True}}, "type": "object"},
            [{"a": None}],
            [{"a": 1}],
        ),
        ({"allOf": [record(a=STRING), record(b=INTEGER)]}, [{"a": "", "b": 1}], [{"a": ""}, {"a": "", "b": 1, "c": 1}]),
        ({"type": "STRING", "enum": None, "maxLength": None, "x-guidance": {"lenient": 1}}, ["a"], [1]),
        ({"pattern": r"^[\w-.][^]\u{1F600}\ud83d\ude00\cJ$"}, ["-\n😀😀\n"], ["é\n😀😀\n"]),
    ],
)
def test_dialects_mean_what_their_writers_mean(schema, good, bad, strict):
    assert accepted(schema, strict, good + bad) == good


def test_properties_keep_the_order_of_the_schema():
    schema = {"allOf": [{"properties": {"z": INTEGER}}], "properties": {"b": INTEGER, "a": INTEGER}}
    matcher = Matcher(from_schema(schema | {"required": ["a", "b", "z"]}, "schema", strict=True))
    assert matcher.accepts('{"z": 1, "b": 2, "a": 3}')
    assert not matcher.accepts('{"z": 1, "a": 3, "b": 2}')


def test_the_schema_is_left_as_it_was_for_the_prompt():
    schema = to_strict_json_schema(Pack)
    before = json.dumps(schema)
    from_schema(schema, "schema", strict=True)
    assert json.dumps(schema) == before


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (functools.reduce(lambda inner, _: {"items": inner}, range(64), {}), "deeper than the limit of 64"),
        ({"properties": {str(number): {} for number in range(2001)}}, "optional properties than the limit of 2,000"),
        ({"description": "a" * 2**20}, "1 MiB"),
        ({"properties": {"a" * 20_000: {}}}, "names are too long"),
    ],
)
def test_a_schema_past_a_limit_is_refused(schema, words):
    with pytest.raises(ApiError, match=words):
        from_schema(schema, "schema", strict=False)


SCALARS = [None, True, 0, 1, 2, 1.5, "", "a", "ab", "b"]
VALUES = [
    *SCALARS,
    [],
    [1],
    [1, 1],
    ["a", 1],
    [[]],
    {},
    {"c": 1},
    {"a": {"a": 1}},
    {"a": 1, "b": "a"},
    {"a": "a", "c": 2},
]
VALUES += [{key: value} for key in "ab" for value in (None, 1, "a", {}, [])]


def random_schema(chance, depth, in_place=True):
    """A reference is only ever below a property or an item, so that it leads to a smaller value."""
    if not depth:
        return chance.choice([True, STRING, INTEGER, {"const": "a"}, False if in_place else ref("a")])
    child = functools.partial(random_schema, chance, chance.randrange(depth), False)
    same = functools.partial(random_schema, chance, depth - 1, in_place)
    keywords = {
        "type": lambda: chance.choice(["object", "object", "array", "string", "number", ["integer", "null"]]),
        "enum": lambda: chance.sample(VALUES, 8),
        "properties": lambda: {key: child() for key in chance.sample("ab", chance.randint(1, 2))},
        "patternProperties": lambda: {key: child() for key in chance.sample(["^a", "^b", "c"], chance.randint(1, 2))},
        "propertyNames": lambda: chance.choice([{"enum": ["a", "c"]}, {"pattern": "[ab]"}, STRING, False]),
        "required": lambda: [chance.choice("ab")],
        "prefixItems": lambda: [child()],
        "not": same,
        "nullable": lambda: False,
        "uniqueItems": lambda: True,
        "pattern": lambda: chance.choice(["^a", "b$", "^(?!b)"]),
    }
    keywords |= dict.fromkeys(["additionalProperties", "unevaluatedProperties", "items", "unevaluatedItems"], child)
    keywords |= dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [same(), same()])
    counts = ["minProperties", "maxProperties", "minItems", "maxLength", "minimum", "exclusiveMaximum"]
    keywords |= dict.fromkeys(counts, lambda: chance.randint(0, 2))
    return {keyword: keywords[keyword]() for keyword in chance.sample(list(keywords), chance.randint(1, 4))}


def check_random_schema(seed):
    """Whether it was served with strict."""
    chance = random.Random(seed)
    schema = random_schema(chance, 2) | {"$defs": {"a": {"anyOf": [{"type": "null"}, random_schema(chance, 2)]}}}
    expected = list(map(json.dumps, valid(schema, VALUES)))
    if not expected:
        return False
    assert set(expected) <= set(map(json.dumps, accepted(schema, False, VALUES))), schema
    try:
        if "patternProperty regexes" in Matcher(from_schema(schema, "schema", strict=True)).error:
            return False
    except ApiError:
        return False
    assert list(map(json.dumps, accepted(schema, True, VALUES))) == expected, schema
    return True


def test_random_schemas_forbid_no_valid_value_and_with_strict_allow_no_other():
    assert sum(map(check_random_schema, range(150))) > 50
