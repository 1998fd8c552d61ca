"""POST /v1/chat/completions."""

import asyncio

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import Field

from latentserve.cluster.api.envelope import GenerationRequest, Json, heading, stream
from latentserve.cluster.api.wire import EventStream
from latentserve.cluster.errors import ApiError
from latentserve.cluster.generation import Delta, Generator
from latentserve.cluster.parameters import Lenient
from latentserve.cluster.text.tokenizer import Tokenizer


class Message(Lenient):
    role: str
    content: str = ""


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1)


async def chat(generator: Generator, request: ChatRequest) -> Response:
    generator.check_model(request.model)
    prompt = await asyncio.to_thread(encode, generator.tokenizer, request)
    reply, name = generator.reply(prompt, request, "messages"), generator.settings.name
    first = {"prompt_token_ids": prompt} if request.return_token_ids else {}
    begun: set[int] = set()

    def write(delta: Delta) -> Json:
        message = {"content": delta.text} if delta.index in begun else {"role": "assistant", "content": delta.text}
        begun.add(delta.index)
        choice = {"index": delta.index, "delta" if request.stream else "message": message, "logprobs": None}
        return choice | {"finish_reason": delta.finish} | ({"token_ids": delta.tokens} if first else {})

    if request.stream:
        head = heading("chatcmpl", "chat.completion.chunk", name)
        return EventStream(stream(reply, head, request.stream_options, write, first))
    choices = [write(delta) for delta in await reply.whole()]
    return JSONResponse(
        heading("chatcmpl", "chat.completion", name) | first | {"choices": choices, "usage": reply.usage}
    )


def encode(tokenizer: Tokenizer, request: ChatRequest) -> list[int]:
    try:
        text = tokenizer.render([message.model_dump() for message in request.messages])
    except Exception as error:  # A template is a program, and may raise anything.
        raise ApiError(f"The model's chat template refused these messages: {error}", "messages") from error
    return tokenizer.encode(text, add_special=False)
