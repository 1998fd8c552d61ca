"""An agent has both a tool and an output type, and the model alone decides when to stop calling the tool.

The demo model is too weak for that. `make client-test-capable` runs these.
"""

import asyncio
import os

import agents
import pydantic
import pydantic_ai
import pytest
from servers import Server

from .frameworks import openai_agents_model, pydantic_ai_model

pytestmark = pytest.mark.capable_model

INSTRUCTIONS = "Look up the weather with the tool, and then report it."
QUESTION = "What is the temperature in Paris?"
MAX_TOKENS = 200
MAX_REQUESTS = 4


class Report(pydantic.BaseModel):
    city: str
    celsius: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees Celsius in {city}."


@pytest.fixture(scope="module")
def server():
    with Server(os.environ["CAPABLE_MODEL"], "--override-generation-config", '{"temperature": 0}') as server:
        yield server


@pytest.mark.parametrize("protocol", ["responses", "chat"])
def test_openai_agents_ends_with_the_type_and_the_tools_figure(server, protocol):
    agent = agents.Agent(
        "reporter",
        instructions=INSTRUCTIONS,
        model=openai_agents_model(server, protocol),
        model_settings=agents.ModelSettings(max_tokens=MAX_TOKENS),
        tools=[agents.function_tool(get_weather)],
        output_type=Report,
    )
    result = asyncio.run(agents.Runner.run(agent, QUESTION, max_turns=MAX_REQUESTS))
    assert result.final_output == Report(city="Paris", celsius=17), result.to_input_list()


@pytest.mark.parametrize("output_type", [Report, pydantic_ai.NativeOutput(Report)], ids=["tool", "native"])
def test_pydantic_ai_ends_with_the_type_and_the_tools_figure(server, output_type):
    agent = pydantic_ai.Agent(
        pydantic_ai_model(server, "chat"),
        instructions=INSTRUCTIONS,
        model_settings={"max_tokens": MAX_TOKENS},
        tools=[get_weather],
        output_type=output_type,
    )
    limits = pydantic_ai.UsageLimits(request_limit=MAX_REQUESTS)
    result = asyncio.run(agent.run(QUESTION, usage_limits=limits))
    assert result.output == Report(city="Paris", celsius=17), result.all_messages()
