"""The routes of `LLM`. They take the OpenAI routes' bodies, and answer with the fields of vLLM's `RequestOutput`."""

import asyncio

from fastapi import APIRouter, Request, Response
from pydantic import Field

from latentserve.cluster.api.chat.chat_completions import chat_job
from latentserve.cluster.api.chat.logprobs import prompt_logprobs, ranked_logprobs
from latentserve.cluster.api.chat.requests import ChatRequest, CompletionRequest, GenerationRequest
from latentserve.cluster.api.chat.rollouts import rollout_fields, start_rollout
from latentserve.cluster.api.chat.text_completions import text_job
from latentserve.cluster.api.chat.token_completions import stop_reason
from latentserve.cluster.api.large_json import json_response
from latentserve.cluster.api.render import openai as render
from latentserve.cluster.api.stateful.stored import OwnStore
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.ingress.generation import Generator, Job
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.ingress.outputs import Delta
from latentserve.cluster.parameters import Json, Lenient
from latentserve.cluster.settings.adapters import LoraModule
from latentserve.cluster.standalone.adapters import Adapters


class NewAdapter(Lenient):
    name: str = Field(min_length=1)
    path: str


def offline_routes(models: Models, adapters: Adapters) -> APIRouter:
    routes = APIRouter(prefix="/v1/offline", route_class=JsonRoute)

    @routes.post("/generate")
    async def generate(body: CompletionRequest, request: Request) -> Response:
        generator = models.choose(body.model, request.state.context)
        job = await text_job(generator.language, body)
        return await answer(generator, job, body, request, body.logprobs)

    @routes.post("/chat")
    async def chat(body: ChatRequest, request: Request, store: OwnStore) -> Response:
        generator = models.choose(body.model, request.state.context)
        job = await chat_job(generator, body, store)
        return await answer(generator, job, body, request, body.top_logprobs if body.logprobs else None)

    @routes.post("/adapters")
    async def add_adapter(body: NewAdapter) -> None:
        await adapters.add(LoraModule(body.name, body.path))

    return routes


async def answer(
    generator: Generator, job: Job, request: GenerationRequest, http: Request, top_logprobs: int | None
) -> Response:
    tokenizer = generator.tokenizer

    def completion(total: Delta) -> Json:
        written = {
            "index": total.index,
            "text": total.text,
            "token_ids": total.tokens,
            "finish_reason": render.finish_reason(total.finish),
            "stop_reason": stop_reason(request, total),
            "reasoning": total.reasoning or None,
            "tool_calls": [render.tool_call(call) for call in total.calls],
        }
        if top_logprobs is not None:
            named = len(request.logprob_token_ids)
            ranked = ranked_logprobs(tokenizer, total.tokens, total.scores, named or top_logprobs, named > 0)
            written["logprobs"] = list(ranked)
            written["cumulative_logprob"] = sum(score.logprob for score in total.scores)
        return written | rollout_fields(request, reply.choices[total.index], total)

    reply = start_rollout(generator, job, request, http.state.context)
    # Uvicorn does not cancel a handler whose client has left. Returning aborts the reply.
    totals, disconnect = asyncio.create_task(reply.whole()), asyncio.ensure_future(http.receive())
    await asyncio.wait([totals, disconnect], return_when=asyncio.FIRST_COMPLETED)
    disconnect.cancel()
    if totals.cancel():
        return Response()
    body = {
        "outputs": map(completion, totals.result()),
        "prompt": tokenizer.decode(job.prompts[0], skip_special=False),
        "prompt_token_ids": job.prompts[0],
        "num_cached_tokens": reply.usage.cached,
    }
    if request.prompt_logprobs is not None:
        body["prompt_logprobs"] = prompt_logprobs(tokenizer, reply.choices[0], request.prompt_logprobs)
    return await json_response(body)
