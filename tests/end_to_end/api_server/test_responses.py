"""The openai client's own helpers, with its strict validation on."""

import itertools
import json
from typing import Literal

import openai
import pydantic
import pytest
from conversing import ENDLESS, TEXT, WEATHER, saying, writing
from servers import wait_for


@pytest.fixture(scope="module")
def responses(server):
    return server.strict.responses


def prompt_tokens(server, messages, **fields):
    return len(server.request("/tokenize", {"messages": messages} | fields)[1]["tokens"])


def test_a_later_response_continues_an_earlier_one_from_its_cached_prefix(server, responses):
    first = responses.create(model=server.model, input=TEXT * 3, text=writing("é"), metadata={"a": "b"})
    assert (first.status, first.output_text, responses.retrieve(first.id)) == ("completed", '"é"', first)
    second = responses.create(model=server.model, input="More", previous_response_id=first.id, text=writing(2))
    said = [("user", TEXT * 3), ("assistant", '"é"'), ("user", "More")]
    messages = [{"role": role, "content": text} for role, text in said]
    assert second.usage.input_tokens == prompt_tokens(server, messages, response_format=saying(2))
    question = prompt_tokens(server, messages[:1], add_generation_prompt=False)
    assert second.usage.input_tokens_details.cached_tokens > question - 18
    assert [item.content[0].text for item in responses.input_items.list(first.id)] == [TEXT * 3]
    responses.delete(first.id)
    unstored = responses.create(model=server.model, input="a", store=False, text=writing(1))
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)


def test_stream_and_parse_give_the_same_typed_answer(server, responses):
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "grün"]

    ask = {"model": server.model, "input": "Colour?", "text_format": Answer, "temperature": 0}
    with responses.stream(**ask) as stream:
        events = list(stream)
    assert [name.removeprefix("response.") for name, _ in itertools.groupby(event.type for event in events)] == [
        "created", "in_progress", "output_item.added", "content_part.added", "output_text.delta", "output_text.done",
        "content_part.done", "output_item.done", "completed",
    ]  # fmt: skip
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert stream.get_final_response().output_parsed == responses.parse(**ask).output_parsed is not None


def test_a_call_and_its_output_reach_the_prompt_by_value_by_reference_and_by_chain(server, responses):
    ask = {"model": server.model, "tools": [{"type": "function", **WEATHER}]}
    question = [{"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]}]
    with responses.stream(**ask, input=question, tool_choice={"type": "function", "name": "weather"}) as stream:
        [call] = (first := stream.get_final_response()).output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Zürich"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Drizzle."}
    ways = [
        {"input": [*question, call.to_dict(), result]},
        {"input": [*question, {"type": "item_reference", "id": call.id}, result]},
        {"input": [result], "previous_response_id": first.id},
    ]
    replies = [responses.create(**ask, **way, max_output_tokens=1) for way in ways]
    calls = [{"id": call.call_id, "function": {"name": "weather", "arguments": call.arguments}}]
    chat = [*question, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "Drizzle."}]
    assert {reply.usage.input_tokens for reply in replies} == {
        prompt_tokens(server, chat, tools=[{"function": WEATHER}])
    }
    kinds = [item.type for item in responses.input_items.list(replies[1].id, order="asc", limit=2)]
    assert kinds == ["message", "function_call", "function_call_output"]


def test_reasoning_is_an_item_and_a_limit_leaves_the_response_incomplete(server, responses):
    ask = {"model": server.model, "input": "Think.", "reasoning": {"effort": "high"}, "max_output_tokens": 20}
    events = list(responses.create(**ask, stream=True, extra_body=ENDLESS | {"seed": 1}))
    response, thought = events[-1].response, [e.delta for e in events if e.type == "response.reasoning_text.delta"]
    assert (events[-1].type, response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [(item.type, item.content[0].text) for item in response.output] == [("reasoning", "".join(thought))]
    assert response.usage.output_tokens_details.reasoning_tokens == 20


def test_a_conversation_gathers_each_response_and_takes_one_at_a_time(server, responses):
    conversations = server.strict.conversations
    talk = conversations.create(items=[{"role": "developer", "content": "Be brief."}], metadata={"a": "b"}).id
    ask = {"model": server.model, "conversation": talk, "input": "Hi"}
    running = responses.create(**ask, background=True, extra_body=ENDLESS)
    with pytest.raises(openai.BadRequestError, match=running.id):
        responses.create(**ask)
    assert (running.status, responses.cancel(running.id).status) == ("queued", "cancelled") and wait_for(server.idle)
    later = responses.create(**ask, background=True, text=writing(7))
    wait_for(lambda: responses.retrieve(later.id).status == "completed")
    follower = responses.create(model=server.model, previous_response_id=later.id, max_output_tokens=1)
    said = [("system", "Be brief."), ("user", "Hi"), ("assistant", "7")]
    assert follower.usage.input_tokens == prompt_tokens(server, [{"role": r, "content": c} for r, c in said])
    [added] = conversations.items.create(talk, items=[{"role": "user", "content": TEXT}]).data
    assert conversations.items.retrieve(added.id, conversation_id=talk).content[0].text == TEXT
    conversations.items.delete(added.id, conversation_id=talk)
    assert [item.content[0].text for item in conversations.items.list(talk, limit=1)] == ["7", "Hi", "Be brief."]
    assert conversations.update(talk, metadata={}) == conversations.retrieve(talk)
    assert conversations.delete(talk).deleted


def test_a_response_in_the_foreground_ends_when_its_client_leaves(server, responses):
    with responses.create(model=server.model, input="Go on.", stream=True, extra_body=ENDLESS) as stream:
        name = next(stream).response.id
    assert wait_for(lambda: responses.retrieve(name).status == "cancelled") and wait_for(server.idle)


def test_an_input_longer_than_the_context_is_refused_or_cut_at_a_place_that_stays_cached(server, responses):
    said = [{"role": "user", "content": f"{number} " * 12} for number in range(100, 200)]
    with pytest.raises(openai.BadRequestError, match="context"):
        responses.create(model=server.model, input=said)
    ask = {"model": server.model, "truncation": "auto", "max_output_tokens": 1}
    usages = [responses.create(**ask, input=said[:count]).usage for count in range(90, 100)]
    assert sum(usage.input_tokens_details.cached_tokens > usage.input_tokens - 100 for usage in usages) >= 6
