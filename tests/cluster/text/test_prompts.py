"""What each family's prompt holds, as its publisher defines it."""

import json

import pytest
from families import FAMILIES, GLM_5_3, KIMI, Speaker, calling, dsml, having, result, tool, written_calls

from latentserve.cluster.text.prompts.chat import Chat, said
from latentserve.cluster.text.reasoning import Thinking
from latentserve.cluster.text.template import Template

# ruff: noqa: RUF001
START = "<｜begin▁of▁sentence｜>"
END = "<｜end▁of▁sentence｜>"
HELLO = said("user", "Hello")
CLOCK = {"type": "function", "function": {"name": "clock", "description": "Tells the time.", "parameters": {}}}
TWO_ROUNDS = [
    HELLO,
    calling(("a", "f", {}), reasoning_content="First."),
    result("a", "A"),
    calling(("b", "g", {"tag": "</think>"}), ("c", "g", {"n": 1}), content="More.", reasoning_content="Second."),
    result("c", "C"),
    result("b", "B"),
]


def test_v32_keeps_reasoning_only_since_the_user_last_spoke(speaker):
    earlier = [said("system", "S"), said("user", "Hi"), said("assistant", "Ho.", reasoning_content="Dropped.")]
    exchange = speaker("v3.2").ask(earlier + TWO_ROUNDS, thinking=True)
    assert exchange.prompt == (
        f"{START}S<｜User｜>Hi<｜Assistant｜></think>Ho.{END}<｜User｜>Hello<｜Assistant｜><think>First.</think>\n\n"
        f'<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>{END}\n\n'
        "<function_results>\n<result>A</result>\n</function_results>\n\n<think>Second.</think>More.\n\n"
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="g">\n'
        '<｜DSML｜parameter name="tag" string="true"></think></｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="g">\n<｜DSML｜parameter name="n" string="false">1</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜function_calls>{END}\n\n"
        "<function_results>\n<result>B</result>\n<result>C</result>\n</function_results>\n\n<think>"
    )
    assert exchange.job.parsing.thinking is Thinking.OPENED


def test_v32_does_not_think_unless_asked(speaker):
    assert speaker("v3.2").ask().prompt == f"{START}<｜User｜>Hello<｜Assistant｜></think>"
    prompt = speaker("v3.2").ask(TWO_ROUNDS).prompt
    assert prompt.endswith("</function_results>\n\n</think>") and "First." not in prompt


def test_v32s_forced_call_may_follow_its_blank_line(speaker):
    exchange = speaker("v3.2").ask(tools=[CLOCK], tool_choice="required")
    assert exchange.accepts("\n\n" + dsml([("clock", {})])) and not exchange.accepts("\n\nNo.")


def test_v32_has_tools_and_the_schema_after_the_system_message(speaker):
    form = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
    prompt = speaker("v3.2").ask([said("system", "S"), HELLO], tools=[CLOCK], response_format=form).prompt
    assert prompt.startswith(f"{START}S\n\n## Tools\n\nYou have access")
    assert prompt.endswith(
        f"<functions>\n{json.dumps(CLOCK['function'])}\n</functions>\n\n\n## Response Format:\n\n"
        'You MUST strictly adhere to the following schema to reply:\n{"type": "integer"}'
        "<｜User｜>Hello<｜Assistant｜></think>"
    )


@pytest.mark.parametrize(
    ("begun", "ending"),
    [
        ({"content": "It is"}, "</think>It is"),
        ({"content": "", "reasoning_content": "Hm,"}, "<think>Hm,"),
        ({"content": "It is", "reasoning_content": "Hm."}, "<think>Hm.</think>It is"),
    ],
)
def test_v32_continues_a_prefix(speaker, begun, ending):
    prompt = speaker("v3.2").ask([HELLO, {"role": "assistant", "prefix": True} | begun]).prompt
    assert prompt == f"{START}<｜User｜>Hello<｜Assistant｜>{ending}"


@pytest.mark.parametrize("name", FAMILIES)
def test_no_order_of_turns_is_refused_or_loses_a_word(speaker, name):
    messages = [said("assistant", "w0"), said("user", "w1"), result("lost", "w2"), said("assistant", "")]
    messages += [said("system", "w3"), said("assistant", "w4"), calling(("a", "f", {}), ("b", "f", {}))]
    messages += [result("b", "w5"), said("user", "w6")]
    prompt = speaker(name).ask(messages).prompt
    places = [prompt.index(f"w{number}") for number in range(7)]
    assert places == sorted(places)


def test_r1s_second_round_is_written_like_its_first(speaker):
    def call(name, arguments):
        return f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>"

    def round_of(calls, results):
        outputs = "".join(f"<｜tool▁output▁begin｜>{text}<｜tool▁output▁end｜>" for text in results)
        asked = f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>{END}"
        return f"{asked}<｜tool▁outputs▁begin｜>{outputs}<｜tool▁outputs▁end｜>"

    second = call("g", '{"tag": "</think>"}') + "\n" + call("g", '{"n": 1}')
    expected = f"<｜User｜>Hello<｜Assistant｜>{round_of(call('f', '{}'), 'A')}More.{round_of(second, 'BC')}"
    assert speaker("r1").ask(TWO_ROUNDS).prompt == expected


@pytest.mark.parametrize("system", ["", "Be brief."])
def test_v31_lists_tools_in_the_layout_of_its_model_card(speaker, system):
    messages = [said("system", system), HELLO] if system else [HELLO]
    prompt = speaker("v3.1").ask(messages, tools=[CLOCK, tool("f", {"type": "object"})]).prompt
    assert prompt.startswith(
        f"(system){system}\n\n## Tools\nYou have access to the following tools:\n\n"
        "### clock\nDescription: Tells the time.\n\nParameters: {}\n\n"
        '### f\nDescription: \n\nParameters: {"type": "object"}\n\n'
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n<｜tool▁calls▁begin｜>"
    )
    assert "chain them directly without separators or spaces(user)Hello" in prompt


@pytest.mark.parametrize(
    ("name", "order"), [("r1", ["First.", "clock", "Second."]), ("v3.1", ["First.", "Second.", "clock"])]
)
def test_tools_follow_the_first_system_message_and_in_v31_the_last(speaker, name, order):
    prompt = speaker(name).ask([said("system", "First."), said("system", "Second."), HELLO], tools=[CLOCK]).prompt
    assert sorted(order, key=prompt.index) == order


@pytest.mark.parametrize("name", ["k2", "k2.5"])
def test_kimi_writes_its_arguments_in_the_order_that_it_is_shown(speaker, name):
    numbers = {key: {"type": "integer"} for key in ("to", "z", "from", "y")}
    inner = {"type": "object", "properties": numbers, "required": ["y", "z"], "additionalProperties": False}
    exchange = speaker(name).ask(tools=[tool("f", having(span=inner))], tool_choice="required")
    arguments = {"span": {"from": 3, "to": 4, "y": 2, "z": 1}}
    assert exchange.accepts("</think>" + written_calls(FAMILIES[name], [("f", arguments)]))


@pytest.mark.parametrize("name", ["k2", "k2.5"])
def test_kimis_tools_as_json_have_sorted_keys(speaker, name):
    schema = having(z={"type": "string"}, a={"const": 1})  # K2.5 has no declaration for `const`.
    listed = [{"type": "function", "function": {"name": "f", "description": "", "parameters": schema}}]
    assert speaker(name).ask(tools=listed).prompt.startswith(json.dumps(listed, sort_keys=True))


def test_k25_gets_its_tools_as_declarations(speaker):
    properties = {
        "unit": {"enum": ["C", None], "default": "C"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 3, "description": "In order."},
        "day": {"type": ["integer", "null"]},
    }
    stop = having(names={"type": "array", "items": {"type": "string", "description": "One."}})
    schema = {"type": "object", "properties": properties, "required": ["stops"], "$defs": {"Stop": stop}}
    assert speaker("k2.5").ask(tools=[CLOCK, tool("route", schema)]).prompt.partition("(user)")[0].splitlines() == [
        "# Tools",
        "",
        "## functions",
        "namespace functions {",
        "// Tells the time.",
        "type clock = (_: {}) => any;",
        "interface Stop {",
        "  names: Array<",
        "    // One.",
        "    string",
        "  >,",
        "  [k: string]: never",
        "}",
        "type route = (_: {",
        "  // In order.",
        "  // maxItems: 3",
        "  stops: Array<Stop>,",
        "  day?: number | null,",
        '  // Default: "C"',
        '  unit?: "C" | None',
        "}) => any;",
        "}",
    ]


@pytest.mark.parametrize(("name", "first"), [("k2", 0), ("k2.5", 1)])
def test_kimis_results_have_the_ids_that_the_prompt_gives_their_calls(speaker, name, first):
    prompt = speaker(name).ask(TWO_ROUNDS).prompt
    assert f'functions.g:{first}{KIMI[2]}{{"tag"' in prompt
    assert f"functions.g:{first + 1} C(tool)functions.g:{first} B" in prompt


def test_a_template_that_keeps_its_own_list_of_calls_takes_them(speaker):
    keeps = "{% set ids = [] %}" + FAMILIES["k2.5"].source.replace("{{ c.id }}", "{{ ids.append(c.id) or c.id }}")
    prompt, _ = Template(speaker("k2.5").tokenizer, keeps).render(Chat(TWO_ROUNDS[:3]))
    assert "(tool)functions.f:0 A" in prompt


@pytest.mark.parametrize(
    ("fields", "effort"),
    [({}, "none"), ({"thinking": True}, "high"), ({"reasoning_effort": "low"}, "high"), ({"thinking": False}, "none")],
)
def test_mistral_gets_one_of_its_two_efforts(speaker, fields, effort):
    assert speaker("mistral").ask(**fields).prompt == f"(effort {effort})(user)Hello"


def test_mistrals_reasoning_is_read_limited_and_taken_back_in_its_own_tags(speaker):
    read = speaker("mistral").ask(thinking=True).read("[THINK]Hm <think>.[/THINK]Yes.")
    assert (read.reasoning, read.text) == ("Hm <think>.", "Yes.")
    limited = speaker("mistral").ask(thinking_token_budget=2)
    assert limited.tokenizer.decode(limited.read("[THINK]ab").tokens, False) == "[THINK]ab[/THINK]</s>"
    prompt = speaker("mistral").ask(TWO_ROUNDS).prompt
    assert "[THINK]Second.[/THINK]More.[TOOL_CALLS]g[ARGS]" in prompt and prompt.endswith("(tool)B(tool)C")
    begun = said("assistant", "", reasoning_content="Hm,", prefix=True)
    assert speaker("mistral").ask([HELLO, begun]).prompt == "(effort high)(user)Hello[THINK]Hm,"


@pytest.mark.parametrize(
    ("fields", "sent", "ending", "budget"),
    [
        ({}, "max", "<think>", None),
        ({"thinking": True}, "max", "<think>", None),
        ({"thinking": False}, "low", "<think></think>", None),
        ({"reasoning_effort": "minimal"}, "low", "<think>", 256),
        ({"reasoning_effort": "low"}, "low", "<think>", None),
        ({"reasoning_effort": "medium"}, "high", "<think>", 8192),
        ({"reasoning_effort": "xhigh"}, "max", "<think>", None),
    ],
)
def test_glm_5_3_gets_the_nearest_effort_that_it_knows(speaker, fields, sent, ending, budget):
    exchange = Speaker(None, speaker("glm").language.model.folder, chat_template=GLM_5_3).ask(**fields)
    assert exchange.prompt == f"(effort {sent})(user)Hello(assistant){ending}"
    assert exchange.job.parsing.reasoning_budget == budget


def test_ling_may_put_each_argument_on_a_line_as_its_instructions_show(speaker):
    exchange = speaker("ling").ask(tools=[tool("f", having(a={"type": "string"}, b={"type": "integer"}), strict=True)])
    call = ("f", {"a": "x\n", "b": 1})
    written = "</think>" + written_calls(FAMILIES["ling"], [call]).replace("</arg_value><", "</arg_value>\n<")
    assert exchange.accepts(written)
    assert exchange.calls(written) == [call]
    assert not exchange.accepts(written.replace("f\n", "f").replace(">1<", ">one<"))
