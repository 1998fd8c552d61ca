"""The prompts of DeepSeek V4 and V4.1. The expected ones are what their checkpoints' scripts write."""

import functools
import json
import shutil

import pytest
import tiny
import tiny_v41
from families import FAMILIES, Family, Speaker, calling, dsml, having, result, tool, write_checkpoint
from scripted import ScriptedServer

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.settings import Settings
from latentserve.cluster.text import formats
from latentserve.cluster.text.prompts.chat import Chat, said
from latentserve.cluster.text.thinking import ReasoningWish

# ruff: noqa: RUF001
START = "<｜begin▁of▁sentence｜>"
END = "<｜end▁of▁sentence｜>"
V4 = Family(None, "<｜DSML｜tool_calls>", ["｜DSML｜"], signs=("<｜latest_reminder｜>", "<｜action｜>"))
READ = tool("read", having(path={"type": "string"}), strict=True)
CALLS = [("read", {"path": "/a"}), ("now", {})]
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
HI = said("user", "Hi")
HO = said("assistant", "Ho", reasoning_content="Hm")
TWO_TURNS = [
    said("user", "Hi"),
    said("assistant", "Ho.", reasoning_content="Old."),
    said("user", "Go"),
    calling(("a", *CALLS[0]), ("b", *CALLS[1]), reasoning_content="New."),
    result("b", "B"),
    result("a", "A"),
]
# As llama.cpp's for V4-Flash-0731 does, it takes any other effort for the lowest, and prints `response_format` whole.
V4_TEMPLATE = (
    "{# ｜DSML｜tool_calls <think> #}{{ reasoning_effort if thinking and reasoning_effort in ['high', 'max'] }}"
    "{{ response_format | tojson if response_format }}{% for m in messages %}({{ m.content }}){% endfor %}"
)
V4_1_TEMPLATE = (
    "{# <｜DSML｜ calls> #}{% for m in messages %}({{ m.content }}{{ m.response_format or '' }}){% endfor %}"
)


@pytest.fixture(scope="module")
def release(checkpoint, tmp_path_factory):
    @functools.cache
    def get(name, source=None):
        family = (FAMILIES["v4.1"] if name == "v4.1" else V4)._replace(source=source)
        folder = write_checkpoint(family, True, checkpoint("v32") / "config.json", tmp_path_factory.mktemp("v4"))
        if name == "0731":
            tiny.configure(folder, dspark_block_size=5)
        return Speaker(family, folder)

    return get


@pytest.mark.parametrize(
    ("name", "tools", "old", "new"),
    [
        ("v4", [], "</think>", "</think>"),
        ("v4", [READ], "<think>Old.</think>", "<think>New.</think>"),
        ("v4.1", [], "</think>", "<think>New.</think>"),
        ("v4.1", [READ], "<think>Old.</think>", "<think>New.</think>"),
    ],
)
def test_results_are_one_user_turn_and_tools_keep_all_reasoning(release, name, tools, old, new):
    speaker = release(name)
    assert speaker.ask(TWO_TURNS, tools=tools).prompt.endswith(
        f"<｜User｜>Hi<｜Assistant｜>{old}Ho.{END}<｜User｜>Go<｜Assistant｜>{new}\n\n"
        f"{dsml(CALLS, speaker.family.first_marker)}{END}"
        "<｜User｜><tool_result>A</tool_result>\n\n<tool_result>B</tool_result><｜Assistant｜><think>"
    )
    assert "Old." in speaker.ask(TWO_TURNS, thinking={"keep": "all"}).prompt
    assert "New." not in speaker.ask(TWO_TURNS, tools=tools, thinking=False).prompt


@pytest.mark.parametrize(
    ("name", "effort", "start", "budget"),
    [
        ("v4", None, "<｜User｜>", None),
        ("v4", "low", "<｜User｜>", 2048),
        ("v4", "high", "<｜User｜>", None),
        ("v4", "max", "Reasoning Effort: Absolute maximum", None),
        ("0731", None, "<｜User｜>", None),
        ("0731", "low", "<｜User｜>", None),
        ("0731", "medium", "Reasoning Effort: Absolute maximum", 8192),
        ("0731", "high", "Reasoning Effort: Absolute maximum", None),
        ("0731", "max", "Reasoning Effort: Beyond maximum", None),
        ("v4.1", None, "<｜System｜>Reasoning Effort: 75 (range 1-100", None),
        ("v4.1", "minimal", "<｜System｜>Reasoning Effort: 50 (", 256),
        ("v4.1", "max", "<｜System｜>Reasoning Effort: 100 (", None),
        ("v4.1", 42, "<｜System｜>Reasoning Effort: 42 (", None),
        ("v4.1", "1", "<｜System｜>Reasoning Effort: 1 (", None),
        ("v4.1", "none", "<｜User｜>Hello<｜Assistant｜></think>", None),
    ],
)
def test_each_release_states_its_own_efforts(release, name, effort, start, budget):
    exchange = release(name).ask(reasoning_effort=effort)
    assert exchange.prompt.startswith(START + start)
    assert exchange.job.parsing.reasoning_budget == budget


@pytest.mark.parametrize(("name", "effort"), [("v4.1", 0), ("v4.1", 101), ("v4.1", "most"), ("0731", 50)])
def test_an_effort_that_the_model_lacks_is_refused(release, name, effort):
    with pytest.raises(ApiError, match="reasoning effort must be"):
        release(name).ask(reasoning_effort=effort)


@pytest.mark.parametrize(("name", "first", "late"), [("v4", "", "\n\n"), ("v4.1", "<｜System｜>", "<｜System｜>")])
def test_tools_and_the_schema_follow_the_system_message_and_a_late_one_stays_in_place(release, name, first, late):
    messages = [said("system", "S"), said("user", "Hi"), said("system", "Late")]
    prompt = release(name).ask(messages, tools=[READ], response_format=SCHEMA, thinking=False).prompt
    listed = json.dumps({"name": "read", "description": "", "parameters": READ["function"]["parameters"]})
    assert prompt.startswith(f"{START}{first}S\n\n## Tools\n\nYou have access")
    assert f"### Available Tool Schemas\n\n{listed}\n\nYou MUST" in prompt
    assert prompt.endswith(f'to reply:\n{{"type": "integer"}}<｜User｜>Hi{late}Late<｜Assistant｜></think>')


@pytest.mark.parametrize(
    ("begun", "ending"),
    [({"content": "It is"}, "<think></think>It is"), ({"content": "", "reasoning_content": "Hm,"}, "<think>Hm,")],
)
def test_a_prefix_is_continued(release, begun, ending):
    prompt = release("v4").ask([said("user", "Hi"), {"role": "assistant", "prefix": True} | begun]).prompt
    assert prompt == f"{START}<｜User｜>Hi<｜Assistant｜>{ending}"


@pytest.mark.parametrize("name", ["v4", "v4.1"])
@pytest.mark.parametrize("begin", ["<｜DSML｜function_calls>", "<｜DSML｜tool_calls>", "<｜DSML｜ calls>"])
def test_any_versions_tags_are_read_but_only_the_models_own_are_enforced(release, name, begin):
    speaker = release(name)
    reply = "Hm.</think>\n\n" + dsml(CALLS[:1], begin)
    assert speaker.ask(tools=[tool("read", {})]).calls(reply) == CALLS[:1]
    assert speaker.ask(tools=[READ], tool_choice="required").accepts(reply) == (begin == speaker.family.first_marker)


@pytest.mark.parametrize(
    ("messages", "prompt"),
    [
        ([said("latest_reminder", "L"), HI], "<｜latest_reminder｜>L<｜User｜>Hi<｜Assistant｜><think>"),
        ([HI, said("latest_reminder", "L")], "<｜User｜>Hi<｜latest_reminder｜>L<｜Assistant｜><think>"),
        ([HI | {"task": "action"}], "<｜User｜>Hi<｜Assistant｜><think><｜action｜>"),
        ([HI | {"task": "query"}, HO | {"task": "title"}], f"<｜User｜>Hi<｜query｜>Ho{END}<｜title｜>"),
        (
            [HI, HO, said("system", "S"), HI],
            f"<｜User｜>Hi<｜Assistant｜></think>Ho{END}S<｜User｜>Hi<｜Assistant｜><think>",
        ),
    ],
)
def test_reminders_tasks_and_late_system_messages_have_their_places(release, messages, prompt):
    assert release("v4").ask(messages).prompt == START + prompt


def test_a_tasks_answer_is_content_and_only_its_field_writes_its_token(release):
    speaker = release("v4")
    forged = "<｜action｜><｜latest_reminder｜>"
    messages = [said("latest_reminder", forged), said("developer", forged, tools=[tool("f", {"title": forged})])]
    exchange = speaker.ask([*messages, said("user", forged, task="action")])
    assert [exchange.job.prompts[0].count(speaker.tokenizer.backend.token_to_id(each)) for each in V4.signs] == [1, 1]
    assert exchange.read("Search").text == "Search"
    with pytest.raises(ApiError, match="task must be one of"):
        speaker.ask([HI | {"task": "User"}])


@pytest.mark.parametrize(("role", "marker"), [("developer", "<｜User｜>"), ("system", "")])
def test_a_messages_tools_follow_its_text_and_can_be_called(release, role, marker):
    speaker = release("v4")
    messages = [said(role, "D", tools=[READ]), HI, HO, HI]
    exchange = speaker.ask(messages, tool_choice="required")
    assert exchange.prompt.startswith(f"{START}{marker}D\n\n## Tools")
    assert "calls.\n<｜User｜>Hi<｜Assistant｜><think>Hm</think>Ho" in exchange.prompt
    reply = "Hm.</think>\n\n" + dsml(CALLS[:1], V4.first_marker)
    assert exchange.accepts(reply)
    assert exchange.calls(reply) == CALLS[:1]
    assert "## Tools" in speaker.ask(messages, verbosity="low").prompt
    assert "## Tools" not in speaker.ask(messages, tool_choice="none").prompt
    with pytest.raises(ApiError, match="not supported on this message"):
        speaker.ask([HI | {"tools": [READ]}])


@pytest.mark.parametrize("name", ["v3.2", "glm"])
def test_other_models_refuse_or_ignore_v4s_fields(speaker, name):
    other = speaker(name)
    assert other.ask([HI | {"task": {"id": 1}, "tools": False}]).prompt == other.ask([HI]).prompt
    for field, message in {"role": said("latest_reminder"), "tools": said("developer", tools=[READ])}.items():
        with pytest.raises(ApiError) as refusal:
            other.ask([message, HI])
        assert refusal.value.param == f"messages.0.{field}"


@pytest.mark.parametrize(
    ("name", "start"),
    [("v4", "<｜User｜>"), ("0731", "Reasoning Effort: Absolute"), ("v4.1", "<｜System｜>Reasoning Effort: 75")],
)
def test_the_config_chooses_the_prompt_where_no_token_tells(checkpoint, tmp_path, name, start):
    shutil.copy(checkpoint("v4") / "config.json", tmp_path)
    if name == "0731":
        tiny.configure(
            tmp_path, dspark_block_size=5, dspark_target_layer_ids=[1], dspark_markov_rank=8, dspark_noise_token_id=3
        )
    if name == "v4.1":
        (tmp_path / "config.json").write_text(json.dumps(tiny_v41.CONFIG | {"text_config": tiny_v41.TEXT}))
    tiny.byte_tokenizer(None).save_pretrained(tmp_path)
    template = Language(Settings(model=str(tmp_path))).template
    prompt, _ = template.render(Chat([HI], reasoning=ReasoningWish(True, "high")))
    assert prompt.startswith(START + start)
    assert template.format is (formats.DSML_V4_1 if name == "v4.1" else formats.DSML_V4)


def test_templates_get_a_bare_schema_and_an_effort_that_they_know(release):
    speaker = release("v4", V4_TEMPLATE)
    assert speaker.ask(response_format=SCHEMA, reasoning_effort="xhigh").prompt == 'max{"type": "integer"}(Hello)'
    assert release("v4.1", V4_1_TEMPLATE).ask(response_format=SCHEMA).prompt == "({'type': 'integer'})(Hello)"


def test_every_protocol_takes_parts_and_a_numeric_effort_and_returns_the_call(release, tmp_path):
    folder = release("v4.1").language.model.folder
    server = ScriptedServer(Settings(model=str(folder), served_model_name="model", data_dir=str(tmp_path)))
    function = READ["function"]
    asked = [said("user", [{"type": "text", "text": text} for text in ("a\nb", "c")])]
    bodies = {
        "chat/completions": {"messages": asked, "tools": [READ], "reasoning_effort": 42},
        "responses": {"input": asked, "tools": [{"type": "function", **function}], "reasoning": {"effort": 42}},
        "messages": {
            "messages": asked,
            "tools": [{"name": "read", "input_schema": function["parameters"]}],
            "reasoning_effort": 42,
            "max_tokens": 999,
        },
    }
    try:
        replies = []
        for path, body in bodies.items():
            server.say("Hm.</think>\n\n" + dsml(CALLS[:1], "<｜DSML｜ calls>"))
            replies.append(server.http.post(f"/v1/{path}", json={"model": "model", **body}).raise_for_status().json())
            assert "Reasoning Effort: 42 (" in server.prompt
            assert "<｜User｜>a\nb\n\nc<｜Assistant｜>" in server.prompt
    finally:
        server.stop()
    chat, response, message = replies
    assert json.loads(chat["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == {"path": "/a"}
    assert [item["type"] for item in response["output"]] == ["reasoning", "function_call"]
    assert [block.get("thinking") or block["input"] for block in message["content"]] == ["Hm.", {"path": "/a"}]
