"""What the tests of the Responses API share."""

import json

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Today's.", "parameters": CITY, "strict": False}
QUESTION = {"role": "user", "content": "Rain?"}
THINK = {"effort": "high"}


def respond(scripted, *replies, **fields):
    scripted.say(*replies)
    return scripted.client.responses.create(**{"model": scripted.model, "input": "Rain?"} | fields)


def streamed(scripted, *replies, **fields):
    """The events, once the client's own helper has accepted their order."""
    scripted.say(*replies)
    with scripted.client.responses.stream(**{"model": scripted.model, "input": "Rain?"} | fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def deltas(events, kind):
    return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")


def prompt_for(scripted, **fields):
    respond(scripted, **fields)
    return scripted.prompt


def shown_tools(scripted):
    """By name, from the latest prompt."""
    _, found, rest = scripted.prompt.partition("<|im_start|>tools\n")
    tools = json.loads(rest.partition("<|im_end|>")[0]) if found else []
    return {tool["function"]["name"]: tool["function"] for tool in tools}
