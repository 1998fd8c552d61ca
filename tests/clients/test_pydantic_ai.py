"""The pydantic-ai package, against the demo model."""

import asyncio
from typing import Literal

import pytest
from pydantic_ai import Agent, NativeOutput

from .frameworks import QUESTION, Capital, pydantic_ai_model

# Left to itself, the demo model repeats a call until it is out of tokens.
SETTINGS = {"max_tokens": 80, "parallel_tool_calls": False}


@pytest.fixture(params=["responses", "chat", "messages"])
def model(request, server):
    return pydantic_ai_model(server, request.param)


def test_a_run_and_its_stream_give_the_same_answer(model):
    agent = Agent(model, model_settings=SETTINGS)

    async def run_and_stream():
        async with agent.run_stream(QUESTION) as stream:
            text = "".join([piece async for piece in stream.stream_text(delta=True)])
        return await agent.run(QUESTION), text

    whole, text = asyncio.run(run_and_stream())
    assert "Paris" in text and text == whole.output


def test_a_forced_call_runs_the_tool_and_its_result_goes_back(model):
    asked = []

    def capital(country: Literal["France", "Italy"]) -> str:
        """Look up a capital."""
        asked.append(country)
        return "Paris"

    def force_once(context):
        return SETTINGS | {"tool_choice": "none" if asked else "required"}

    result = asyncio.run(Agent(model, tools=[capital], model_settings=force_once).run(QUESTION))
    assert asked == ["France"] and "Paris" in result.output


@pytest.mark.parametrize("output_type", [Capital, NativeOutput(Capital)], ids=["tool", "native"])
def test_a_run_ends_with_the_output_type(model, output_type):
    result = asyncio.run(Agent(model, output_type=output_type, model_settings=SETTINGS).run(QUESTION))
    assert result.output.city == "Paris"
