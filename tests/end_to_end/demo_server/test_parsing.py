"""The typed helpers of OpenAI's SDK, against the demo model."""

from typing import Literal

import openai
import pydantic
import pytest

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Capital(pydantic.BaseModel):
    """Look up a capital."""

    city: Literal["Paris", "Rome"]
    certain: bool


def test_the_sdk_parses_a_reply_whole_and_streamed(server):
    ask = {"model": server.model, "messages": QUESTION, "response_format": Capital, "temperature": 0}
    whole = server.client.chat.completions.parse(**ask).choices[0].message.parsed
    with server.client.chat.completions.stream(**ask) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole
    assert whole.city == "Paris"


def test_the_sdk_gets_a_named_call_and_sends_its_result_back(server):
    ask = {"model": server.model, "tools": [openai.pydantic_function_tool(Capital)], "temperature": 0}
    named = {"type": "function", "function": {"name": "Capital"}}
    message = server.client.chat.completions.parse(messages=QUESTION, tool_choice=named, **ask).choices[0].message
    [call] = message.tool_calls
    assert message.content is None and isinstance(call.function.parsed_arguments, Capital)
    history = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "It is Paris."}]
    reply = server.client.chat.completions.create(
        messages=history, max_tokens=1, extra_body={"return_token_ids": True}, **ask
    )
    prompt = server.request("/detokenize", {"tokens": reply.prompt_token_ids})[1]["prompt"]
    assert all(part in prompt for part in ("Look up a capital.", call.function.arguments, "It is Paris."))
