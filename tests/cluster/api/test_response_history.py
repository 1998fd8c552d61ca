"""Whatever a provider has returned can be sent back, by value or through the store."""

import typing

import openai
import pytest
from openai.types.responses import CompactedResponse, ResponseOutputItem
from responding import QUESTION, THINK, WEATHER, prompt_for, respond
from scripted import calling

CALL = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,UElYRUxT"}
THANKS = {"role": "user", "content": "Thanks."}
DONE = {"status": "completed"}
# Each with the words of it that the model must read.
FOREIGN = [
    ({"type": "web_search_call", "action": {"type": "search", "query": "otters"}} | DONE, "otters"),
    ({"type": "file_search_call", "queries": ["q"], "results": [{"text": "page nine"}]} | DONE, "page nine"),
    ({"type": "code_interpreter_call", "code": "6 * 7", "container_id": "k", "outputs": []} | DONE, "6 * 7"),
    ({"type": "image_generation_call", "result": "UElYRUxT", "revised_prompt": "a newt"} | DONE, "a newt"),
    ({"type": "mcp_list_tools", "server_label": "wiki", "tools": []}, ""),
    ({"type": "mcp_approval_request", "server_label": "wiki", "name": "ask", "arguments": "{}"}, ""),
    ({"type": "mcp_approval_response", "approval_request_id": "x", "approve": True}, ""),
    ({"type": "mcp_call", "server_label": "wiki", "name": "ask", "arguments": "{}", "output": "Voles."}, "Voles."),
    ({"type": "computer_call", "call_id": "a", "action": {"type": "wait"}, "pending_safety_checks": []} | DONE, "wait"),
    ({"type": "computer_call_output", "call_id": "a", "output": {"type": "computer_screenshot"}}, "image"),
    ({"type": "local_shell_call", "call_id": "b", "action": {"type": "exec", "command": ["pwd"], "env": {}}}, "pwd"),
    ({"type": "local_shell_call_output", "id": "b", "output": "/home"}, "tool\n/home"),
    ({"type": "shell_call", "call_id": "d", "action": {"commands": ["uname"]}}, "uname"),
    ({"type": "shell_call_output", "call_id": "d", "output": []}, ""),
    ({"type": "apply_patch_call", "call_id": "e", "operation": {"type": "delete_file", "path": "x.py"}}, "x.py"),
    ({"type": "apply_patch_call_output", "call_id": "e", "status": "failed"}, "failed"),
    ({"type": "tool_search_call", "arguments": {"query": "sky"}, "execution": "server"}, "sky"),
    ({"type": "tool_search_output", "tools": [WEATHER], "execution": "server"}, "tool\nFound: weather"),
    ({"type": "program", "call_id": "f", "code": "run()", "fingerprint": "x"}, "run()"),
    ({"type": "program_output", "call_id": "f", "result": "It ran."} | DONE, "It ran."),
    ({"type": "clock_call", "call_id": "g"}, "clock"),
    ({"type": "clock_call_output", "call_id": "g", "output": "Noon."}, "Noon."),
    ({"type": "current_time_reminder", "current_time": "2026-01-02T03:04:05Z"}, "2026-01-02T03:04:05Z"),
    ({"type": "reasoning_deadline", "deadline": "2026-01-03T00:00:00Z", "reason": "activated"}, ""),
    ({"type": "additional_tools", "role": "developer", "tools": []}, ""),
    ({"type": "configuration_update", "reasoning": {"effort": "none"}}, ""),
    ({"type": "compaction", "encrypted_content": "gAAAAABo"}, "missing"),
    ({"type": "reasoning", "summary": [], "encrypted_content": "gAAAAABo"}, ""),
    ({"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "Never."}]}, "Never."),
]


def result(output, call_id="c"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def test_items_of_openais_own_tools_are_read_stored_and_listed(scripted):
    items = [QUESTION, *(item for item, _ in FOREIGN), THANKS]
    response = respond(scripted, input=items)
    prompt = scripted.prompt
    assert [words for _, words in FOREIGN if words not in prompt] == []
    assert "UElYRUxT" not in prompt and "gAAAAABo" not in prompt
    listed = list(scripted.client.responses.input_items.list(response.id, order="asc", limit=100))
    assert [item.type for item in listed[1:-1]] == [item["type"] for item, _ in FOREIGN]
    assert prompt_for(scripted, input=listed) == prompt
    talk = scripted.client.conversations.create(items=items[:-1])
    assert prompt_for(scripted, conversation=talk.id, input=[THANKS]) == prompt


def test_every_type_of_output_item_in_the_sdk_is_accepted(scripted):
    models = typing.get_args(typing.get_args(ResponseOutputItem)[0])
    kinds = {typing.get_args(model.model_fields["type"].annotation)[0] for model in models}
    bare = [{"type": kind, "id": "x", "call_id": "c", "name": "f", "role": "assistant"} for kind in sorted(kinds)]
    assert len(bare) > 30 and respond(scripted, input=[QUESTION, *bare, THANKS]).status == "completed"
    with pytest.raises(openai.BadRequestError, match="'mesage' are not supported"):
        respond(scripted, input=[{"type": "mesage"}])


@pytest.mark.parametrize("part", [IMAGE, {"type": "input_file", "filename": "a.pdf", "file_data": "UElYRUxT"}])
def test_the_model_reads_that_a_tools_image_or_file_was_left_out_on_every_turn(scripted, part):
    talk = scripted.client.conversations.create().id
    first = respond(scripted, input=[QUESTION, CALL, result([{"type": "input_text", "text": "A map:"}, part])])
    told = scripted.prompt.partition("A map:")[2].partition("<|im_end|>")[0]
    assert part["type"].removeprefix("input_") in told and "UElYRUxT" not in told
    listed = list(scripted.client.responses.input_items.list(first.id, order="asc"))
    assert [each.type for each in listed[-1].output] == ["input_text", part["type"]]
    respond(scripted, input=listed, conversation=talk)
    for way in ({"previous_response_id": first.id}, {"conversation": talk}):
        assert f"A map:{told}" in prompt_for(scripted, input=[THANKS], **way)


def test_an_image_that_the_user_asks_about_is_refused_by_name(scripted):
    with pytest.raises(openai.BadRequestError, match="input_image"):
        respond(scripted, input=[{"role": "user", "content": [IMAGE]}])


@pytest.mark.parametrize(
    "bad",
    [
        [result("Stray.", call_id="nobody")],
        [{"type": "function_call_output", "name": "weather", "output": "Stray."}],
        [CALL],
        [CALL | {"arguments": '{"city": "Be'}, result("Bad JSON.")],
        [CALL | {"name": "not a name"}, CALL, result("Once."), result("Twice.")],
        [{"role": "assistant", "content": []}, {"role": "user", "content": ""}],
        [{"role": "user", "content": [IMAGE]}],
        [{"type": "web_search_call", "action": {"type": "search"}, "run_id": {}, "_number": "x"}],
    ],
)
def test_a_bad_turn_does_not_end_its_conversation(scripted, bad):
    talk = scripted.client.conversations.create(items=[QUESTION, *bad]).id
    for _ in range(2):
        assert respond(scripted, "Fine.", conversation=talk, input=[THANKS], tools=[WEATHER]).output_text == "Fine."
    assert respond(scripted, "Fine.", input=[QUESTION, *bad, THANKS], store=False).output_text == "Fine."


def test_a_call_that_a_limit_cut_short_is_left_out_by_value_as_in_a_chain(scripted):
    cut = respond(scripted, calling("weather", '{"city": "' + "a b " * 20), tools=[WEATHER], max_output_tokens=30)
    assert [(item.type, item.status) for item in cut.output] == [("function_call", "incomplete")]
    expected = prompt_for(scripted, input=[QUESTION, THANKS])
    assert prompt_for(scripted, input=[QUESTION, *cut.output, THANKS]) == expected
    assert prompt_for(scripted, input=[THANKS], previous_response_id=cut.id) == expected


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_any_one_field_of_a_reasoning_item_restores_the_reasoning(scripted, kept):
    ask = {"tools": [WEATHER], "reasoning": THINK | {"summary": "auto"}, "store": False}
    written = "Ask 🦩.</think>" + calling("weather", "{}")
    thought, call = respond(scripted, written, include=["reasoning.encrypted_content"], **ask).output
    back = {"type": "reasoning", "summary": [], "content": None} | thought.model_dump(include={kept})
    assert f"<think>{written}" in prompt_for(
        scripted, input=[QUESTION, back, call, result("Wet.", call.call_id)], **ask
    )


@pytest.mark.parametrize("encrypted", ["gAAAAABo", "latentserve.1.!é", "latentserve.1.__8="])
def test_encrypted_content_that_cannot_be_read_gives_way_to_the_summary(scripted, encrypted):
    item = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}], "encrypted_content": encrypted}
    assert "<think>Hmm.</think>" in prompt_for(scripted, input=[QUESTION, item, CALL, result("Wet.")])


def test_the_reasoning_of_earlier_turns_is_left_out_when_asked(scripted):
    def thought(text):
        return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}

    items = [
        QUESTION,
        thought("Old."),
        {"role": "assistant", "content": "No."},
        THANKS,
        thought("New."),
        CALL,
        result(""),
    ]
    prompt = prompt_for(scripted, input=items, reasoning={"context": "current_turn"})
    assert "New." in prompt and "Old." not in prompt
    assert "Old." in prompt_for(scripted, input=items, reasoning={"context": "all_turns"})


def test_a_configuration_update_holds_for_later_responses(scripted):
    number = {"type": "json_schema", "name": "n", "schema": {"type": "integer"}}
    update = {"type": "configuration_update", "reasoning": THINK, "text": {"format": number}}
    first = respond(scripted, "So.</think>7", input=[update, QUESTION], reasoning={"effort": "none"})
    assert [item.type for item in first.output] == ["reasoning", "message"]
    with pytest.raises(openai.BadRequestError, match="grammar forbids"):
        respond(scripted, "So.</think>Seven", previous_response_id=first.id)


def test_a_compacted_history_keeps_what_people_said_and_a_summary_of_the_rest(scripted):
    items = [{"role": "developer", "content": "Be brief."}, QUESTION, CALL, result("A long report.")]
    scripted.say("It will be wet.")
    body = scripted.http.post("/v1/responses/compact", json={"model": scripted.model, "input": items}).json()
    assert "A long report." in scripted.prompt
    *kept, summary = body["output"]
    assert [item["role"] for item in kept] == ["developer", "user"]
    CompactedResponse.model_validate(body | {"output": [summary]})  # The type has no place for a user's message.
    prompt = prompt_for(scripted, input=[*body["output"], THANKS])
    assert "It will be wet." in prompt and "Be brief." in prompt and "A long report." not in prompt

    trigger = {"type": "compaction_trigger"}
    triggered = respond(scripted, "It will be wet.", input=[*items, trigger], tools=[WEATHER])
    assert [item.type for item in triggered.output] == ["compaction"]
    assert prompt_for(scripted, input=[THANKS], previous_response_id=triggered.id) == prompt
    cut = respond(scripted, "It will be wet.", input=[*items, trigger], max_output_tokens=2)
    assert "A long report." in prompt_for(scripted, input=[THANKS], previous_response_id=cut.id)
