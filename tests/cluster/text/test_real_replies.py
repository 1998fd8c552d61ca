"""What models are reported to write: a call that a person would read as one is a call, and a mention is text."""

import json
import random
import time
import timeit

import pytest
from families import FAMILIES, KIMI, calls_of, having, tool, written_calls

from latentserve.cluster.ingress.outputs import FinishReason

# ruff: noqa: RUF001
STRING = {"type": "string"}
TOOLS = [tool("read", having(path=STRING)), tool("weather", having(city=STRING, days={"type": "integer"}))]
READ = ("read", {"path": "/a"})
WEATHER = ("weather", {"city": "Oslo", "days": 3})
EVERY_WAY = [(name, special) for name in FAMILIES for special in (True, False)]
STRICT = [tool("read", having(path={"enum": ["/a"]}), strict=True)]
BEGIN, OPEN, ARGUMENTS, CLOSE, END = KIMI


def answering(speaker, tools=TOOLS, **fields):
    """The exchange, and what a reply needs before its answer."""
    exchange = speaker.ask(tools=tools, **fields)
    opening, closing = speaker.family.think
    return exchange, closing if exchange.prompt.endswith(opening) else ""


def thinking(speaker, tools=TOOLS):
    """The exchange, and what a reply needs before its reasoning."""
    exchange = speaker.ask(tools=tools, thinking=True)
    opening = speaker.family.think[0]
    return exchange, "" if exchange.prompt.endswith(opening) else opening


def said(exchange, reply):
    read = exchange.read(reply, random.Random(0))
    assert exchange.calls(reply) == calls_of(read)
    return read.text, calls_of(read)


def continuing(speaker, **message):
    return speaker.ask(
        [{"role": "user", "content": "?"}, {"role": "assistant", "prefix": True, **message}], tools=TOOLS
    )


@pytest.mark.parametrize(
    "written",
    [
        "read<arg_key>path</arg_key>/a</arg_value>",
        "read<arg_key>path</arg_key></arg_key><arg_value>/a</arg_value>",
        "read<arg_key><arg_key>path</arg_key><arg_value>/a</arg_value>",
        "readpath</arg_key><arg_value>/a</arg_value>",
        "read path</arg_key><arg_value>/a</arg_value>",
        "read<tool_call>path</arg_key><arg_value>/a</arg_value>",
        "read<tool_call>read<arg_key>path</arg_key><arg_value>/a",
        "read</arg_key><arg_key>path</arg_key><arg_value>/a</arg_value>",
        "read<arg_key>path<arg_key><arg_value>/a</arg_value>",
        "read<arg_key>path</arg_value><arg_value>/a</arg_value>",
        "read<arg_key>path</arg_key><arg_value>/a<arg_value>",
        "read<arg_key>path</arg_key><arg_value>/a</arg_key>\n",
        'read{"path": "/a"}',
        '\n```json\n{"name": "read", "arguments": {"path": "/a"}}\n```\n',
        '[{"name": "read", "arguments": {"path": "/a"}}]',
        '{{"name": "read", "arguments": {"path": "/a"}}}',
        '{"type": "function", "function": {"name": "read", "arguments": {"path": "/a"}}}',
        '{"id": "1", "name": "read", "args": {"path": "/a"}}',
        '{"name": "read", "path": "/a"}',
    ],
)
def test_glms_damaged_tags_are_read_through(speaker, written):
    exchange, start = answering(speaker("glm"))
    assert said(exchange, f"{start}<tool_call>{written}</tool_call>") == ("", [READ])


@pytest.mark.parametrize(
    "written",
    [
        f'<|tool_call_section_begin|>{OPEN}functions.read:0{ARGUMENTS}{{"path": "/a"}}{CLOSE}<|tool_call_section_end|>',
        f'{OPEN}functions.read:0{ARGUMENTS}{{"path": "/a"}}{CLOSE}',
        f'{BEGIN}{OPEN}call_abc123{ARGUMENTS}{{"path": "/a"}}{CLOSE}{END}',
        f'{BEGIN}{OPEN}call_abc123{ARGUMENTS}{{"name": "read", "arguments": {{"path": "/a"}}}}{CLOSE}{END}',
        f'{BEGIN}{OPEN}functions.read{ARGUMENTS}{{"path": "/a"}}{CLOSE}{END}',
        f'{BEGIN} {OPEN} functions_read_3 {ARGUMENTS} {{"path": "/a"}} {CLOSE} {END}',
        f'{BEGIN}{OPEN}functions.read:0{ARGUMENTS}"{{\\"path\\": \\"/a\\"}}"{CLOSE}{END}',
    ],
)
def test_kimis_other_markers_and_ids_give_the_call(speaker, written):
    exchange, start = answering(speaker("k2"))
    assert said(exchange, f"{start}On it.{written}") == ("On it.", [READ])
    read = exchange.read(f"Hm.{written}")
    assert (read.reasoning, read.text, calls_of(read)) == ("Hm.", "", [READ])


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("glm", "<tool_call>now()</tool_call>"),
        ("hermes", '<tool_call>{"id": "1", "name": "now", "arguments": {}}</tool_call>'),
        ("mistral", "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}"),
        ("r1", written_calls(FAMILIES["r1"], [("now", {})]).replace("{}\n", "")),
    ],
)
def test_a_call_without_arguments_may_be_written_loosely(speaker, name, written):
    exchange, start = answering(speaker(name), [tool("now", having())])
    assert said(exchange, start + written) == ("", [("now", {})])


def test_a_list_of_calls_is_read_and_an_empty_section_is_dropped(speaker):
    listed = json.dumps([{"name": name, "arguments": arguments} for name, arguments in (READ, WEATHER)])
    assert said(answering(speaker("mistral"))[0], f"[TOOL_CALLS]{listed}") == ("", [READ, WEATHER])
    exchange, start = answering(speaker("k2"))
    assert said(exchange, f"{start}{BEGIN}{END}Hello.") == ("Hello.", [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm", "End a search</tool_call> so."),
        ("glm", "In research<arg_key> is rare."),
        ("v3.2", '<div class="search">{items}</div>'),
        ("v3.2", '<input type="search">'),
        ("hermes", "search {x}"),
    ],
)
def test_a_tools_name_in_a_sentence_or_in_html_is_text(speaker, name, text):
    exchange, start = answering(speaker(name), [*TOOLS, tool("search", {})])
    assert said(exchange, start + text) == (text, [])
    assert said(exchange, start + written_calls(FAMILIES[name], [READ]) + text) == (text, [READ])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_between_quotation_marks_is_text(speaker, name):
    exchange, start = answering(speaker(name))
    written = written_calls(FAMILIES[name], [READ])
    for text in (f'Write "{written}" to read.', f"写“{written}”。"):
        assert said(exchange, start + text) == (text, [])
    for text in ('Reading "/a"', 'Reading "'):
        assert said(exchange, start + text + written) == (text, [READ])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_in_the_think_block_is_made_once_and_leaks_no_think_tag(speaker, name):
    exchange, start = thinking(speaker(name))
    closing = FAMILIES[name].think[1]
    read, weather = (written_calls(FAMILIES[name], [call]) for call in (READ, WEATHER))
    assert said(exchange, f"{start}Hm.{read}{closing}On it.{read}") == ("On it.", [READ])
    assert said(exchange, f"{start}Hm.{read}{closing}{weather}") == ("", [READ, WEATHER])
    assert said(exchange, f"{start}{read}Sent.{closing}") == ("Sent.", [READ])


def test_a_value_may_end_in_another_tag_than_its_own(speaker):
    exchange, start = answering(speaker("glm"))
    call = ("read", {"path": "a</arg_key>\n"})
    assert said(exchange, start + written_calls(FAMILIES["glm"], [call])) == ("", [call])


def test_an_id_that_two_tools_could_have_is_not_guessed(speaker):
    exchange, start = answering(speaker("k2"), [*TOOLS, tool("delete", having(path=STRING))])
    written = f'{BEGIN}{OPEN}call_abc123{ARGUMENTS}{{"path": "/a"}}{CLOSE}{END}'
    assert said(exchange, start + written) == ('call_abc123 {"path": "/a"}', [])


def test_dsml_is_read_under_its_other_names(speaker):
    exchange, start = answering(speaker("v3.2"))
    written = written_calls(FAMILIES["v3.2"], [READ])
    names = [("function_calls", "tool_calls"), ("<｜DSML｜parameter", "<parameter"), ("｜", "|")]
    for old, new in [*names, (' string="true"', "")]:
        assert said(exchange, start + written.replace(old, new)) == ("", [READ])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("glm", "<arg_value>3</arg_value>", ""),
        ("glm", "</arg_key><arg_value>3", "3"),
        ("v3.2", '<｜DSML｜parameter name="days" string="false">', ""),
        *((name, '"Oslo"', '"Oslo"}') for name in ("v3.1", "k2", "mistral", "hermes")),
        *((name, '"Oslo", "days": 3}', '"Oslo') for name in ("v3.1", "k2", "mistral", "hermes")),
    ],
)
def test_a_call_that_lost_an_argument_is_not_json_and_the_next_one_is_whole(speaker, name, old, new):
    exchange, start = answering(speaker(name))
    read = exchange.read(start + written_calls(FAMILIES[name], [WEATHER, READ]).replace(old, new))
    broken, whole = read.calls
    assert (read.text, broken.name, whole.name, whole.arguments) == ("", "weather", "read", '{"path": "/a"}')
    with pytest.raises(ValueError, match="line 1"):
        calls_of(read)


@pytest.mark.parametrize(("name", "special"), EVERY_WAY)
def test_an_example_in_code_is_text_and_is_not_enforced(speaker, name, special):
    exchange, start = answering(speaker(name, special), STRICT)
    family = FAMILIES[name]
    real = written_calls(family, [READ])
    made_up = written_calls(family, [("function_name", {"key": "value"})])
    texts = [f"So:\n```\n{real}\n```\nSee?", f"So:\n```\n{made_up}\n```", f"Write `{family.first_marker}` first."]
    for text in [*texts, f"The {family.first_marker} tag opens it."]:
        assert exchange.accepts(start + text) and exchange.accepts(f"{start}{text}\n{real}")
        assert said(exchange, start + text) == (text, [])
        assert said(exchange, f"{start}{text}\n{real}") == (text, [READ])
        assert not exchange.accepts(f"{start}{text}\n{written_calls(family, [('read', {'path': '/b'})])}")
    assert not exchange.accepts(start + made_up)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_after_code_that_never_closes_is_a_call(speaker, name):
    exchange, start = answering(speaker(name))
    call = ("read", {"path": "`a`\n```\nb\n```\n"})
    for text in ("```python\nprint(1)", "A stray ` here."):
        assert said(exchange, f"{start}{text}\n{written_calls(FAMILIES[name], [call])}") == (text, [call])
    strict, _ = answering(speaker(name), STRICT)
    reply = f"{start}```\n{written_calls(FAMILIES[name], [READ])}"
    assert strict.accepts(reply) and said(strict, reply) == ("```", [READ])


def test_code_that_a_prefix_opened_holds_an_example(speaker):
    reply = written_calls(FAMILIES["glm"], [READ]) + "\n```"
    assert said(continuing(speaker("glm"), content="```xml\n"), reply) == (reply, [])


@pytest.mark.parametrize(("name", "special"), EVERY_WAY)
def test_a_call_that_the_reasoning_only_drafts_is_reasoning(speaker, name, special):
    exchange, start = thinking(speaker(name, special), STRICT)
    family = FAMILIES[name]
    for call in (READ, ("function_name", {"key": "value"})):
        thought = f"I could write {written_calls(family, [call])} but there is no need."
        reply = f"{start}{thought}{family.think[1]}Done."
        read = exchange.read(reply)
        assert exchange.accepts(reply)
        assert (read.reasoning, read.text, read.calls) == (thought, "Done.", [])
    forced = speaker(name, special).ask(tools=STRICT, thinking=True, tool_choice="required")
    call = written_calls(family, [READ])
    drafted = f"{start}Say {call} next.{family.think[1]}"
    assert forced.accepts(drafted + call) and not forced.accepts(drafted)
    assert forced.calls(drafted + call) == [READ]


@pytest.mark.parametrize("tools", [[], TOOLS, STRICT])
def test_a_reply_that_ends_in_the_prompts_think_block_is_the_answer(speaker, tools):
    exchange = speaker("glm").ask(tools=tools)
    assert not exchange.compiled or exchange.accepts("Paris.")
    assert exchange.read("Paris.").text == "Paris."
    assert exchange.read("Paris.", finish="length").text == ""
    assert exchange.read("Paris.</think>").text == ""


@pytest.mark.parametrize(("name", "special"), EVERY_WAY)
def test_no_call_can_begin_under_tool_choice_none(speaker, name, special):
    exchange, start = answering(speaker(name, special), tool_choice="none")
    family = FAMILIES[name]
    if special:
        bias = dict(exchange.choice().submit.sampling.logit_bias)
        marker = exchange.tokenizer.encode(family.first_marker, add_special=False)
        assert min(bias.get(token, 0) for token in marker) < -1e6 and not exchange.job.grammar
    else:
        assert exchange.accepts(f"{start}It is <b>warm</b>.") and exchange.accepts("Paris.")
        assert not exchange.accepts(start + written_calls(family, [READ]))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_stop_string_cuts_the_content_and_never_a_call(speaker, name):
    exchange, start = answering(speaker(name), stop=["Oslo", "\n", "/"])
    written = written_calls(FAMILIES[name], [WEATHER, READ])
    assert said(exchange, f"{start}On it.{written}") == ("On it.", [WEATHER, READ])
    read = exchange.read(f"{start}In Oslo.{written}")
    assert (read.text, read.calls, read.stop_string, read.finish) == ("In ", [], "Oslo", FinishReason.STOP)


@pytest.mark.parametrize(("stop", "calls"), [("<tool_call>", []), ("</tool_call>", [WEATHER])])
def test_a_marker_may_be_a_stop_string(speaker, stop, calls):
    exchange, start = answering(speaker("glm"), stop=[stop])
    assert said(exchange, f"{start}On it.{written_calls(FAMILIES['glm'], [WEATHER, READ])}") == ("On it.", calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_tools_change_no_white_space_of_a_reply_without_calls(speaker, name):
    exchange, start = answering(speaker(name))
    assert exchange.read(f"{start}    return 1\n").text == "    return 1\n"
    assert continuing(speaker(name), content="def f():").read("\n    pass\n").text == "\n    pass\n"


def test_continued_reasoning_keeps_its_newlines_and_no_think_tag_is_doubled(speaker):
    read = continuing(speaker("glm"), content="", reasoning_content="One.").read("\nTwo.</think></think>Three.")
    assert (read.reasoning, read.text) == ("\nTwo.", "Three.")
    assert continuing(speaker("glm"), content="<think>One.</think>").read("</think>Two.").text == "Two."


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_are_streamed_and_text_is_not_held_for_long(speaker, name):
    exchange, start = answering(speaker(name))
    text = f"Use `{FAMILIES[name].first_marker}` in a reply.\n```\n{'x = 1; ' * 40}\n```\n"
    deltas = list(exchange.deltas(start + text + written_calls(FAMILIES[name], [("read", {"path": "a b " * 50})])))
    assert max(len(delta.text) for delta in deltas) < 50
    assert max(len(call.arguments) for delta in deltas for call in delta.calls) < 20


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ("", "<tool_call>"),
        ("", " "),
        ("```\n", "<tool_call>read<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>"),
        ("<tool_call>read<arg_key>path</arg_key><arg_value>", "</tool_call> a"),
        ("", '<tool_call>{"a'),
        ("", '{"name": "read", "arguments": '),
    ],
)
def test_parsing_takes_time_in_proportion_to_the_reply(speaker, start, unit):
    exchange, closing = answering(speaker("glm"))

    def seconds(count):
        parser = exchange.choice().answer_parser

        def parse():
            for text in [closing + start, *[unit] * count, "</tool_call>"]:
                parser.push(text, may_stop=True)
            parser.flush(ended=True)

        return timeit.timeit(parse, timer=time.process_time, number=1)  # It turns the collector off.

    assert seconds(4000) < 24 * seconds(500) + 0.05
