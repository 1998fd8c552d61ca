"""POST /v1/completions."""

import asyncio
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import StrictInt, ValidatorFunctionWrapHandler, field_validator

from latentserve.cluster.api.envelope import GenerationRequest, Json, heading, stream
from latentserve.cluster.api.wire import EventStream
from latentserve.cluster.generation import Delta, Generator


class CompletionRequest(GenerationRequest):
    prompt: str | list[StrictInt]

    @field_validator("prompt", mode="wrap")
    @classmethod
    def one_message(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError("Input should be a string or a list of token IDs") from None


async def complete(generator: Generator, request: CompletionRequest) -> Response:
    generator.check_model(request.model)
    prompt = request.prompt
    tokens = await asyncio.to_thread(generator.tokenizer.encode, prompt) if isinstance(prompt, str) else prompt
    reply, head = (
        generator.reply(tokens, request, "prompt"),
        heading("cmpl", "text_completion", generator.settings.name),
    )
    begun: set[int] = set()

    def write(delta: Delta) -> Json:
        choice = {"index": delta.index, "text": delta.text, "logprobs": None, "finish_reason": delta.finish}
        if request.return_token_ids:
            choice |= {"token_ids": delta.tokens, "prompt_token_ids": None if delta.index in begun else tokens}
        begun.add(delta.index)
        return choice

    if request.stream:
        return EventStream(stream(reply, head, request.stream_options, write))
    return JSONResponse(head | {"choices": [write(delta) for delta in await reply.whole()], "usage": reply.usage})
