"""What the model reads of a request to /v1/messages."""

import json
import re

import anthropic
import pytest
from messaging import ASKED, HI, WEATHER, assistant, result, sdk, text, use, user, whole

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0K"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x"}}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}, "defer_loading": True}
TELLING = "{{ reasoning_effort }}:clear_thinking={{ clear_thinking }}{% for m in messages %}{{ m.content }}{% endfor %}"
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def turns(server, *messages, **fields):
    """The prompt's roles and texts, but for the reply's."""
    whole(server, messages=list(messages), **fields)
    return re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", server.prompt, re.DOTALL)


def shown_tools(server, *messages, **fields):
    listed = dict(turns(server, *messages, **fields)).get("tools", "[]")
    return {tool["function"]["name"]: tool["function"] for tool in json.loads(listed)}


def thought(words):
    return {"type": "thinking", "thinking": words, "signature": "EuYBCkQ="}


def test_a_last_assistant_message_is_continued(scripted):
    scripted.say("B)")
    assert whole(scripted, messages=[*HI, assistant(text("It is ("))]).content[0].text == "B)"
    assert scripted.prompt.endswith("<|im_start|>assistant\nIt is (")
    whole(scripted, messages=[*HI, assistant(thought("Let me"))])
    assert scripted.prompt.endswith("<think>Let me")
    assert turns(scripted, *HI, assistant()) == [("user", "Hi")]


def test_messages_of_one_role_are_one_turn(scripted):
    cited = assistant(text("It is "), text("blue", citations=[]), text("."))
    found = turns(scripted, user(text("One")), user(text("Two")), assistant(thought("Hm.")), cited, *HI)
    assert found == [("user", "One\nTwo"), ("assistant", "<think>Hm.</think>It is blue."), ("user", "Hi")]


def test_a_system_message_stays_in_its_place_for_as_long_as_it_asks(scripted):
    lasting = {"role": "system", "content": "Use French."}
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert turns(scripted, *HI, passing) == [("user", "Hi"), ("system", "Hurry.")]
    found = turns(scripted, *HI, lasting, passing, assistant(text("Oui.")), *HI)
    assert found == [("user", "Hi"), ("system", "Use French."), ("assistant", "Oui."), ("user", "Hi")]


def test_the_latest_effort_and_a_task_budget_reach_the_template(scripted_with):
    server = scripted_with(chat_template=TELLING)
    later = {"role": "system", "output_config": {"effort": "low"}}
    config = {"effort": "high", "task_budget": {"type": "tokens", "total": 90000, "remaining": 40000}}
    whole(server, messages=[*HI, later], output_config=config)
    assert server.prompt.startswith("low:") and "40000 tokens" in server.prompt


def test_a_template_is_told_to_keep_the_thinking_that_an_edit_keeps(scripted_with):
    edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
    server = scripted_with(chat_template=TELLING)
    whole(server, context_management={"edits": edits})
    assert "clear_thinking=False" in server.prompt


def test_documents_and_search_results_are_read_as_text(scripted):
    plain = {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "A1"}}
    blocks = {"type": "document", "context": "Old", "source": {"type": "content", "content": [text("B2")]}}
    found = {"type": "search_result", "source": "wiki/c", "title": "Sea", "content": [text("C3")]}
    [(_, content)] = turns(scripted, user(plain, blocks, found))
    assert re.sub("<.*?>", "", content).split() == ["Notes", "A1", "Old", "B2", "Sea", "wiki/c", "C3"]


def test_results_follow_their_calls_and_tell_of_failures_and_images(scripted):
    answers = user(text("Go on."), result(1, [text("Seen:"), IMAGE]), result(2, "No such city", is_error=True))
    found = turns(scripted, *HI, assistant(use("look", 1), use("weather", 2, city="Atlantis")), answers)
    assert [role for role, _ in found] == ["user", "assistant", "tool", "tool", "user"]
    assert "image" in found[2][1] and "iVBORw0K" not in scripted.prompt
    assert "failed" in found[3][1] and "No such city" in found[3][1]


@pytest.mark.parametrize("block", [IMAGE, PDF], ids=["image", "document"])
def test_a_file_is_refused_once_and_the_conversation_goes_on(scripted, block):
    with pytest.raises(anthropic.BadRequestError, match=block["type"]):
        whole(scripted, messages=[user(block, text("What is this?"))])
    assert turns(scripted, user(block, text("What is this?")), user(text("Never mind.")))[-1][1].endswith("Never mind.")


def test_what_anthropic_returned_is_taken_as_history(scripted):
    page = {"type": "web_search_result", "title": "Tides", "url": "https://sea.example", "encrypted_content": "Eqg"}
    earlier = assistant(
        {"type": "redacted_thinking", "data": "EmwK"},
        {"type": "thinking", "thinking": "", "signature": "EuYBCkQ="},
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "tides"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [page]},
        {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "echo", "server_name": "s", "input": {}},
        {"type": "mcp_tool_result", "tool_use_id": "mcptoolu_1", "content": [text("Echoed")]},
        text("High at noon."),
    )
    found = turns(scripted, *HI, earlier, *HI)
    assert [role for role, _ in found] == ["user", "assistant", "tool", "assistant", "tool", "assistant", "user"]
    assert "https://sea.example" in found[2][1] and "Echoed" in found[4][1] and found[5][1] == "High at noon."
    assert not re.search("EmwK|EuYB|Eqg", scripted.prompt)


@pytest.mark.parametrize(
    "history",
    [
        [user(result(9, "No call"))],
        [*HI, assistant(use("weather", 1)), *HI],
        [*HI, assistant(use("weather", 1))],
        [*HI, assistant(), user()],
        [*HI, assistant(text("")), user(text(""))],
        [*HI, assistant({"type": "not_yet_invented"}), *HI],
        [*HI, assistant(use("weather", 1) | {"input": '{"city'}), user(result(1, None))],
        [*HI, assistant(thought("") | {"signature": "bGF0ZW50c2VydmUv/é"}), *HI],
        [{"role": "User", "content": [{"type": "TEXT", "text": "Hi", "cache_control": None}]}],
        [assistant()],
        [assistant(thought("Alone"))],
    ],
)
def test_no_odd_turn_ends_a_conversation(scripted, history):
    assert whole(scripted, messages=history).content[0].text == "Yes."


def test_a_summary_stands_for_all_before_it(scripted):
    failed = assistant({"type": "compaction", "content": None}, text("Still here."))
    summed_up = assistant({"type": "compaction", "content": "We met."}, text("So."))
    found = turns(scripted, user(text("Long ago")), summed_up, *HI, failed, *HI)
    assert found[0][1].endswith("We met.")
    assert found[1:] == [("assistant", "So."), ("user", "Hi"), ("assistant", "Still here."), ("user", "Hi")]


def test_a_tool_is_shown_with_its_examples_and_anthropics_own_are_not(scripted):
    from_code = CLOCK | {"defer_loading": False, "allowed_callers": ["code_execution_20250825"]}
    own = [SEARCH, {"type": "bash_20250124", "name": "bash"}, {"type": "mcp_toolset", "mcp_server_name": "s"}]
    shown = shown_tools(scripted, *HI, tools=[*own, from_code, WEATHER | {"input_examples": [{"city": "Lima"}]}])
    assert list(shown) == ["weather"] and shown["weather"]["parameters"] == WEATHER["input_schema"]
    assert re.fullmatch(r'Today\'s weather\..*\{"city": "Lima"\}', shown["weather"]["description"], re.DOTALL)


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "web_search"}])
def test_a_tool_that_is_left_out_cannot_be_forced(scripted, choice):
    with pytest.raises(anthropic.BadRequestError, match="input_schema"):
        whole(scripted, tools=[SEARCH], tool_choice=choice)


def test_a_deferred_tool_is_shown_once_it_is_referred_to(scripted):
    tools = [CLOCK, WEATHER]
    found = [assistant(use("search", 1)), user(result(1, [{"type": "tool_reference", "tool_name": "clock"}]))]
    assert list(shown_tools(scripted, *HI, tools=tools)) == ["weather"]
    assert list(shown_tools(scripted, *HI, *found, tools=tools)) == ["weather", "clock"]
    their_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert list(shown_tools(scripted, *HI, tools=[their_search, *tools])) == ["clock", "weather"]


def test_a_system_message_adds_and_removes_tools(scripted):
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "clock"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER | {"name": "tides"}}},
    ]
    shown = shown_tools(scripted, *HI, {"role": "system", "content": changes}, tools=[CLOCK, WEATHER])
    assert list(shown) == ["clock", "tides"]


@pytest.mark.parametrize(
    ("keep", "kept"),
    [(None, "CD"), ({"type": "thinking_turns", "value": 2}, "BCD"), ("all", "ABCD"), ({"type": "all"}, "ABCD")],
)
def test_old_thinking_is_cleared_by_whole_turns(scripted, keep, kept):
    history = [*HI, assistant(thought("A")), *HI, assistant(thought("B")), *HI]
    history += [assistant(thought("C"), use("f", 1)), user(result(1, "1")), assistant(thought("D")), *HI]
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    message = whole(scripted, messages=history, context_management={"edits": edits})
    assert "".join(re.findall("<think>(.)", scripted.prompt)) == kept
    cleared = [edit.cleared_thinking_turns for edit in message.context_management.applied_edits]
    assert sum(cleared) == 4 - len(kept)


@pytest.mark.parametrize(
    ("options", "results", "inputs"),
    [
        ({}, "1234", "1234"),
        ({"trigger": {"type": "input_tokens", "value": 50}}, "234", "1234"),
        ({"trigger": {"type": "tool_uses", "value": 4}}, "1234", "1234"),
        ({"trigger": {"value": 50}, "keep": {"value": 1}, "exclude_tools": ["f2"]}, "24", "1234"),
        ({"trigger": {"value": 50}, "keep": {"value": 2}, "clear_tool_inputs": True}, "34", "34"),
        ({"trigger": {"value": 50}, "keep": {"value": 2}, "clear_tool_inputs": ["f2"]}, "34", "134"),
        ({"trigger": {"value": 50}, "clear_at_least": {"type": "input_tokens", "value": 500}}, "1234", "1234"),
    ],
)
def test_old_tool_results_are_cleared_past_the_trigger(scripted, options, results, inputs):
    history = list(HI)
    for number in "1234":
        history += [assistant(use(f"f{number}", number, a=f"in{number}")), user(result(number, f"out{number}" * 30))]
    fields = {"model": ASKED["model"], "messages": history}
    management = {"edits": [{"type": "clear_tool_uses_20250919"} | options]}
    message = whole(scripted, **fields, context_management=management)
    assert "".join(re.findall(r"tool\nout(\d)", scripted.prompt)) == results
    assert "".join(re.findall(r'"in(\d)', scripted.prompt)) == inputs

    count = sdk(scripted).beta.messages.count_tokens
    before = count(**fields).input_tokens
    after = count(**fields, context_management=management)
    assert (after.context_management.original_input_tokens, after.input_tokens) == (before, len(scripted.submit.prompt))
    assert (
        sum(edit.cleared_input_tokens for edit in message.context_management.applied_edits)
        == before - after.input_tokens
    )
