"""Tools, schemas and histories as agents send them to chat completions."""

import json

import openai
import pydantic
import pytest
from scripted import calling

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
LINES = 'start: ("+" /.+/ LF)+\n%import common.LF'
PATCH = {"name": "patch", "format": {"type": "grammar", "grammar": {"syntax": "lark", "definition": LINES}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
ASKED = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "weather", "arguments": "{}"}}]}


def ask(server, reply="Yes.", messages=HELLO, **fields):
    server.say(reply)
    return server.client.chat.completions.create(model="model", messages=messages, **fields).choices[0]


def forbids(server, reply, **fields):
    with pytest.raises(openai.BadRequestError, match="The grammar forbids"):
        ask(server, reply, **fields)
    return True


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.mark.parametrize("hosted", [{"type": "web_search"}, {"type": "builtin_function", "function": {"name": "$w"}}])
def test_a_hosted_tool_is_left_out_unless_it_is_forced(scripted, hosted):
    ask(scripted, tools=[WEATHER])
    alone = scripted.prompt
    ask(scripted, tools=[hosted, WEATHER])
    assert scripted.prompt == alone
    with pytest.raises(openai.BadRequestError, match=f"'{hosted['type']}' is not supported"):
        ask(scripted, tools=[hosted, WEATHER], tool_choice=hosted)


def test_a_request_that_offers_tools_is_expected_to_return(scripted):
    ask(scripted)
    ask(scripted, tools=[WEATHER])
    assert [submit.returns for submit in scripted.router.submits] == [False, True]


def test_only_allowed_tools_are_called_and_the_prompt_stays_the_same(scripted):
    tools = [WEATHER, CLOCK]
    ask(scripted, tools=tools)
    plain = scripted.prompt
    only_clock = {"tools": tools, "tool_choice": allowed("auto", CLOCK)}
    assert ask(scripted, "No need.", **only_clock).message.content == "No need."
    assert scripted.prompt == plain
    message = ask(scripted, "Well. " + calling("clock", "{}") * 2, **only_clock).message
    assert (message.content, [call.function.name for call in message.tool_calls]) == ("Well.", ["clock"] * 2)
    assert forbids(scripted, "Well. " + calling("weather", '{"city": "Oslo"}'), **only_clock)
    assert forbids(scripted, "No need.", tools=tools, tool_choice=allowed("required", CLOCK))


def test_where_no_allowed_tool_can_be_called_the_reply_is_text(scripted):
    fields = {"tools": [WEATHER], "tool_choice": allowed("auto", {"type": "web_search"})}
    assert ask(scripted, "a < b", **fields).message.content == "a < b"
    assert forbids(scripted, "Well. " + calling("weather", '{"city": "Oslo"}'), **fields)


def test_a_strict_tool_is_held_to_its_schema_amid_free_text_and_others_are_not(scripted):
    fields = {"tools": [{"function": WEATHER["function"] | {"strict": True}}, CLOCK], "reasoning_effort": "high"}
    reply = "Hm <tool_call>.</think>a < b\n" + calling("weather", '{"city": "Oslo"}') + calling("clock", '{"any": 1}')
    assert [call.function.arguments for call in ask(scripted, reply, **fields).message.tool_calls] == [
        '{"city": "Oslo"}',
        '{"any": 1}',
    ]
    assert forbids(scripted, "Hm.</think>" + calling("weather", '{"city": 1}'), **fields)


def test_a_custom_tool_gets_text_that_fits_its_grammar_and_takes_it_back(scripted):
    text = '+say "é\\n" 🦩 </tool_call>\n+\tb\n'
    reply = calling("patch", json.dumps({"input": text}, ensure_ascii=False))
    tools = [{"type": "custom", "custom": PATCH}]
    message = ask(scripted, reply, tools=tools).message
    assert [(call.type, call.custom.name, call.custom.input) for call in message.tool_calls] == [
        ("custom", "patch", text)
    ]
    assert json.dumps(LINES)[1:-1] in scripted.prompt
    scripted.say(reply)
    chunks = scripted.client.chat.completions.create(model="model", messages=HELLO, tools=tools, stream=True)
    pieces = [call.custom["input"] for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert "".join(pieces) == text and len(pieces) > 3
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Done."}
    ask(scripted, messages=[*HELLO, message.model_dump(), result], tools=tools)
    assert reply in scripted.prompt
    assert forbids(scripted, calling("patch", '{"input": "-a\\n"}'), tools=tools)


def test_the_older_functions_get_the_older_reply(scripted):
    fields = {"functions": [WEATHER["function"]], "function_call": {"name": "weather"}}
    reply = calling("weather", '{"city": "Oslo"}')
    choice = ask(scripted, reply, **fields)
    assert (choice.finish_reason, choice.message.function_call.arguments) == ("function_call", '{"city": "Oslo"}')
    result = {"role": "function", "name": "weather", "content": "Rain."}
    ask(scripted, messages=[*HELLO, choice.message.model_dump(), result], functions=fields["functions"])
    assert f"{reply}<|im_end|>\n<|im_start|>tool\nRain." in scripted.prompt


def test_the_older_and_newer_ways_to_force_a_call_each_hold_with_the_others_tools(scripted):
    assert forbids(scripted, "No need.", tools=[WEATHER], function_call={"name": "weather"})
    assert forbids(scripted, "No need.", functions=[WEATHER["function"]], tool_choice="required")
    with pytest.raises(openai.BadRequestError, match="cannot be used together"):
        ask(scripted, tools=[WEATHER], function_call="none", tool_choice="required")


@pytest.mark.parametrize(
    "later",
    [
        [ASKED, {"role": "tool", "tool_call_id": "a", "content": [IMAGE]}],
        [ASKED, {"role": "tool", "tool_call_id": "a", "content": "Below."}, {"role": "user", "content": [IMAGE]}],
        [{"role": "function", "name": "weather", "content": "Below."}, {"role": "user", "content": [IMAGE]}],
        [{"role": "user", "content": [IMAGE]}, {"role": "user", "content": "Never mind."}],
    ],
    ids=["in a result", "after a result", "after an older result", "in an earlier turn"],
)
def test_the_model_reads_that_an_image_was_left_out(scripted, later):
    ask(scripted, messages=HELLO + later)
    assert "[The image that was here is left out" in scripted.prompt


def test_a_user_who_has_just_sent_an_image_is_told(scripted):
    with pytest.raises(openai.BadRequestError, match="'image_url' is not supported"):
        ask(scripted, messages=[{"role": "user", "content": [IMAGE]}])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [CLOCK, {"type": "function", "function": {"name": "a b"}}]}, "tools.1.function.name"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools.0.custom.name"),
        ({"tools": [{"function": {}, "custom": None}]}, "tools.0.function.name"),
        ({"messages": [*HELLO, {"role": "user", "content": [IMAGE]}]}, "messages.1.content"),
    ],
)
def test_a_refusal_gives_the_path_of_the_field_at_fault(scripted, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(scripted, **fields)
    assert caught.value.param == param


def call_of(arguments, kind="function"):
    return {"role": "assistant", "tool_calls": [{"type": kind, "function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("turn", "read"),
    [
        (call_of('{"city": "Osl'), "Osl"),
        (call_of("[1707]"), "1707"),
        (call_of('{"n": ' + "7" * 120), "7" * 120),
        (call_of('{"n": ' + "7" * 120 + "}"), "7" * 120),
        (call_of('{"q": "owls"}', "builtin_function"), "owls"),
        ({"role": "tool", "tool_call_id": "unknown", "content": "Orphan"}, "Orphan"),
        ({"role": "assistant", "content": None, "refusal": "I will not."}, "I will not."),
        ({"role": "assistant", "content": "No call", "function_call": {}}, "No call"),
        ({"role": "assistant", "content": "Spoken", "audio": {"id": "audio_1"}}, "Spoken"),
    ],
)
def test_no_turn_that_was_once_returned_ends_a_conversation(scripted, turn, read):
    assert ask(scripted, messages=[*HELLO, turn, *HELLO]).message.content == "Yes."
    assert read in scripted.prompt


class Sum(pydantic.BaseModel):
    n: int = pydantic.Field(description="The total")


def test_the_model_is_shown_its_schema_once(scripted, scripted_with):
    lists = scripted_with(chat_template="{{ response_format | tojson if response_format }}{{ messages[0].content }}")
    for server in (scripted, lists):
        server.say('{"n": 4}')
        reply = server.client.chat.completions.parse(model="model", messages=HELLO, response_format=Sum)
        assert reply.choices[0].message.parsed == Sum(n=4)
        assert server.prompt.count("The total") == 1
    assert "Write your answer" not in lists.prompt


@pytest.mark.parametrize(
    ("schema", "shown"), [(None, "A tally"), ({"type": "object", "description": "Of owls"}, "A tally\\n\\nOf owls")]
)
def test_the_model_is_shown_a_formats_description(scripted, schema, shown):
    named = {"name": "reply", "description": "A tally", "schema": schema}
    ask(scripted, "{}", response_format={"type": "json_schema", "json_schema": named})
    assert f'"description": "{shown}"' in scripted.prompt


def test_the_schema_follows_a_result_only_if_that_is_written_as_text(scripted, scripted_with):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c1", "content": "It makes four."}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]
    without_tools = scripted_with(chat_template=None)
    for server in (scripted, without_tools):
        server.say('{"n": 4}')
        server.client.chat.completions.parse(model="model", messages=messages, response_format=Sum)
        assert server.prompt.count("The total") == 1
    assert scripted.prompt.index("The total") < scripted.prompt.index("It makes four.")
    assert without_tools.prompt.index("The total") > without_tools.prompt.index("</tool_response>")


def test_another_schema_leaves_the_conversation_cached(scripted):
    messages = [{"role": "user", "content": "word " * 100}]
    for value in (1, 2):
        scripted.say(str(value))
        fields = {"model": "model", "messages": messages, "extra_body": {"guided_json": {"const": value}}}
        usage = scripted.client.chat.completions.create(**fields).usage
    assert usage.prompt_tokens_details.cached_tokens > 100


def test_a_schema_that_would_crowd_out_the_conversation_is_enforced_unseen(scripted):
    names = [f"name {number}" for number in range(3000)]
    assert ask(scripted, '"name 7"', extra_body={"guided_json": {"enum": names}}).message.content == '"name 7"'
    assert "name 7" not in scripted.prompt


def test_a_keyword_that_cannot_be_enforced_is_refused_only_if_strict(scripted):
    def shaped(strict):
        schema = {"name": "reply", "schema": {"type": "array", "uniqueItems": True}, "strict": strict}
        return {"type": "json_schema", "json_schema": schema}

    assert ask(scripted, "[1]", response_format=shaped(False)).message.content == "[1]"
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        ask(scripted, "[1]", response_format=shaped(True))
