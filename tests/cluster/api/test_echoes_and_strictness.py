"""Objects come back as they were sent, and a Responses tool with no `strict` is enforced as far as it can be."""

import functools

import pytest
from responding import CITY, QUESTION, prompt_for, respond
from scripted import calling

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
LATER = "One moment. " * 200  # It goes on for many steps after the call.
GOOD = calling("weather", '{"city": "Bern"}')
BAD = calling("weather", '{"town": 7}')
UNENFORCEABLE = {
    "no value fits": {"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": ["a"]},
    "too deep": functools.reduce(lambda inner, _: {"properties": {"a": inner}}, range(40), {}),
}


def create(scripted, reply="Yes.", **fields):
    scripted.say(reply)
    return scripted.http.post("/v1/responses", json={"input": "Rain?", "store": False} | fields)


def is_forbidden(response):
    return "The grammar forbids" in response.text


def arguments_of(response):
    [call] = response.json()["output"]
    return call["arguments"]


@pytest.mark.parametrize(
    "asked",
    [
        {"text": {"format": {"type": "json_object"}}},
        {"text": {"format": {"type": "text"}}},
        {"text": {"format": {"type": "json_schema", "name": "any", "schema": {}}, "verbosity": "low"}},
        {"tools": [{"type": "function", "name": "clock"}, {"type": "custom", "name": "note"}, WEATHER]},
        {"tools": [{"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER]}]},
        {"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}},
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_response_echoes_an_object_as_it_was_sent(scripted, asked):
    response = create(scripted, "{}", **asked, store=True).json()
    stored = scripted.http.get(f"/v1/responses/{response['id']}").json()
    assert {name: response[name] for name in asked} == {name: stored[name] for name in asked} == asked


def test_an_assistant_and_its_run_echo_their_objects_as_they_were_sent(scripted):
    asked = {"tools": [{"type": "function", "function": {"name": "clock"}}], "response_format": {"type": "json_object"}}
    assistant = scripted.http.post("/v1/assistants", json=asked).json()
    scripted.say("{}")
    run = scripted.client.beta.threads.create_and_run_poll(assistant_id=assistant["id"], poll_interval_ms=10).to_dict()
    assert {name: assistant[name] for name in asked} == {name: run[name] for name in asked} == asked


def test_an_update_with_long_instructions_is_stored_and_its_nulls_clear(scripted):
    name = scripted.http.post("/v1/assistants", json={"name": "Ada"}).json()["id"]
    asked = {"instructions": "Be brief. " * 2000, "name": None}
    updated = scripted.http.post(f"/v1/assistants/{name}", json=asked).json()
    assert updated.items() >= asked.items() and "cleared" not in updated


def test_an_update_of_the_verbosity_is_applied_and_leaves_the_format(scripted):
    update = {"type": "configuration_update", "text": {"verbosity": "low"}}
    assert prompt_for(scripted, input=[QUESTION, update]) == prompt_for(scripted, text={"verbosity": "low"})
    assert is_forbidden(create(scripted, input=[QUESTION, update], text={"format": {"type": "json_object"}}))


@pytest.mark.parametrize("before", ["", "Looking.\n"])
def test_a_run_keeps_the_text_that_follows_its_calls(scripted, before):
    threads = scripted.client.beta.threads
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    assistant = scripted.client.beta.assistants.create(model=scripted.model, tools=[tool])
    scripted.say(f"{before}{GOOD}\n{LATER}")
    with threads.create_and_run_stream(assistant_id=assistant.id, thread={"messages": [QUESTION]}) as stream:
        assert "".join(stream.text_deltas).split() == f"{before}{LATER}".split()
        run = stream.get_final_run()
    said = "".join(each.content[0].text.value for each in threads.messages.list(run.thread_id, order="asc").data[1:])
    assert said.split() == f"{before}{LATER}".split()
    [call] = run.required_action.submit_tool_outputs.tool_calls
    outputs = [{"tool_call_id": call.id, "output": "Dry"}]
    threads.runs.submit_tool_outputs_and_poll(
        run_id=run.id, thread_id=run.thread_id, tool_outputs=outputs, poll_interval_ms=10
    )
    assert f"assistant\n{said}<tool_call>" in scripted.prompt
    assert scripted.prompt.endswith("Dry<|im_end|>\n<|im_start|>assistant\n")


def test_a_tool_is_held_to_its_schema_unless_strict_is_false(scripted):
    assert arguments_of(create(scripted, GOOD, tools=[WEATHER])) == '{"city": "Bern"}'
    assert respond(scripted, "No call.", tools=[WEATHER]).output_text == "No call."
    assert is_forbidden(create(scripted, BAD, tools=[WEATHER]))
    assert arguments_of(create(scripted, BAD, tools=[WEATHER | {"strict": False}])) == '{"town": 7}'


def test_a_keyword_that_cannot_be_enforced_leaves_the_rest_of_its_schema_enforced(scripted):
    tool = WEATHER | {"parameters": CITY | {"dependentRequired": {"city": ["land"]}}}
    assert create(scripted, GOOD, tools=[tool]).json()["status"] == "completed"
    assert is_forbidden(create(scripted, BAD, tools=[tool]))


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("fault", UNENFORCEABLE)
def test_a_schema_that_cannot_be_enforced_is_not_refused_and_frees_no_other_tool(scripted, fault, choice):
    odd = {"type": "function", "name": "odd", "parameters": UNENFORCEABLE[fault]}
    asked = {"tools": [odd, WEATHER, {"type": "function", "name": "clock"}], "tool_choice": choice}
    assert arguments_of(create(scripted, calling("odd", '{"a": 1}'), **asked)) == '{"a": 1}'
    assert is_forbidden(create(scripted, BAD, **asked))
    assert create(scripted, tools=[odd | {"strict": True}]).status_code == 400
