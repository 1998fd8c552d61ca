"""POST /tokenize and /detokenize, and Moonshot's route for counting."""

import asyncio

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from latentserve.cluster.api.chat.media import load_images
from latentserve.cluster.api.chat.messages import Message
from latentserve.cluster.api.chat.prompting import chat_prompt
from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.api.large_json import json_response
from latentserve.cluster.api.stateful.stored import OwnStore
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.images import Prompt
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.parameters import Json, Lenient

MAX_TOKENS = 1 << 20
MAX_TEXT_BYTES = 16 << 20  # The limit on the text that /detokenize returns.


class TokenizeRequest(ChatRequest):
    prompt: str | None = None
    messages: list[Message] = Field([])
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Lenient):
    token_ids = MAX_TOKENS

    model: str | None = None
    tokens: list[StrictInt] = Field(max_length=MAX_TOKENS)


def tokenizer_routes(models: Models) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    @routes.post("/tokenize")
    async def to_tokens(body: TokenizeRequest, request: Request, store: OwnStore) -> Response:
        generator = models.choose(body.model, request.state.context)
        await load_images(generator, body, store)
        return await json_response(await asyncio.to_thread(tokenize, generator, body))

    @routes.post("/detokenize")
    async def to_text(body: DetokenizeRequest, request: Request) -> Response:
        generator = models.choose(body.model, request.state.context)
        return await json_response(await asyncio.to_thread(detokenize, generator, body))

    @routes.post("/v1/tokenizers/estimate-token-count")
    async def count(body: TokenizeRequest, request: Request, store: OwnStore) -> Json:
        generator = models.choose(body.model, request.state.context)
        await load_images(generator, body, store)
        counted = await asyncio.to_thread(tokenize, generator, body)
        return {"data": {"total_tokens": counted["count"]}}

    return routes


def tokenize(generator: Generator, request: TokenizeRequest) -> Json:
    if (request.prompt is not None) == bool(request.messages):
        raise ApiError("Give either prompt or messages.", "prompt")
    if request.prompt is None:
        prompt, _ = chat_prompt(generator.language, request, MAX_TOKENS, bool(request.add_special_tokens))
    else:
        prompt = Prompt(generator.tokenizer.encode(request.prompt, request.add_special_tokens is not False, MAX_TOKENS))
    if len(prompt.tokens) > MAX_TOKENS:
        raise ApiError(f"The text has more tokens than the limit of {MAX_TOKENS:,}.", "prompt")
    tokens = request.truncated(prompt, generator.model.context).tokens
    pieces = None
    if request.return_token_strs:
        names = {token: generator.tokenizer.backend.id_to_token(token) for token in set(tokens)}
        pieces = [names[token] for token in tokens]
    return {"count": len(tokens), "max_model_len": generator.model.context, "tokens": tokens, "token_strs": pieces}


def detokenize(generator: Generator, request: DetokenizeRequest) -> Json:
    generator.check_tokens(request.tokens, "tokens")
    sizes = {token: len(generator.tokenizer.bytes_of(token)) for token in set(request.tokens)}
    if sum(sizes[token] for token in request.tokens) > MAX_TEXT_BYTES:
        raise ApiError(f"The tokens' text is over the limit of {MAX_TEXT_BYTES >> 20} MiB.", "tokens")
    return {"prompt": generator.tokenizer.decode(request.tokens, skip_special=False)}
