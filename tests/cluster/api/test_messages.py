"""Replies of /v1/messages, as Anthropic's SDK reads them."""

import asyncio
import json

import anthropic
import pydantic
import pytest
from messaging import ASKED, CITY, HI, WEATHER, assistant, result, sdk, streamed, text, user, whole
from scripted import calling

from latentserve.cluster.api.anthropic import messages
from latentserve.cluster.api.anthropic.content import ContentStream
from latentserve.cluster.ingress import reply
from latentserve.cluster.ingress.outputs import Delta, FinishReason
from latentserve.cluster.text.calls import Call

both_ways = pytest.mark.parametrize("ask", [whole, streamed])
ADAPTIVE = {"type": "adaptive"}
PARIS = calling("weather", '{"city": "Paris"}')


def events_of(server, **fields):
    body = server.http.post("/v1/messages", json=ASKED | {"stream": True} | fields).text
    lines = [each.split("\n") for each in body.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in lines]
    assert [name for name, _ in lines] == [f"event: {event['type']}" for event in events]
    return events


def test_a_reply_has_its_text_its_usage_and_the_name_that_was_asked_for(scripted):
    scripted.say("Hello there.")
    message = sdk(scripted).messages.create(**ASKED, system="Be brief.")
    assert scripted.prompt == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert [block.text for block in message.content] == ["Hello there."]
    assert (message.model, message.stop_reason, message.stop_sequence) == ("claude-sonnet-4-6", "end_turn", None)
    assert (message.usage.input_tokens, message.usage.output_tokens) == (len(scripted.submit.prompt), 4)
    assert message._request_id


def test_a_stream_opens_and_closes_each_block_in_turn(scripted):
    scripted.say(f"Hm.</think>Wait.\n{PARIS}")
    events = events_of(scripted, thinking=ADAPTIVE, tools=[WEATHER])
    for event in events:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    kinds = [(event.get("index"), event.get("delta", {}).get("type", event["type"])) for event in events]
    assert list(dict.fromkeys(kinds)) == [
        (None, "message_start"),
        (0, "content_block_start"), (0, "thinking_delta"), (0, "signature_delta"), (0, "content_block_stop"),
        (1, "content_block_start"), (1, "text_delta"), (1, "content_block_stop"),
        (2, "content_block_start"), (2, "input_json_delta"), (2, "content_block_stop"),
        (None, "message_delta"), (None, "message_stop"),
    ]  # fmt: skip
    assert events[0]["message"]["content"] == []


def test_text_between_calls_waits_for_the_end_of_the_first():
    stream = ContentStream(hides_thinking=False, eager_tools=set())
    first = Delta(0, calls=[Call(0, '{"a"', "call_0", "f")])
    merged = Delta(0, text="And", calls=[Call(0, ": 1}"), Call(1, "{}", "call_1", "g")], finish=FinishReason.TOOL_CALLS)
    deltas = [event["delta"] for each in (first, merged) for event in stream.write(each) if "delta" in event]
    assert [delta.get("text") or delta["partial_json"] for delta in deltas] == ['{"a": 1}', "And", "{}"]


def test_a_silent_stream_begins_and_pings(scripted, monkeypatch):
    send = scripted.router._send

    async def send_late(outputs, sink):
        await asyncio.sleep(0.2)
        await send(outputs, sink)

    monkeypatch.setattr(scripted.router, "_send", send_late)
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(messages, "KEEP_ALIVE_SECONDS", 0.01)
    assert [event["type"] for event in events_of(scripted)[:2]] == ["message_start", "ping"]


@both_ways
def test_a_turn_of_thinking_and_calls_goes_back_as_the_model_wrote_it(scripted, ask):
    scripted.say(f"Look it up.</think>Wait.{PARIS}" + calling("weather", '{"city": "Köln"}'))
    first = ask(scripted, thinking=ADAPTIVE, tools=[WEATHER])
    thinking, words, *calls = first.content
    assert (thinking.thinking, words.text, first.stop_reason) == ("Look it up.", "Wait.", "tool_use")
    assert [(call.name, call.input["city"]) for call in calls] == [("weather", "Paris"), ("weather", "Köln")]
    assert thinking.signature and calls[0].id != calls[1].id
    assert 0 < first.usage.output_tokens_details.thinking_tokens < first.usage.output_tokens

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain"} for call in calls]
    ask(scripted, tools=[WEATHER], messages=[*HI, assistant(*first.content), user(*results)])
    assert f"<think>Look it up.</think>Wait.{PARIS}" in scripted.prompt
    assert scripted.prompt.count("<|im_start|>tool\nRain<|im_end|>") == 2


@both_ways
@pytest.mark.parametrize("hiding", [{"thinking": ADAPTIVE | {"display": "omitted"}}, {"reasoning": {"exclude": True}}])
def test_omitted_thinking_reaches_the_model_again_but_not_the_reader(scripted, ask, hiding):
    scripted.say("Größe?</think>Yes.")
    first = ask(scripted, extra_body={"thinking": ADAPTIVE} | hiding)
    assert first.content[0].thinking == ""
    ask(scripted, messages=[*HI, assistant(*first.content), *HI])
    assert "<think>Größe?</think>Yes." in scripted.prompt


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"thinking": {"type": "adaptive", "display": None}}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, False),
        ({"thinking": {"type": "between_tools"}, "output_config": {"effort": "low"}}, False),
        ({"output_config": {"effort": "xhigh"}}, True),
        ({"enable_thinking": True}, True),
        ({"thinking": True}, True),
        ({"chat_template_kwargs": {"thinking": True}}, True),
    ],
)
def test_every_spelling_switches_thinking(scripted, fields, thinks):
    assert scripted.http.post("/v1/messages", json=ASKED | fields).status_code == 200
    assert scripted.prompt.endswith("<think>") == thinks


@both_ways
def test_a_spent_budget_closes_the_thinking(scripted, ask):
    scripted.say("one " * 50, "Four.")
    thinking, answer = ask(scripted, thinking={"type": "enabled", "budget_tokens": 5}).content
    assert (thinking.thinking.split(), answer.text) == (["one"] * 5, "Four.")


def test_a_request_is_submitted_as_the_same_chat_would_be(scripted):
    shared = {"model": "model", "max_tokens": 50, "messages": HI, "temperature": 0.5, "top_k": 7, "min_p": 0.1}
    shared |= {"seed": 3, "cache_salt": "ours", "logit_bias": {"5": 1}}
    function = {"name": "weather", "description": "Today's weather.", "parameters": CITY, "strict": True}
    chat = {"thinking_token_budget": 20, "enable_thinking": True, "tools": [{"function": function}]}
    own = {"thinking": {"type": "enabled", "budget_tokens": 20}, "tools": [WEATHER | {"strict": True}]}
    scripted.say("Hm.</think>Yes.", "Hm.</think>Yes.")
    assert scripted.http.post("/v1/chat/completions", json=shared | chat).status_code == 200
    assert scripted.http.post("/v1/messages", json=shared | own).status_code == 200
    expected, found = scripted.router.submits
    assert (found.prompt, found.sampling, found.scope) == (expected.prompt, expected.sampling, expected.scope)


@both_ways
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"city": "two\nlines"}', {"city": "two\nlines"}),
        ('{"city": Paris}', {"INVALID_JSON": '{"city": Paris}'}),
        ('{"city": "\\ud800"}', {"INVALID_JSON": '{"city": "\\ud800"}'}),
        ('{"n": 1e999}', {"INVALID_JSON": '{"n": 1e999}'}),
        ('"[1]"', {"INVALID_JSON": "[1]"}),
    ],
)
def test_broken_arguments_are_an_object_that_can_be_sent_back(scripted, ask, arguments, expected):
    scripted.say(calling("weather", arguments))
    [call] = ask(scripted, tools=[WEATHER]).content
    assert call.input == expected
    assert ask(scripted, tools=[WEATHER], messages=[*HI, assistant(call), user(result(0, "No"))]).content


@both_ways
@pytest.mark.parametrize("is_eager", [False, True])
def test_a_call_that_max_tokens_cuts_keeps_only_its_finished_values(scripted, ask, is_eager):
    scripted.say(calling("weather", json.dumps({"city": "Paris", "note": "word " * 100})))
    message = ask(scripted, tools=[WEATHER | {"eager_input_streaming": is_eager}], max_tokens=50)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"city": "Paris"})


def test_eager_arguments_come_in_pieces_for_as_long_as_they_are_json(scripted):
    tools = [WEATHER | {"eager_input_streaming": True}]
    scripted.say(calling("weather", '{"city": "' + "a line\n" * 200 + '"}'))
    deltas = [event["delta"] for event in events_of(scripted, tools=tools, max_tokens=900) if "delta" in event]
    pieces = [delta["partial_json"] for delta in deltas[:-1]]
    assert len(pieces) > 20 and json.loads("".join(pieces)) == {"city": "a line\n" * 200}
    scripted.say(calling("weather", '{"city": "Paris", "note": "a few more words", "day": Monday}'))
    assert streamed(scripted, tools=tools).content[0].input["city"] == "Paris"


@both_ways
def test_a_stop_sequence_is_named_and_left_out(scripted, ask):
    scripted.say("One two END three")
    message = ask(scripted, stop_sequences=["four", "END"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("One two ", "stop_sequence", "END")


@both_ways
def test_a_full_context_is_told_apart_from_max_tokens(scripted_with, ask):
    server = scripted_with(max_context=256, api_key="secret")
    server.say("word " * 300, "word " * 300)
    assert ask(server, max_tokens=10).stop_reason == "max_tokens"
    message = ask(server, max_tokens=32000)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.output_tokens == 256


@both_ways
def test_max_tokens_of_0_only_fills_the_cache(scripted, ask):
    message = ask(scripted, max_tokens=0)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)


def test_a_billing_header_that_changes_leaves_the_prefix_cached(scripted):
    def system(mark):
        rules = text("Follow the rules. " * 20, cache_control={"type": "ephemeral"})
        return [text(f"x-anthropic-billing-header: cc_version=2.1.0; cch={mark};"), rules]

    first = whole(scripted, system=system("1a"))
    events = events_of(scripted, system=system("2b"))
    total = first.usage.input_tokens
    for usage in (events[0]["message"]["usage"], events[-2]["usage"]):
        assert usage["cache_read_input_tokens"] == (total - 1) // 16 * 16
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"] == total
    assert "billing" not in scripted.prompt


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_call_is_held_to_its_schema(scripted, choice):
    scripted.say(PARIS, "No.", calling("weather", '{"city": 7}'))
    assert whole(scripted, tools=[WEATHER], tool_choice=choice).content[0].input == {"city": "Paris"}
    for _ in range(2):
        with pytest.raises(anthropic.BadRequestError, match="The grammar forbids"):
            whole(scripted, tools=[WEATHER], tool_choice=choice)


def test_tool_choice_can_allow_one_call_or_none(scripted):
    scripted.say(PARIS * 2, "No.", PARIS)
    one = whole(scripted, tools=[WEATHER], tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    none = whole(scripted, tools=[WEATHER], tool_choice={"type": "none"})
    assert [[block.type for block in each.content] for each in (one, none)] == [["tool_use"], ["text"]]
    with pytest.raises(anthropic.BadRequestError, match="The grammar forbids"):
        whole(scripted, tools=[WEATHER], tool_choice={"type": "none"})


def test_a_format_is_enforced_under_both_its_names(scripted):
    class Place(pydantic.BaseModel):
        city: str

    scripted.say('{"city": "Oslo"}', "Oslo")
    assert sdk(scripted).messages.parse(**ASKED, output_format=Place).parsed_output == Place(city="Oslo")
    with pytest.raises(anthropic.BadRequestError, match="The grammar forbids"):
        whole(scripted, extra_body={"output_format": {"type": "json_schema", "schema": CITY}})


def test_count_tokens_gives_the_prompt_that_a_reply_would_have(scripted):
    fields = {"model": "model", "messages": HI, "system": "Be brief.", "tools": [WEATHER], "thinking": ADAPTIVE}
    whole(scripted, **fields)
    assert sdk(scripted).messages.count_tokens(**fields).input_tokens == len(scripted.submit.prompt)


def test_the_model_is_listed_and_stands_for_any_claude(scripted_with):
    models = sdk(scripted_with(max_context=256, api_key="secret")).models
    assert [(model.id, model.max_input_tokens) for model in models.list()] == [("model", 256)]
    assert models.retrieve("claude-haiku-4-5").id == "model"
