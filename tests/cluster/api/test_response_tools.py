"""Every kind of tool in the Responses API, through the openai client with its strict validation on."""

import json

import openai
import pytest
from responding import CITY, QUESTION, WEATHER, deltas, prompt_for, respond, shown_tools, streamed
from scripted import calling

from latentserve.cluster.api.responses.events import EventLog
from latentserve.cluster.api.responses.output import OutputOptions, OutputWriter
from latentserve.cluster.ingress.outputs import Delta
from latentserve.cluster.text.calls import Call

BERN = '{"city": "Bern"}'
CLOCK = WEATHER | {"name": "clock"}
SUM = 'start: NUMBER (" + " NUMBER)*\nNUMBER: /[0-9]+/'
ADD = {"type": "custom", "name": "add", "format": {"type": "grammar", "syntax": "lark", "definition": SUM}}
HOSTED = [
    {"type": "web_search", "external_web_access": False},
    {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": CITY},
    {"type": "mcp", "server_label": "wiki", "authorization": "secret"},
    {"type": "shell", "environment": {"type": "container_auto"}},
]


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": list(tools)}


def allowing(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


def test_hosted_tools_are_left_out_of_the_prompt_and_of_the_echo(scripted):
    plain = prompt_for(scripted, tools=[WEATHER])
    response = respond(scripted, tools=[*HOSTED, WEATHER])
    assert scripted.prompt == plain
    assert [tool.to_dict() for tool in response.tools] == [WEATHER]


@pytest.mark.parametrize(
    ("tools", "choice", "words"),
    [
        ([*HOSTED, WEATHER], {"type": "web_search"}, "'web_search' is not supported"),
        ([*HOSTED, WEATHER], {"type": "mcp", "server_label": "wiki"}, "'mcp' is not supported"),
        ([*HOSTED, WEATHER], allowing("required", {"type": "web_search"}), "hosted ones"),
        (HOSTED, "required", "hosted ones"),
        ([WEATHER], allowing("auto", {"type": "function", "name": "clock"}), "'clock', which is not among"),
        ([WEATHER], {"type": "custom", "name": "weather"}, "'weather', which is not among"),
        ([namespace("a", WEATHER), namespace("b", WEATHER)], {"type": "function", "name": "weather"}, "'b.weather'"),
        ([namespace("a", WEATHER, WEATHER)], "auto", "same name"),
        ([ADD | {"format": {"type": "grammar", "syntax": "lark"}}], "auto", "its definition"),
        ([{"type": "function", "function": WEATHER}], "auto", "a tool for chat completions"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused_by_name(scripted, tools, choice, words):
    with pytest.raises(openai.BadRequestError, match=words):
        respond(scripted, tools=tools, tool_choice=choice)


def test_two_namespaces_hold_the_same_name_and_each_call_comes_back_in_its_own(scripted):
    tools = [namespace("east", WEATHER, CLOCK), namespace("west", WEATHER), WEATHER]
    written = "".join(calling(name, BERN) for name in ("west.weather", "east.weather", "weather", "clock"))
    response = streamed(scripted, written, tools=tools)[-1].response
    assert list(shown_tools(scripted)) == ["east.weather", "east.clock", "west.weather", "weather"]
    assert scripted.prompt.count("All about east.") == 1
    assert [tool.to_dict() for tool in response.tools] == tools
    called = [(call.namespace, call.name) for call in response.output]
    assert called == [("west", "weather"), ("east", "weather"), (None, "weather"), ("east", "clock")]

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Wet."} for call in response.output]
    by_value = prompt_for(scripted, tools=tools, input=[QUESTION, *response.output, *results])
    assert written.replace('"clock"', '"east.clock"') in by_value
    assert by_value == prompt_for(scripted, tools=tools, input=results, previous_response_id=response.id)


@pytest.mark.parametrize("choice", [{"name": "clock"}, {"name": "east.clock"}, {"name": "clock", "namespace": "east"}])
def test_a_tool_in_a_namespace_can_be_forced(scripted, choice):
    ask = {"tools": [namespace("east", WEATHER, CLOCK)], "tool_choice": {"type": "function"} | choice}
    [call] = respond(scripted, calling("east.clock", BERN), **ask).output
    assert (call.namespace, call.name) == ("east", "clock")
    with pytest.raises(openai.BadRequestError, match="grammar forbids"):
        respond(scripted, calling("east.weather", BERN), **ask)


@pytest.mark.parametrize(("tools", "name"), [([ADD], "add"), ([namespace("maths", ADD)], "maths.add")])
def test_a_custom_tool_is_called_with_text_that_fits_its_grammar(scripted, tools, name):
    events = streamed(scripted, calling(name, '{"input": "12 + 30"}'), tools=tools)
    [call] = events[-1].response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "add", "12 + 30")
    assert call.namespace == ("maths" if "." in name else None)
    assert deltas(events, "custom_tool_call_input") == "12 + 30"
    assert [event.input for event in events if event.type == "response.custom_tool_call_input.done"] == ["12 + 30"]

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "It is 42."}
    later = respond(scripted, tools=tools, input=[QUESTION, call, result])
    assert calling(name, '{"input": "12 + 30"}') in scripted.prompt and "It is 42." in scripted.prompt
    listed = scripted.client.responses.input_items.list(later.id, order="asc")
    assert [item.type for item in listed] == ["message", "custom_tool_call", "custom_tool_call_output"]
    with pytest.raises(openai.BadRequestError, match="grammar forbids"):
        respond(scripted, calling(name, '{"input": "twelve"}'), tools=tools)


def test_only_allowed_tools_are_called_and_the_prompt_stays_the_same(scripted):
    tools = [WEATHER, namespace("east", CLOCK), *HOSTED]
    whole = prompt_for(scripted, tools=tools)
    choice = allowing("auto", {"type": "function", "name": "clock"}, {"type": "web_search"})
    response = respond(scripted, calling("east.clock", BERN), tools=tools, tool_choice=choice)
    assert (scripted.prompt, response.tool_choice.to_dict(), response.output[0].name) == (whole, choice, "clock")
    assert respond(scripted, "Dry.", tools=tools, tool_choice=choice).output_text == "Dry."
    assert respond(scripted, "Dry.", tools=tools, tool_choice=allowing("auto", {"type": "web_search"})).output_text
    assert scripted.prompt == whole
    for reply, mode in [(calling("weather", BERN), "auto"), ("Dry.", "required")]:
        with pytest.raises(openai.BadRequestError, match="grammar forbids"):
            respond(scripted, reply, tools=tools, tool_choice=allowing(mode, {"type": "namespace", "name": "east"}))


def test_a_deferred_tool_is_shown_at_once_and_one_for_programs_alone_is_not(scripted):
    tools = [WEATHER | {"defer_loading": True, "output_schema": CITY}, CLOCK | {"allowed_callers": ["programmatic"]}]
    response = respond(scripted, tools=[*tools, {"type": "tool_search"}])
    assert list(shown_tools(scripted)) == ["weather"]
    assert json.dumps(CITY) in shown_tools(scripted)["weather"]["description"]
    assert [tool.to_dict() for tool in response.tools] == tools


def test_a_deferred_function_is_called_in_a_namespace_of_its_own_name(scripted):
    tools = [WEATHER | {"defer_loading": True}]
    [call] = respond(scripted, calling("weather", BERN), tools=tools).output
    assert (call.namespace, call.name) == ("weather", "weather")
    assert calling("weather", BERN) in prompt_for(scripted, tools=tools, input=[QUESTION, call, QUESTION])


def test_items_add_remove_and_restore_tools(scripted):
    def shown_after(*items):
        respond(scripted, tools=[WEATHER], input=[*items, QUESTION])
        return list(shown_tools(scripted))

    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    weather = {"type": "function", "name": "weather"}
    added = {"type": "additional_tools", "role": "developer", "tools": [namespace("functions", CLOCK), *HOSTED]}
    found = {"type": "tool_search_output", "call_id": "c", "tools": [namespace("east", CLOCK)]}
    assert shown_after(added, found) == ["weather", "clock", "east.clock"]
    assert shown_after(update(add=[{"definition": CLOCK}], remove=[weather])) == ["clock"]
    assert shown_after(update(replace=[])) == []
    assert shown_after(added, update(replace=[{"reference": weather}, {"definition": HOSTED[0]}])) == ["weather"]
    [call] = respond(scripted, calling("clock", BERN), input=[added, QUESTION]).output
    assert (call.namespace, call.name) == ("functions", "clock")


@pytest.mark.parametrize(
    ("name", "field", "arguments", "result"),
    [
        ("shell", "action", {"commands": ["ls"]}, [{"stdout": "a.txt", "stderr": "", "outcome": {"type": "timeout"}}]),
        ("local_shell", "action", {"command": ["ls", "."]}, "a.txt"),
        ("apply_patch", "operation", {"type": "create_file", "path": "a", "diff": "+b"}, "Made a.txt"),
    ],
)
def test_the_built_in_tools_that_the_client_runs_are_called(scripted, name, field, arguments, result):
    written = calling(name, json.dumps(arguments))
    [call] = streamed(scripted, written, tools=[{"type": name}])[-1].response.output
    assert call.type == f"{name}_call" and getattr(call, field).to_dict().items() >= arguments.items()
    answer = {"type": f"{name}_call_output", "call_id": call.call_id, "output": result}
    prompt = prompt_for(scripted, tools=[{"type": name}], input=[QUESTION, call.model_dump(), answer])
    assert written in prompt and "a.txt" in prompt
    cut = respond(scripted, written, tools=[{"type": name}], max_output_tokens=20)
    assert (cut.status, cut.output) == ("incomplete", [])


def test_text_beside_calls_is_commentary(scripted):
    before, call = respond(scripted, f"Wait.{calling('weather', BERN)}", tools=[WEATHER]).output
    assert (before.phase, call.arguments) == ("commentary", BERN)
    assert respond(scripted, "Dry.", tools=[WEATHER]).output[0].phase == "final_answer"


def test_a_step_that_ends_a_call_and_goes_on_with_text_keeps_them_apart():
    output = OutputWriter(EventLog("resp_1", wanted=False), OutputOptions(), lambda prefix, place: f"{prefix}_{place}")
    output.add(Delta(0, calls=[Call(0, '{"city": ', "call_1", "weather")]), [])
    output.add(Delta(0, text="So.", calls=[Call(0, '"Bern"}')]), [])
    output.close_item("completed")
    call, message = output.items
    assert (call["arguments"], message["content"][0]["text"]) == (BERN, "So.")
