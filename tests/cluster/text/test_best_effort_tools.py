"""What the Responses API asks of chat for a tool with no `strict`, in each family's format."""

import pytest
from families import FAMILIES, written_calls


def best_effort(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema, "best_effort": True}}


def needing(*keys):
    return {"type": "object", "properties": {key: {"type": "integer"} for key in keys}, "required": list(keys)}


def may_call(exchange, family, name, arguments):
    reasoning = "</think>" if exchange.prompt.endswith("<think>") else ""
    return exchange.accepts(reasoning + written_calls(FAMILIES[family], [(name, arguments)]))


@pytest.mark.parametrize("family", ["glm", "hermes"])
def test_of_very_many_tools_the_small_ones_are_enforced_and_all_can_be_called(speaker, family):
    large = [best_effort(f"large{number}", needing(*(f"k{number}_{key}" for key in range(8)))) for number in range(120)]
    exchange = speaker(family).ask(tools=[*large, best_effort("small", needing("a"))])
    assert may_call(exchange, family, "small", {"a": 1})
    assert not may_call(exchange, family, "small", {"b": 1})
    assert not may_call(exchange, family, "large0", {"b": 1})
    assert may_call(exchange, family, "large119", {"b": 1})
