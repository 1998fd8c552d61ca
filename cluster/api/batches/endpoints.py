"""Runs a batch's row through the same code as its live endpoint."""

import functools
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from fastapi import Response
from fastapi.responses import StreamingResponse

from latentserve.cluster.api.chat.chat_completions import answer_chat, chat_job
from latentserve.cluster.api.chat.requests import CompletionRequest
from latentserve.cluster.api.chat.storing import ChatCompletionRequest, Save
from latentserve.cluster.api.chat.text_completions import answer_text, text_job
from latentserve.cluster.api.refusals import validated
from latentserve.cluster.api.responses.requests import ResponseRequest
from latentserve.cluster.api.responses.routes import large_response
from latentserve.cluster.api.responses.starting import NewResponse
from latentserve.cluster.api.responses.turn import ResponseTurn
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import Generator, Job
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.tasks import TaskRunner

RowRequest = ChatCompletionRequest | CompletionRequest | ResponseRequest
REQUESTS: dict[str, type[RowRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponseRequest,
}
LIVE_ONLY = ("stream", "background", "conversation")


class Answer(NamedTuple):
    body: bytes  # The response body that the route would send.
    save: Save | None = None  # Stores whatever else the route would store.


Generate = Callable[[], Awaitable[Answer]]


def as_request(endpoint: str, body: Json) -> RowRequest:
    request = validated(REQUESTS[endpoint], body)
    for name in LIVE_ONLY:
        if getattr(request, name, None):
            raise ApiError(f"{name} cannot be used in a batch; leave it out.", name, code="unsupported_parameter")
    return request


def sequences_of(request: RowRequest) -> int:
    return request.n * (len(request.prompts) if isinstance(request, CompletionRequest) else 1)


async def prepare(models: Models, runner: TaskRunner, request: RowRequest, context: RequestContext) -> Generate:
    """Does the work that needs the ingress's threads, and returns the function that waits for generation."""
    if isinstance(request, ResponseRequest):
        new = await NewResponse.load(models, runner, request, context)
        return functools.partial(finish_response, new, await new.start_unstored(context))
    generator = models.choose(request.model, context)
    if isinstance(request, ChatCompletionRequest):
        job = await chat_job(generator, request, runner.store.of(context.caller.name))
        return functools.partial(finish_chat, generator, job, request, context)
    job = await text_job(generator.language, request)
    return lambda: finish(answer_text(generator, job, request, context))


async def finish(response: Awaitable[Response]) -> Answer:
    return Answer(await body_of(await response))


async def finish_chat(
    generator: Generator, job: Job, request: ChatCompletionRequest, context: RequestContext
) -> Answer:
    """A row may be run again until its result is stored, so a chat with `store` is committed with that result."""
    saves: list[Save] = []

    async def put_off(save: Save) -> None:
        saves.append(save)

    body = await body_of(await answer_chat(generator, job, request, context, put_off))
    return Answer(body, *saves)


async def finish_response(new: NewResponse, turn: ResponseTurn) -> Answer:
    await turn.run()
    response = await large_response(await turn.result())
    return Answer(await body_of(response), functools.partial(new.store_ended, turn))


async def body_of(response: Response) -> bytes:
    if isinstance(response, StreamingResponse):
        return b"".join([response.render(chunk) async for chunk in response.body_iterator])
    return bytes(response.body)
