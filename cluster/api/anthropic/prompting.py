"""Translates a Messages request to a chat request."""

import asyncio
from dataclasses import dataclass

from latentserve.cluster.api.anthropic.blocks import Block, Text, Tool
from latentserve.cluster.api.anthropic.history import chat_messages
from latentserve.cluster.api.anthropic.requests import MessagesRequest
from latentserve.cluster.api.anthropic.tools import offered_tools, tool_fields
from latentserve.cluster.api.chat.media import load_images, share_files
from latentserve.cluster.api.chat.prompting import as_chat, count_prompt, prepare_chat
from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.errors import ApiError, ContextOverflow
from latentserve.cluster.ingress.generation import Generator, Job
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.parameters import Json, Parameters
from latentserve.cluster.store.database import TenantStore


@dataclass(frozen=True, slots=True)
class Translation:
    chat: ChatRequest
    tools: list[Tool]
    applied_edits: list[Json]


async def translate(generator: Generator, request: MessagesRequest, store: TenantStore) -> Translation:
    history = await asyncio.to_thread(History, generator.language, request)
    await load_images(generator, history.whole, store)
    chat = history.whole
    applied: list[Json] = []
    if request.context_management:
        messages, applied = await asyncio.to_thread(request.context_management.apply, history.messages, history.count)
        chat = await asyncio.to_thread(history.as_chat, messages)
    chat.max_tokens = request.max_tokens  # Chat's own clients cannot ask for 0.
    return Translation(chat, history.tools, applied)


def prepare_message(language: Language, chat: ChatRequest) -> Job:
    try:
        return prepare_chat(language, chat)
    except ContextOverflow as error:  # Chat stops counting early, but Anthropic's error needs the exact count.
        raise ContextOverflow(count_prompt(language, chat), error.limit, "messages") from error


async def count_tokens(generator: Generator, request: MessagesRequest, store: TenantStore) -> Json:
    translation = await translate(generator, request, store)
    tokens = await asyncio.to_thread(count_prompt, generator.language, translation.chat)
    if not request.context_management:
        return {"input_tokens": tokens}
    cleared = sum(edit["cleared_input_tokens"] for edit in translation.applied_edits)
    return {"input_tokens": tokens, "context_management": {"original_input_tokens": tokens + cleared}}


def chat_fields(request: MessagesRequest) -> Json:
    given = request.model_fields_set & {*Parameters.model_fields, "mm_processor_kwargs"} - {"max_tokens"}
    fields = request.model_dump(include=given | {"verbosity"})
    fields |= request.reasoning_fields() | request.constraint_fields()
    efforts = (message.output_config.effort for message in reversed(request.messages))
    if effort := next(filter(None, efforts), request.output_config.effort):
        fields["reasoning_effort"] = effort
    if request.context_management and request.context_management.chooses_thinking:
        fields["thinking"] = fields.get("thinking", {}) | {"keep": "all"}
    if form := request.output_config.format:
        if request.is_constrained:
            raise ApiError("output_config.format and another form cannot be used together.", "output_config.format")
        schema = {"schema": form.definition, "description": form.description, "strict": form.strict}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields


def system_blocks(request: MessagesRequest) -> list[Block]:
    budget = request.output_config.task_budget
    if not budget:
        return request.system
    tokens = budget.total if budget.remaining is None else budget.remaining
    return [*request.system, Text(text=f"Finish the task within about {tokens} tokens, tool results included.")]


class History:
    """A request's messages in chat's form, and the versions that its edits make of them. Use it in a thread."""

    def __init__(self, language: Language, request: MessagesRequest) -> None:
        self.language = language
        self.tools = offered_tools(request)
        self.fields = chat_fields(request) | tool_fields(self.tools, request.tool_choice)
        self.messages = chat_messages(system_blocks(request), request.messages, bool(language.images))
        self.whole = as_chat(self.fields, self.messages)
        self.counted: list[tuple[list[Json], int]] = []

    def as_chat(self, messages: list[Json]) -> ChatRequest:
        if messages is self.messages:
            return self.whole
        chat = as_chat(self.fields, messages)
        share_files(self.whole, chat)
        return chat

    def count(self, messages: list[Json]) -> int:
        """Counts the prompt of each version once."""
        for version, tokens in self.counted:
            if version is messages:
                return tokens
        tokens = count_prompt(self.language, self.as_chat(messages))
        self.counted.append((messages, tokens))
        return tokens
