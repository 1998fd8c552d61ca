"""Anthropic's package, against the demo model. It checks every reply against its own types."""

import anthropic
import pytest

from .frameworks import QUESTION, Capital

MESSAGES = [{"role": "user", "content": QUESTION}]
TOOL = {"name": "capital", "description": "Look up a capital.", "input_schema": Capital.model_json_schema()}


@pytest.fixture
def messages(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", _strict_response_validation=True) as client:
        yield client.messages


@pytest.fixture
def asking(server):
    return {"model": server.model, "max_tokens": 80, "messages": MESSAGES}


def test_a_message_has_the_text_and_the_counts_of_a_chat_completion(server, messages, asking):
    message = messages.create(**asking)
    completion = server.client.chat.completions.create(**asking)
    assert [block.text for block in message.content] == [completion.choices[0].message.content]
    assert "Paris" in message.content[0].text and message.stop_reason == "end_turn"
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == completion.usage.prompt_tokens
    assert messages.count_tokens(model=server.model, messages=MESSAGES).input_tokens == completion.usage.prompt_tokens


def test_a_stream_adds_up_to_the_whole_message(messages, asking):
    with messages.stream(**asking) as stream:
        text = "".join(stream.text_stream)
        streamed = stream.get_final_message()
    whole = messages.create(**asking)
    assert text == streamed.content[0].text == whole.content[0].text
    assert streamed.usage.output_tokens == whole.usage.output_tokens


def test_a_forced_call_fits_its_schema_and_goes_back_with_its_result(messages, asking):
    with messages.stream(**asking, tools=[TOOL], tool_choice={"type": "tool", "name": "capital"}) as stream:
        message = stream.get_final_message()
    [call] = message.content
    assert (message.stop_reason, call.name) == ("tool_use", "capital") and Capital(**call.input)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Paris"}
    history = [*MESSAGES, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    answer = messages.create(**asking | {"messages": history}, tools=[TOOL], tool_choice={"type": "none"})
    assert "Paris" in answer.content[0].text


def test_a_parsed_message_has_the_output_type(messages, asking):
    assert messages.parse(**asking, output_format=Capital).parsed_output.city == "Paris"
