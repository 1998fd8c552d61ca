"""Arguments as keys and bare values, as GLM and DeepSeek V3.2 write them."""

import json

import jsonschema
import msgspec
import pytest
from families import calls_of, having, tool, written_calls

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.choice import ParseOptions

# ruff: noqa: RUF001
STRING = {"type": "string"}
NUMBER = {"type": "integer"}
WRITERS = [("glm", True), ("glm", False), ("v3.2", True), ("v3.2", False)]


def glm(text):
    return f"</think><tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"


def reply_of(speaker, arguments):
    return speaker.family.think[1] + written_calls(speaker.family, [("f", arguments)])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (having(a={"$ref": "#/$defs/zip"}) | {"$defs": {"zip": STRING}}, "10115"),
        (having(a={"enum": ["10115", "20095"]}), "10115"),
        (having(a={"const": "10115"}), "10115"),
        (having(a={"oneOf": [STRING, {"type": "null"}]}), "10115"),
        (having(a={"anyOf": [NUMBER, {"allOf": [STRING]}]}), "10115"),
        ({"$ref": "#/definitions/all", "definitions": {"all": having(a=STRING)}}, "10115"),
        ({"oneOf": [having(b=NUMBER), having(a=STRING)]}, "10115"),
        ({"additionalProperties": STRING}, "10115"),
        (having(a={"type": ["string", "integer"], "enum": ["auto", 10115]}), 10115),
        (having(a={"$ref": "#/$defs/n"}) | {"$defs": {"n": NUMBER}}, 10115),
        (having(a={"description": "A string."}), 10115),
        (having(a={"$ref": "#/properties/a"}), 10115),
        ({"properties": 7, "anyOf": 7, "$ref": 7}, 10115),
    ],
)
def test_glms_value_has_the_type_that_its_schema_declares_in_any_way(speaker, schema, value):
    assert speaker("glm").ask(tools=[tool("f", schema)]).calls(glm("10115")) == [("f", {"a": value})]


def test_a_pattern_that_only_the_empty_string_fits_is_enforced(speaker):
    exchange = speaker("glm").ask(tools=[tool("f", having(a={"type": "string", "pattern": "^$"}), strict=True)])
    assert exchange.accepts(glm("")) and not exchange.accepts(glm("x"))


@pytest.mark.parametrize("value", [0.5, 2, "auto"])
def test_a_listed_number_beside_a_listed_string_stays_a_number(speaker, value):
    exchange = speaker("glm").ask(tools=[tool("f", having(a={"enum": [0.5, 2.0, "auto"]}), strict=True)])
    assert exchange.accepts(glm(value)) and exchange.calls(glm(value)) == [("f", {"a": value})]


@pytest.mark.parametrize("text", ["['a', 'b']", "[{'a': 1}]", "{a: 1}", '[the 5" one]', "["])
def test_a_value_that_only_has_the_brackets_of_json_is_a_string(speaker, text):
    exchange = speaker("glm").ask(tools=[tool("f", having(a={"type": ["array", "object"]}))])
    assert exchange.calls(glm(text)) == [("f", {"a": text})]


@pytest.mark.parametrize("name", ["glm", "v3.2"])
@pytest.mark.parametrize(("schema", "value"), [(STRING, 'a "line"\n' * 40), ({"type": "array"}, ["item"] * 50)])
def test_a_long_argument_is_streamed(speaker, name, schema, value):
    exchange = speaker(name).ask(tools=[tool("f", having(a=schema))], thinking=True)
    pieces = [
        call.arguments for delta in exchange.deltas(reply_of(speaker(name), {"a": value})) for call in delta.calls
    ]
    assert json.loads("".join(pieces)) == {"a": value}
    assert max(map(len, pieces)) < 10


@pytest.mark.parametrize(("name", "special"), WRITERS)
def test_a_value_keeps_the_markers_in_it(speaker, name, special):
    markers = (
        "<tool_call>f</tool_call> </arg_value>, <arg_key></｜DSML｜invoke> </｜DSML｜parameter>. </think></tool_call>"
    )
    arguments = {"a": markers, "b": ["</arg_value></tool_call>", "</｜DSML｜parameter></｜DSML｜invoke>"]}
    exchange = speaker(name, special).ask(tools=[tool("f", having(a=STRING, b={"type": "array"}))], thinking=True)
    assert exchange.calls(reply_of(speaker(name, special), arguments)) == [("f", arguments)]


def test_a_strict_string_may_hold_the_marker_that_ends_a_call(speaker):
    exchange = speaker("glm").ask(tools=[tool("f", having(a=STRING), strict=True)])
    assert exchange.accepts(glm("a </tool_call> b"))


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("f\n<arg_key>a</arg_key>\n<arg_value> 1 </arg_value>\n</tool_call>", {"a": " 1 "}),
        ("f<arg_key>a</arg_key><arg_value>1</arg_value>", {"a": "1"}),
        ("f<arg_key>a</arg_key><arg_value>1</tool_call>", {"a": "1"}),
        ("f<arg_key>n</arg_key><arg_value>many</arg_value></tool_call>", {"n": "many"}),
        ('{"name": "f", "arguments": {"a": "1"}}</tool_call>', {"a": "1"}),
    ],
)
def test_a_call_that_glm_writes_loosely_is_still_json(speaker, text, arguments):
    exchange = speaker("glm").ask(tools=[tool("f", having(a=STRING, n=NUMBER))])
    assert exchange.calls(f"</think><tool_call>{text}") == [("f", arguments)]


def test_a_call_that_the_length_cuts_does_not_look_whole(speaker):
    exchange = speaker("glm").ask(tools=[tool("f", having(a=STRING, n=NUMBER))])
    read = exchange.read(glm("1").removesuffix("</tool_call>"), finish="length")
    assert read.calls[0].arguments == '{"a": "1"'


MANY = {f"k{number}": 1 for number in range(70)}
# A schema, and arguments of which jsonschema says whether they fit.
OBJECTS = [
    (having(a=STRING, b=NUMBER), [{"b": 1, "a": ""}, {"a": "x"}, {}, {"a": "x", "b": "y"}, {"a": "", "b": 1, "c": 1}]),
    ({"properties": {"a": NUMBER, "b": False}}, [{}, {"z": "x", "a": 1}, {"a": "x"}, {"b": 1}]),
    (
        {"oneOf": [having(t={"const": "x"}, n=NUMBER), having(t={"const": "y"})]},
        [{"t": "y"}, {"t": "x"}, {"n": 1, "t": "x"}],
    ),
    ({"allOf": [{"properties": {"a": NUMBER}}, having(a={"minimum": 5})]}, [{"a": 5}, {"a": 4}, {}]),
    ({"patternProperties": {"^n_": NUMBER}, "additionalProperties": False}, [{"n_a": 1}, {"n_a": "x"}, {"a": 1}]),
    ({"const": {"a": "x"}}, [{"a": "x"}, {"a": "y"}, {}]),
    (
        having(a=NUMBER, b=NUMBER) | {"required": [], "minProperties": 1, "maxProperties": 1},
        [{}, {"b": 1}, {"a": 1, "b": 1}],
    ),
    (having(**dict.fromkeys(MANY, NUMBER)), [dict(list(MANY.items())[63:]) | MANY, dict(list(MANY.items())[:69])]),
    (having(**dict.fromkeys(MANY, NUMBER)) | {"required": ["k69"]}, [MANY, {"k68": 1}]),
    (having(a={"maxLength": 2}), [{"a": value} for value in ("ab", "abc", 10115, -0.5, False, None, [1], {})]),
    (having(), [{}, {"a": 1}]),
]
STRINGS = [
    ({"pattern": r"^(a|b$)|c\d$|(?:^x)y"}, ["a!", "b", "b!", "!c1", "c1!", "xy!", "!xy", ""]),
    ({"pattern": "^(?=.*[0-9])[a-z0-9/]+$", "maxLength": 3}, ["a/1", "abc", "abc1"]),
    ({"pattern": r"(?i)^a[|)(]+\)$"}, ["A|))", "a)", "ba|)"]),
    ({"maxLength": 100_000}, ["a < b </a> <", ""]),
    ({"minLength": 2, "maxLength": 2}, ["你🦩", "\n\n", "a", "abc"]),
    ({"format": "date"}, ["2024-02-29", "2000-02-29", "1900-02-29", "2023-04-31", "2023-12-31"]),
    ({"format": "ipv4"}, ["10.0.0.255", "10.0.0.256"]),
    ({"format": "ipv6"}, ["::", "fe80::1:2", "1:2:3:4:5:6:7:8", "1::2::3", "1:2:3:4::5:6:7:8"]),
    ({"format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000", "123e4567"]),
    ({"format": "email"}, ["a.b+c@example.org", "nobody"]),
]
OBJECTS += [(having(a=STRING | rules), [{"a": text} for text in texts]) for rules, texts in STRINGS]


@pytest.mark.parametrize(("name", "special"), WRITERS)
def test_the_grammar_takes_just_the_arguments_that_fit(speaker, name, special):
    for schema, samples in OBJECTS:
        exchange = speaker(name, special).ask(tools=[tool("f", schema, True)], tool_choice="required", thinking=True)
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for arguments in samples:
            reply = reply_of(speaker(name, special), arguments)
            assert exchange.accepts(reply) == validator.is_valid(arguments), (schema, arguments)
            assert not validator.is_valid(arguments) or calls_of(exchange.read(reply)) == [("f", arguments)]


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        ("time", "23:59:01.5+02:00", "24:00:00Z"),
        ("date-time", "2026-01-31T08:00:00Z", "2026-01-31 08:00"),
        ("duration", "P1DT2H", "P"),
        ("hostname", "a-b.example.org", "-a.org"),
        ("uri", "https://example.org/a%20b?c=d#e", "example org"),
    ],
)
def test_a_bare_string_is_held_to_its_format(speaker, form, good, bad):
    exchange = speaker("glm").ask(tools=[tool("f", having(a=STRING | {"format": form}), strict=True)])
    assert exchange.accepts(glm(good)) and not exchange.accepts(glm(bad))


def test_a_strict_schema_that_cannot_be_enforced_is_refused_by_its_keyword(speaker):
    with pytest.raises(ApiError, match="minProperties"):
        speaker("glm").ask(tools=[tool("f", {"minProperties": 2}, strict=True)])


@pytest.mark.parametrize(("name", "special"), WRITERS)
@pytest.mark.parametrize("rules", ['start: ("+" /.+/ LF)+\n%import common.LF', 'start: "+" /[^\\n]/* "\\n" start?'])
def test_a_custom_tools_input_is_bare_and_fits_its_grammar(speaker, name, special, rules):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": rules}}
    tools = [{"type": "custom", "custom": {"name": "f", "format": grammar}}]
    exchange = speaker(name, special).ask(tools=tools, thinking=True)
    text = '+say "é\\n" </b>\n+\t1\n'
    reply = reply_of(speaker(name, special), {"input": text})
    assert exchange.accepts(reply) and exchange.read(reply).calls[0].arguments == text
    assert not exchange.accepts(reply_of(speaker(name, special), {"input": "-a\n"}))


def test_a_checkpoint_keeps_the_format_and_an_older_one_is_still_read(speaker):
    options = speaker("v3.2").ask(tools=[tool("f", having(a=STRING))]).job.parsing
    stored = json.loads(json.dumps(msgspec.to_builtins(options)))
    assert msgspec.convert(stored, ParseOptions) == options
    del stored["think_tags"], stored["tool_format"]["pairs"], stored["tool_format"]["padding"]
    assert msgspec.convert(stored, ParseOptions).think_tags.close == "</think>"
