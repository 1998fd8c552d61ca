"""A random model writes noise, so any form in its replies comes from the grammar."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import tiny
from servers import wait_for

HELLO = [{"role": "user", "content": "Hello"}]
WORD = {"type": "string", "maxLength": 6}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(colour={"enum": ["red", "grün", 7, None]}, on={"type": "boolean"}),
    record(at={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(x={"type": "number", "maximum": 9}, y=WORD)}},
    record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    {
        "type": "array",
        "items": record(id={"type": "string", "pattern": "^[A-C]{2}-[0-9]$"}),
        "minItems": 1,
        "maxItems": 3,
    },
    {"type": "array", "prefixItems": [{"const": "a"}, WORD], "items": False, "minItems": 2},
    record(day={"type": "string", "format": "date"}),
    {"oneOf": [record(kind={"const": "a"}), record(kind={"const": "b"}, size=WORD)]},
    {"type": "object", "properties": {"a": WORD, "b": WORD}, "additionalProperties": False},
    {"type": "object"},
]
BOUNDED = {0, 1, 4, 5, 6, 7, 8}  # The others allow replies of any length.


def ask(server, **fields):
    status, reply = server.request("/v1/chat/completions", {"messages": HELLO, "max_tokens": 150, "seed": 0} | fields)
    assert status == 200, reply
    return reply["choices"][0]


def shaped(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **more}}}


def test_100_sampled_replies_validate_or_end_with_length(server):
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(lambda seed: ask(server, seed=seed, **shaped(SCHEMAS[seed % 10])), range(100)))
    finished = [(seed, reply) for seed, reply in enumerate(replies) if reply["finish_reason"] != "length"]
    assert {seed for seed, _ in finished} >= {seed for seed in range(100) if seed % 10 in BOUNDED}
    for seed, reply in finished:
        jsonschema.validate(json.loads(reply["message"]["content"]), SCHEMAS[seed % 10])


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": "a/[0-9]{3}"}}, "a/[0-9]{3}"),
        ({"structured_outputs": {"choice": ['say "é"', "b\n"]}}, 'say "é"|b\n'),
        ({"structured_outputs": {"json": {"enum": [1, 2]}}, "ignore_eos": True, "min_tokens": 9}, "[12]"),
        ({"guided_json": '{"const": [true]}'}, r"\[true\]"),
        ({"guided_regex": "x+y"}, "x+y"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'root ::= "(" [a-c] ")"'}, r"\([a-c]\)"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, "[{]"),
    ],
)
def test_vllms_fields_hold_a_completion_to_their_form(server, fields, pattern):
    assert re.fullmatch(pattern, server.complete("Hello", seed=1, **{"max_tokens": 60} | fields)["text"])


def test_a_schema_applies_after_the_reasoning(server):
    def ids(text):
        return server.request("/tokenize", {"prompt": text})[1]["tokens"]

    # Only these letters, each at most once, so that it comes to close the think block.
    lure = {"logit_bias": dict.fromkeys(ids("</think>"), 100), "frequency_penalty": 2, "temperature": 0.3}
    fields = {"chat_template_kwargs": {"thinking": True}, **shaped({"const": {"a": 1}})}
    message = ask(server, **lure, **fields | {"max_tokens": 20})["message"]
    assert message["reasoning"] == message["reasoning_content"] != ""
    assert set(message["reasoning"]) <= set("</think>") and '{"a": 1}'.startswith(message["content"])


def test_a_budget_ends_the_reasoning_where_it_would_have_stood_and_the_schema_follows(server):
    fields = {"thinking": True, "return_token_ids": True, "temperature": 0, **shaped({"const": {"a": 1}})}
    fields["logit_bias"] = dict.fromkeys(tiny.byte_tokenizer().encode("abc"), 50)
    endless = ask(server, **fields | {"max_tokens": 30})
    cut = ask(server, thinking_token_budget=20, **fields)
    assert cut["message"]["reasoning"] == endless["message"]["reasoning"][:20]
    assert (cut["message"]["content"], cut["finish_reason"]) == ('{"a": 1}', "stop")
    wait_for(server.idle)


def test_required_calls_resolve_each_tools_own_definitions(server):
    schemas = {
        name: record(value={"$ref": "#/$defs/own"}) | {"$defs": {"own": own}}
        for name, own in {"flag": {"type": "boolean"}, "word": WORD}.items()
    }
    tools = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()]
    called = set()
    for seed in range(8):
        reply = ask(
            server, tools=tools, tool_choice="required", parallel_tool_calls=False, stop="\n", seed=seed, temperature=3
        )
        if reply["finish_reason"] == "tool_calls":
            [call] = reply["message"]["tool_calls"]
            jsonschema.validate(json.loads(call["function"]["arguments"]), schemas[call["function"]["name"]])
            called.add(call["function"]["name"])
    assert called == {"flag", "word"}


def test_a_long_chain_of_references_brings_nothing_down(server):
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(4000)}
    assert (
        ask(server, max_tokens=1, **shaped({"$ref": "#/$defs/d0", "$defs": links | {"d4000": {}}}))["message"][
            "content"
        ]
        == "["
    )


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (shaped({"type": "nonsense"}, strict=True), "type at # cannot be enforced"),
        (shaped({"$ref": "#/$defs/absent"}, strict=True), "ref at # cannot be enforced"),
        (shaped({"type": "array", "uniqueItems": True}, strict=True), "uniqueItems"),
        (shaped(nested(70)), "limit of 64"),
        (shaped({"const": "x" * 2**20}), "1 MiB"),
        ({"guided_regex": "("}, "guided_regex cannot be enforced"),
        ({"guided_grammar": "root ::= ("}, "cannot be"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "cannot be used together"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"type": "web_search"}}, "'web_search' is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url' is not supported"),
        ({"logit_bias": {"300": 1}}, "token ID 300"),
        ({"messages": HELLO * 100_000}, "limit of 100,000"),
        ({"guided_regex": "a?" * 20000}, "at most 8192"),
        ({"tool_choice": {"type": "function", "function": {}}}, "function.name: Field required"),
        ({"prompt_logprobs": 1}, "prompt_logprobs cannot be streamed"),
        ({"n": 129}, "n: "),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"best_of": 3}, "best_of is not supported"),
        ({"messages": [{"role": "user", "content": "word " * 5_000_000}]}, "your prompt has more than"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_honoured_is_a_400_before_the_stream_begins(server, fields, words):
    status, reply = server.request("/v1/chat/completions", {"messages": HELLO, "stream": True} | fields)
    assert status == 400 and words in reply["error"]["message"], reply
