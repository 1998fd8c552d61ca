"""Each framework's models, connected as docs/clients.md says, and what the tests ask of them."""

from typing import Literal

import agents
import openai
import pydantic
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "What is the capital of France?"


class Capital(pydantic.BaseModel):
    """Look up a capital."""

    city: Literal["Paris", "Rome"]
    certain: bool


def openai_agents_model(server, protocol):
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none")
    kind = {"responses": agents.OpenAIResponsesModel, "chat": agents.OpenAIChatCompletionsModel}[protocol]
    return kind(server.model, client)


def pydantic_ai_model(server, protocol):
    if protocol == "messages":
        provider = AnthropicProvider(base_url=server.url, api_key="none")
        # It allows native output only for the names of Anthropic's models.
        return AnthropicModel(server.model, provider=provider, profile={"supports_json_schema_output": True})
    kind = {"responses": OpenAIResponsesModel, "chat": OpenAIChatModel}[protocol]
    return kind(server.model, provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key="none"))
