"""POST /inference/v1/generate: vLLM's route that takes token IDs and gives token IDs."""

import dataclasses
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Literal

from fastapi import Response
from pydantic import AliasChoices, Field, StrictInt

from latentserve.cluster.api.chat.bodies import choices_and_usage, stream_chunks
from latentserve.cluster.api.chat.logprobs import chat_logprobs, prompt_logprobs, token_name
from latentserve.cluster.api.chat.requests import GenerationRequest, LogprobCount
from latentserve.cluster.api.chat.rollouts import rollout_fields, start_rollout
from latentserve.cluster.api.large_json import json_response
from latentserve.cluster.api.render import openai as render
from latentserve.cluster.api.transport import EventStream
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import Generator, Job
from latentserve.cluster.ingress.images import Prompt
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.ingress.outputs import Delta, FinishReason
from latentserve.cluster.parameters import ANY_CASE, MAX_PROMPT_TOKENS, Json
from latentserve.cluster.spellings import all_refused
from latentserve.workers.protocol.messages import Logprob


class TokensRequest(GenerationRequest):
    """The fields of `sampling_params` are read as if they stood beside it."""

    token_ids = MAX_PROMPT_TOKENS
    spellings = all_refused("features", "content_parts", "kv_transfer_params", "trace_decode_token_ids")

    prompt: list[StrictInt] = Field(validation_alias=AliasChoices("token_ids"))
    request_id: str = Field("", max_length=1024)
    logprobs: LogprobCount = None
    output_mode: Annotated[Literal["tokens", "text"], ANY_CASE] = "tokens"
    return_weight_versions: bool = True

    @property
    def top_logprobs(self) -> int | None:
        return len(self.logprob_token_ids) or self.logprobs


async def generate_tokens(generator: Generator, request: TokensRequest, context: RequestContext) -> Response:
    language = generator.language
    generator.admit(context)
    job = await language.prepare(prepare_tokens, language, request, has_grammar=request.is_constrained)
    reply = start_rollout(generator, job, request, context)
    head: Json = {"request_id": request.request_id or secrets.token_hex(12), "output_mode": request.output_mode}
    prompt_ids = {"prompt_token_ids": job.prompts[0]} if request.return_token_ids else {}

    def write(delta: Delta) -> Json:
        choice: Json = {
            "index": delta.index,
            "token_ids": delta.tokens,
            "logprobs": write_logprobs(generator, request, delta),
            "finish_reason": render.finish_reason(delta.finish),
            "stop_reason": stop_reason(request, delta),
            "sampling_mask": None,
        }
        if request.output_mode == "text":
            choice["text"] = delta.text
        return choice | rollout_fields(request, reply.choices[delta.index], delta)

    if request.stream:
        return EventStream(stream_chunks(reply, head, request.stream_options, write, prompt_ids, bool(prompt_ids)))
    head |= {"model": generator.settings.name, "created": int(time.time()), "prompt_logprobs": None}
    body = head | prompt_ids | await choices_and_usage(reply, write)
    if request.prompt_logprobs is not None:
        body["prompt_logprobs"] = prompt_logprobs(generator.tokenizer, reply.choices[0], request.prompt_logprobs)
    return await json_response(body)


def prepare_tokens(language: Language, request: TokensRequest) -> Job:
    """Builds the grammar. This blocks, so call it in a thread."""
    prompt = request.truncated(Prompt(request.prompt), language.model.context).tokens
    job = request.job([prompt], "token_ids", 0 if request.logprob_token_ids else request.logprobs, "logprobs")
    constraint = request.constraint()
    return dataclasses.replace(job, grammar=language.grammars.write(*constraint)) if constraint else job


def stop_reason(request: GenerationRequest, delta: Delta) -> str | int | None:
    """Returns the stop string or stop token that ended the choice. As in vLLM, the model's own end token is None."""
    if delta.stop_string is None and delta.finish is FinishReason.STOP and delta.tokens:
        return delta.tokens[-1] if delta.tokens[-1] in request.stop_token_ids else None
    return delta.stop_string


def write_logprobs(generator: Generator, request: TokensRequest, delta: Delta) -> Json | None:
    if request.top_logprobs is None:
        return None
    entries: Iterator[Json]
    if request.output_mode == "text":
        name = token_name(request, generator.settings)
        entries = chat_logprobs(generator.tokenizer, delta.tokens, delta.scores, request.top_logprobs, name)
    else:
        entries = (token_entry(request, *pair) for pair in zip(delta.tokens, delta.scores, strict=True))
    return {"content": list(entries) if request.stream else entries}


def token_entry(request: TokensRequest, token: int, score: Logprob) -> Json:
    """As in vLLM, the sampled token also comes first among its `top_logprobs`."""
    own = {"token_id": token, "logprob": score.logprob, "rank": score.rank}
    others = [
        {"token_id": other, "logprob": logprob, "rank": None if request.logprob_token_ids else rank}
        for rank, (other, logprob) in enumerate(score.likeliest[: request.top_logprobs], 1)
        if other != token
    ]
    return own | {"top_logprobs": [own, *others]}
