"""A response's settings: each is honoured and echoed, or refused by name."""

import openai
import pytest
from responding import QUESTION, THINK, WEATHER, deltas, prompt_for, respond, streamed
from scripted import calling

LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}


@pytest.mark.parametrize("field", ["summary", "generate_summary"])
def test_the_reasoning_comes_as_a_summary_too_when_one_is_asked_for(scripted, field):
    events = streamed(scripted, "Look at the sky.</think>Dry.", reasoning=THINK | {field: "auto"})
    assert deltas(events, "reasoning_summary_text") == deltas(events, "reasoning_text") == "Look at the sky."
    of_summary = [event for event in events if "summary" in event.type and not event.type.endswith("delta")]
    assert [event.type.removeprefix("response.reasoning_summary_") for event in of_summary] == [
        "part.added", "text.done", "part.done",
    ]  # fmt: skip
    response = events[-1].response
    assert [part.text for part in response.output[0].summary] == [of_summary[1].text] == ["Look at the sky."]
    assert response.reasoning.summary == "auto"
    assert respond(scripted, "Hmm.</think>Dry.", reasoning=THINK).output[0].summary == []


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"reasoning": {"effort": "LOW"}}, True),
        ({"reasoning": {"enabled": True}}, True),
        ({"reasoning_effort": "high"}, True),
        ({"enable_thinking": True}, True),
        ({"thinking": {"type": "enabled"}}, True),
        ({"chat_template_kwargs": {"thinking": True}}, True),
        ({"reasoning": {"effort": "none", "summary": "auto"}}, False),
        ({"reasoning": THINK, "thinking": {"type": "disabled"}}, False),
    ],
)
def test_every_spelling_of_reasoning_reaches_the_template(scripted, fields, thinks):
    assert prompt_for(scripted, extra_body=fields).endswith("<think>") == thinks


def test_a_budget_closes_the_reasoning_and_the_answer_keeps_its_log_probabilities(scripted):
    events = streamed(scripted, "one two three four five six", "Dry.", extra_body={"thinking_budget": 2}, **LOGPROBS)
    thought, message = events[-1].response.output
    assert thought.content[0].text == "one two"
    assert [entry.token for entry in message.content[0].logprobs] == ["Dry", "."]


def test_reasoning_that_is_excluded_is_counted_and_not_shown(scripted):
    response = respond(scripted, "Hmm.</think>Dry.", reasoning=THINK | {"exclude": True})
    assert [item.type for item in response.output] == ["message"]
    assert response.usage.output_tokens_details.reasoning_tokens > 0


@pytest.mark.parametrize(
    ("written", "fields", "text"),
    [
        ("A 🦩 flies.", {}, "A 🦩 flies."),
        ("think</think>\n\nthink so", {"reasoning": THINK}, "think so"),
        ("<think>a</think>a < b", {}, "a < b"),
        (f"Bern\n{calling('weather', '{}')}", {"tools": [WEATHER]}, "Bern"),
        ("One two\nSTOP three", {"extra_body": {"stop": "\nSTOP"}}, "One two"),
        ("One two three", {"max_output_tokens": 2}, "One two"),
    ],
)
def test_log_probabilities_are_those_of_the_texts_own_tokens(scripted, written, fields, text):
    events = streamed(scripted, written, **LOGPROBS, **fields)
    response = events[-1].response
    [part] = next(item for item in response.output if item.type == "message").content
    assert bytes(byte for entry in part.logprobs for byte in entry.bytes).decode() == part.text == text
    assert {(each.logprob, *(other.logprob for other in each.top_logprobs)) for each in part.logprobs} == {
        (-0.5, -0.5, -1.5)
    }
    in_deltas = [entry.token for e in events if e.type == "response.output_text.delta" for entry in e.logprobs]
    assert in_deltas == [entry.token for entry in part.logprobs]
    stored = scripted.client.responses.retrieve(response.id)
    assert next(item for item in stored.output if item.type == "message").content[0].logprobs == part.logprobs


def test_log_probabilities_cost_nothing_unless_they_are_asked_for(scripted):
    assert respond(scripted).output[0].content[0].logprobs == []
    assert scripted.submit.sampling.logprobs is None
    [entry, *_] = respond(scripted, include=LOGPROBS["include"]).output[0].content[0].logprobs
    assert (entry.token, entry.top_logprobs) == ("Yes", [])


def test_input_tokens_counts_the_prompt_that_a_response_would_have(scripted):
    first = respond(scripted)
    ask = {"input": [QUESTION], "instructions": "Be brief.", "tools": [WEATHER], "previous_response_id": first.id}
    counted = scripted.client.responses.input_tokens.count(**ask, reasoning=THINK)
    assert len(scripted.router.submits) == 1
    assert counted.input_tokens == respond(scripted, **ask, reasoning=THINK).usage.input_tokens


def test_an_overflow_has_the_code_that_codex_looks_for_and_can_still_be_counted(scripted):
    context = scripted.language.model.context
    long = [{"role": "user", "content": " a" * context}, QUESTION]
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {context} tokens") as refused:
        respond(scripted, input=long, stream=True)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "input")
    count = scripted.client.responses.input_tokens.count
    assert count(input=long).input_tokens > context
    assert count(input=long, truncation="auto").input_tokens == count(input=[QUESTION]).input_tokens


def test_a_limit_beyond_the_context_is_served(scripted):
    response = respond(scripted, max_output_tokens=32000)
    assert (response.status, response.max_output_tokens) == ("completed", 32000)


def test_a_response_echoes_what_was_asked(scripted):
    number = {"type": "json_schema", "name": "n", "schema": {"type": "integer"}, "description": "Days.", "strict": True}
    asked = {
        "max_tool_calls": 3,
        "prompt_cache_key": "thread 1",
        "prompt_cache_retention": "24h",
        "safety_identifier": "abc",
        "text": {"format": number, "verbosity": "low"},
        "top_logprobs": 1,
        "user": "me",
    }
    response = respond(scripted, "7", **asked, service_tier="flex", prompt_cache_options={"ttl": "12h"})
    assert response.to_dict().items() >= asked.items()
    assert (response.service_tier, response.prompt_cache_options.ttl) == ("default", "12h")
    assert scripted.client.responses.retrieve(response.id) == response


def test_verbosity_and_strict_reach_the_generation(scripted):
    assert prompt_for(scripted, text={"verbosity": "low"}) != prompt_for(scripted)
    unique = {"type": "json_schema", "name": "n", "schema": {"type": "array", "uniqueItems": True}}
    assert respond(scripted, "[1]", text={"format": unique}).output_text == "[1]"
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        respond(scripted, "[1]", text={"format": unique | {"strict": True}})


def test_a_prewarm_fills_the_cache_and_writes_nothing(scripted):
    ask = {"instructions": "Be brief. " * 20}
    warm = respond(scripted, **ask, prompt_cache_options={"prewarm": True})
    assert (warm.status, warm.output, warm.usage.output_tokens) == ("completed", [], 0)
    assert respond(scripted, **ask).usage.input_tokens_details.cached_tokens > 60


def test_a_messages_phase_is_kept(scripted):
    said = {"role": "assistant", "content": "Looking.", "phase": "commentary"}
    response = respond(scripted, input=[QUESTION, said, QUESTION])
    assert scripted.client.responses.input_items.list(response.id).data[1].phase == "commentary"


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"moderation": {"model": "omni"}}, "moderation"),
        ({"reasoning": {"mode": "pro"}}, "mode"),
        ({"reasoning": {"experimental": {"persistent": {"deadline": "24h"}}}}, "experimental"),
    ],
)
def test_what_would_change_the_answer_and_cannot_is_refused_by_name(scripted, fields, name):
    with pytest.raises(openai.BadRequestError, match=f"{name} is not supported"):
        respond(scripted, **fields)


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("assistants", {"tools": [{"type": "file_search"}]}, "file_search"),
        ("assistants", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom"),
        ("threads/runs", {"assistant_id": "a", "tool_choice": {"type": "code_interpreter"}}, "code_interpreter"),
        ("threads", {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
    ],
)
def test_the_assistants_api_refuses_what_a_response_leaves_out(scripted, path, body, name):
    reply = scripted.http.post(f"/v1/{path}", json=body)
    assert reply.status_code == 400 and f"'{name}' is not supported" in reply.json()["error"]["message"]
