"""The openai-agents package, against the demo model."""

import asyncio
from typing import Literal

import pytest
from agents import Agent, ModelSettings, Runner, function_tool

from .frameworks import QUESTION, Capital, openai_agents_model


@pytest.fixture(params=["responses", "chat"])
def agent(request, server):
    model = openai_agents_model(server, request.param)
    return Agent("geographer", model=model, model_settings=ModelSettings(max_tokens=80))


def test_a_run_and_its_stream_give_the_same_answer(agent):
    async def run_and_stream():
        whole = await Runner.run(agent, QUESTION)
        streamed = Runner.run_streamed(agent, QUESTION)
        events = [event.data async for event in streamed.stream_events() if event.type == "raw_response_event"]
        return whole, streamed, "".join(each.delta for each in events if each.type == "response.output_text.delta")

    whole, streamed, text = asyncio.run(run_and_stream())
    assert "Paris" in text and text == streamed.final_output == whole.final_output


def test_a_forced_call_runs_the_tool_and_its_result_goes_back(agent):
    asked = []

    @function_tool
    def capital(country: Literal["France", "Italy"]) -> str:
        """Look up a capital."""
        asked.append(country)
        return "Paris"

    settings = ModelSettings(max_tokens=80, tool_choice="capital")
    result = asyncio.run(Runner.run(agent.clone(tools=[capital], model_settings=settings), QUESTION))
    assert asked == ["France"] and "Paris" in result.final_output


def test_a_run_ends_with_the_output_type(agent):
    result = asyncio.run(Runner.run(agent.clone(output_type=Capital), QUESTION))
    assert result.final_output.city == "Paris"
