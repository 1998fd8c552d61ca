"""POST /v1/completions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from fastapi import Response

from latentserve.cluster.api.chat.bodies import choices_and_usage, new_head, stream_chunks
from latentserve.cluster.api.chat.logprobs import TextLogprobs, prompt_logprobs, token_name
from latentserve.cluster.api.chat.requests import CompletionRequest
from latentserve.cluster.api.chat.rollouts import rollout_fields, start_rollout
from latentserve.cluster.api.large_json import json_response
from latentserve.cluster.api.render import openai as render
from latentserve.cluster.api.transport import EventStream
from latentserve.cluster.errors import ApiError, naming_prompt
from latentserve.cluster.ingress.choice import Choice
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import MAX_SEQUENCES, Generator, Job
from latentserve.cluster.ingress.images import Prompt
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.ingress.outputs import Delta
from latentserve.cluster.parameters import MAX_PROMPT_TOKENS, Json
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.protocol.messages import Logprob

# ruff: noqa: RUF001 (DeepSeek's markers do have those bars.)
# The tokens before the prompt, before the suffix and after it, in each vocabulary that can fill in a middle.
FILL_MARKERS = [
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
]


async def complete_text(generator: Generator, request: CompletionRequest, context: RequestContext) -> Response:
    generator.admit(context)  # A request that is over a limit is not worth tokenizing.
    return await answer_text(generator, await text_job(generator.language, request), request, context)


async def text_job(language: Language, request: CompletionRequest) -> Job:
    return await language.prepare(prepare_text, language, request, has_grammar=request.is_constrained)


async def answer_text(generator: Generator, job: Job, request: CompletionRequest, context: RequestContext) -> Response:
    reply = start_rollout(generator, job, request, context)
    head = new_head("cmpl", "text_completion", generator.settings.name)
    prompts = request.prompts
    writers = [
        TextWriter(generator, request, choice, prompts[index // request.n])
        for index, choice in enumerate(reply.choices)
    ]

    def write(delta: Delta) -> Json:
        return writers[delta.index].write(delta)

    if request.stream:
        repeats_prompt = request.echo or request.return_token_ids
        return EventStream(stream_chunks(reply, head, request.stream_options, write, repeats_prompt=repeats_prompt))
    return await json_response(head | await choices_and_usage(reply, write))


def prepare_text(language: Language, request: CompletionRequest) -> Job:
    """Tokenizes the prompts and builds the grammar. This blocks, so call it in a thread."""
    prompts = encode_prompts(language, request)
    constraint = request.constraint()
    grammar = language.grammars.write(*constraint) if constraint else None
    job = request.job(prompts, "prompt", request.logprobs, "logprobs")
    if request.echo and job.logprob_tokens:
        raise ApiError("logprob_token_ids scores only generated tokens, so it cannot be used with echo.", "echo")
    score_prompt = job.score_prompt or (request.echo and request.logprobs is not None)
    return dataclasses.replace(job, grammar=grammar, score_prompt=score_prompt)


def encode_prompts(language: Language, request: CompletionRequest) -> list[list[int]]:
    if len(request.prompts) > MAX_SEQUENCES:
        raise ApiError(f"There are more prompts than the limit of {MAX_SEQUENCES:,}.", "prompt")
    prompts = []
    total = 0
    given_prompts = request.prompts
    for index, given in enumerate(given_prompts):
        with naming_prompt(index, len(given_prompts)):
            prompt = encode_prompt(language, request, given)
        prompts.append(request.truncated(Prompt(prompt), language.model.context).tokens)
        total += len(prompt)
        if total > MAX_PROMPT_TOKENS:
            raise ApiError(f"The prompts together have more tokens than the limit of {MAX_PROMPT_TOKENS:,}.", "prompt")
    return prompts


def encode_prompt(language: Language, request: CompletionRequest, given: Any) -> list[int]:
    if request.suffix:
        given = around_a_gap(language.tokenizer, request, given)
    if not isinstance(given, str):
        return list(given)
    return language.encode(given, request.add_special_tokens, "prompt", request.truncates, request.cache_salt)


def around_a_gap(tokenizer: Tokenizer, request: CompletionRequest, given: Any) -> str:
    if request.echo or not isinstance(given, str):
        raise ApiError("suffix needs a prompt that is text, and no echo.", "suffix")
    for begin, gap, end in FILL_MARKERS:
        if tokenizer.backend.token_to_id(gap) is not None:
            return begin + given + gap + request.suffix + end
    raise ApiError("suffix is not supported: this model has no tokens for filling in a middle.", "suffix")


class TextWriter:
    """Writes one choice's deltas. The first delta also carries the prompt, if the request asks for it."""

    def __init__(self, generator: Generator, request: CompletionRequest, choice: Choice, given_prompt: Any) -> None:
        self.tokenizer = generator.tokenizer
        self.token_name = token_name(request, generator.settings)
        self.count = len(request.logprob_token_ids) or request.logprobs or 0
        self.request = request
        self.choice = choice
        self.given_prompt = given_prompt  # Text or tokens.
        self.logprobs: TextLogprobs | None = None
        self.begun = False

    def write(self, delta: Delta) -> Json:
        request = self.request
        prompt = self.choice.submit.prompt
        is_first = not self.begun
        self.begun = True
        text = delta.text
        tokens = delta.tokens
        scores: Sequence[Logprob | None] = delta.scores
        if is_first and request.echo:
            text = self._echo() + text
            tokens = prompt + tokens
            scores = [None, *self.choice.opening.scores, *scores]
        finish_reason = render.finish_reason(delta.finish)
        choice: Json = {"index": delta.index, "text": text, "logprobs": None, "finish_reason": finish_reason}
        if request.logprobs is not None:
            self.logprobs = self.logprobs or TextLogprobs(self.tokenizer, self.token_name, prompt, self.count)
            choice["logprobs"] = self.logprobs.write(tokens, scores)
        if request.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(self.tokenizer, self.choice, request.prompt_logprobs)
        if request.return_token_ids:
            choice["token_ids"] = delta.tokens
            choice["prompt_token_ids"] = prompt if is_first else None
        return choice | rollout_fields(request, self.choice, delta)

    def _echo(self) -> str:
        """The prompt's text. Offsets then count from its start, less any start token that was added."""
        decoded = self.tokenizer.decode(self.choice.submit.prompt, skip_special=False)
        is_as_given = isinstance(self.given_prompt, str) and not self.request.truncates
        echoed = self.given_prompt if is_as_given else decoded
        self.logprobs = TextLogprobs(self.tokenizer, self.token_name, [], self.count, len(echoed) - len(decoded))
        return echoed
