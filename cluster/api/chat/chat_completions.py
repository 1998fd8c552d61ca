"""POST /v1/chat/completions."""

from fastapi import Response

from latentserve.cluster.api.chat.bodies import TakeDeltas, new_head, stream_chunks
from latentserve.cluster.api.chat.logprobs import chat_logprobs, prompt_logprobs, token_name
from latentserve.cluster.api.chat.media import load_images
from latentserve.cluster.api.chat.prompting import prepare_chat
from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.api.chat.rollouts import rollout_fields, start_rollout
from latentserve.cluster.api.chat.storing import ChatCompletionRequest, Commit
from latentserve.cluster.api.large_json import json_response
from latentserve.cluster.api.render import openai as render
from latentserve.cluster.api.transport import EventStream
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import Generator, Job
from latentserve.cluster.ingress.outputs import Delta, FinishReason
from latentserve.cluster.ingress.reply import Reply
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.database import TenantStore
from latentserve.cluster.text.calls import Call


async def complete_chat(
    generator: Generator, request: ChatCompletionRequest, context: RequestContext, store: TenantStore
) -> Response:
    generator.admit(context)  # A request that is over a limit is not worth tokenizing.
    job = await chat_job(generator, request, store)
    return await answer_chat(generator, job, request, context, store.patient.write)


async def chat_job(generator: Generator, request: ChatRequest, store: TenantStore) -> Job:
    await load_images(generator, request, store)
    language = generator.language
    return await language.prepare(prepare_chat, language, request, has_grammar=request.has_grammar)


async def answer_chat(
    generator: Generator, job: Job, request: ChatCompletionRequest, context: RequestContext, commit: Commit
) -> Response:
    """With `store`, the chat is committed before its client can see that it has ended."""
    reply = start_rollout(generator, job, request, context)
    head = new_head("chatcmpl", "chat.completion", generator.settings.name)
    prompt_ids = {"prompt_token_ids": job.prompts[0]} if request.return_token_ids else {}

    def completion(totals: list[Delta]) -> Json:
        writer = ChatWriter(generator, request, reply, stream=False)
        body = {"choices": map(writer.write, totals), "usage": render.completion_usage(reply.usage)}
        if request.prompt_logprobs is not None:
            body["prompt_logprobs"] = prompt_logprobs(generator.tokenizer, reply.choices[0], request.prompt_logprobs)
        return head | prompt_ids | body

    async def store(totals: list[Delta]) -> None:
        await commit(lambda records: request.save(completion(totals), reply, records))

    if request.stream:
        head_of_chunks = head | {"object": "chat.completion.chunk"}
        write = ChatWriter(generator, request, reply, stream=True).write
        gather = gathering(reply, store) if request.store else None
        return EventStream(
            stream_chunks(reply, head_of_chunks, request.stream_options, write, prompt_ids, bool(prompt_ids), gather)
        )
    totals = await reply.whole()
    if request.store:
        await store(totals)
    return await json_response(completion(totals))


def gathering(reply: Reply, at_end: TakeDeltas) -> TakeDeltas:
    """Adds up a stream's steps, and calls `at_end` with one delta for each choice."""
    totals = [Delta(index) for index in range(len(reply.choices))]

    async def gather(deltas: list[Delta]) -> None:
        for delta in deltas:
            totals[delta.index].add(delta)
        if reply.finished:
            await at_end(totals)

    return gather


class ChatWriter:
    """Writes deltas as choices. The first delta of each choice also names the role."""

    def __init__(self, generator: Generator, request: ChatRequest, reply: Reply, stream: bool) -> None:
        self.tokenizer = generator.tokenizer
        self.token_name = token_name(request, generator.settings)
        self.request = request
        self.choices = reply.choices
        self.stream = stream
        self.message_key = "delta" if stream else "message"
        self.begun: set[int] = set()

    def write(self, delta: Delta) -> Json | None:
        request = self.request
        message = self._message(delta)
        extras = rollout_fields(request, self.choices[delta.index], delta)
        if not (message or delta.finish or request.logprobs or request.return_token_ids or extras):
            return None
        choice: Json = {
            "index": delta.index,
            self.message_key: message,
            "logprobs": None,
            "finish_reason": render.finish_reason(delta.finish),
        }
        if request.functions and delta.finish is FinishReason.TOOL_CALLS:
            choice["finish_reason"] = "function_call"
        if request.logprobs:
            count = len(request.logprob_token_ids) or request.top_logprobs
            entries = chat_logprobs(self.tokenizer, delta.tokens, delta.scores, count, self.token_name)
            choice["logprobs"] = {"content": list(entries) if self.stream else entries}
        if request.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice | extras

    def _message(self, delta: Delta) -> Json:
        message: Json = {}
        if delta.text:
            message["content"] = delta.text
        if delta.reasoning and self.request.shows_reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls and self.request.functions:
            message["function_call"] = render.tool_call(delta.calls[0])["function"]
        elif delta.calls:
            message["tool_calls"] = [self._call(call) for call in delta.calls]
        if delta.index not in self.begun:
            self.begun.add(delta.index)
            message["role"] = "assistant"
            message.setdefault("content", None if delta.calls else "")
        return message

    def _call(self, call: Call) -> Json:
        written = render.tool_call(call)
        if self.stream:
            written["index"] = call.index
            if call.custom:
                written.pop("type", None)  # In a chunk, OpenAI's SDK allows no type but `function`.
        return written
