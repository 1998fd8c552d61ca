"""Anthropic's SDK, through Serve's proxy and the relay, against a real engine."""

from messaging import HI, assistant, streamed, user, whole
from servers import wait_for

SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}


def test_a_call_is_streamed_and_the_next_turn_reads_its_prompt_from_the_cache(server):
    fields = {"tools": [{"name": "lamp", "input_schema": SCHEMA}], "extra_body": {"seed": 0}}
    first = streamed(server, **fields, tool_choice={"type": "tool", "name": "lamp"})
    [call] = first.content
    assert first.stop_reason == "tool_use" and call.input in ({"on": True}, {"on": False})

    history = [*HI, assistant(call), user({"type": "tool_result", "tool_use_id": call.id, "content": "Done"})]
    second = whole(server, **fields, messages=history, max_tokens=4)
    first_prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens > first_prompt - 32
    assert wait_for(lambda: second._request_id in server.log)
