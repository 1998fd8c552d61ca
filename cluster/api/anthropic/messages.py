"""POST /v1/messages."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator

from fastapi import Response

from latentserve.cluster.api.anthropic.content import ContentStream, whole_content
from latentserve.cluster.api.anthropic.prompting import Translation, prepare_message, translate
from latentserve.cluster.api.anthropic.requests import MessagesRequest
from latentserve.cluster.api.large_json import json_response
from latentserve.cluster.api.render import anthropic as render
from latentserve.cluster.api.transport import EventStream, event
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.outputs import Delta
from latentserve.cluster.ingress.reply import KEEP_ALIVE_SECONDS, Reply
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.database import TenantStore


async def create_message(
    generator: Generator, request: MessagesRequest, context: RequestContext, store: TenantStore, request_id: str
) -> Response:
    generator.admit(context)  # A request that is over a limit is not worth tokenizing.
    language = generator.language
    translation = await translate(generator, request, store)
    chat = translation.chat
    job = await language.prepare(prepare_message, language, chat, has_grammar=chat.has_grammar)
    writer = MessageWriter(generator, request, translation, generator.reply(job, chat, context), request_id)
    if request.stream:
        return EventStream(writer.events(), writer.error_event)
    return await json_response(await writer.whole())


def named(*events: Json) -> str:
    return "".join(f"event: {each['type']}\n{event(each)}" for each in events)


class MessageWriter:
    def __init__(
        self, generator: Generator, request: MessagesRequest, translation: Translation, reply: Reply, request_id: str
    ) -> None:
        self.settings = generator.settings
        self.request = request
        self.translation = translation
        self.reply = reply
        self.request_id = request_id

    async def whole(self) -> Json:
        [total] = await self.reply.whole()
        content = await asyncio.to_thread(whole_content, total, self.request.hides_thinking)
        return self._message(content) | self._stop(total) | self._edits()

    async def events(self) -> AsyncGenerator[str]:
        """Yields the stream's events, in one write per engine step.

        Only the first step tells how much of the prompt was cached, so `message_start` waits for it, though no longer
        than a ping would. `message_delta` repeats the whole usage.
        """
        eager_tools = {tool.name for tool in self.translation.tools if tool.eager_input_streaming}
        content = ContentStream(self.request.hides_thinking, eager_tools)
        written_at = None
        try:
            async with contextlib.aclosing(self.reply.steps()) as steps:
                async for deltas in steps:
                    events = [] if written_at else [{"type": "message_start", "message": self._message([])}]
                    for delta in deltas:
                        events += content.write(delta)
                        events += self._last_events(delta) if delta.finish else []
                    if events or time.monotonic() - (written_at or 0) > KEEP_ALIVE_SECONDS / 2:
                        written_at = time.monotonic()
                        yield named(*events or [{"type": "ping"}])
        except ApiError as error:
            self.reply.router.metrics.errors.inc(tags={"status": str(error.status)})
            yield self.error_event(error)

    def error_event(self, error: ApiError) -> str:
        return named(render.error_body(error, self.request_id))

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model or self.settings.name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": render.usage(self.reply.usage),
        }

    def _last_events(self, last: Delta) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop(last), "usage": render.usage(self.reply.usage)}
        return [delta | self._edits(), {"type": "message_stop"}]

    def _stop(self, last: Delta) -> Json:
        ceilings = (self.request.max_tokens, self.settings.max_output_tokens or None)
        return render.stop(last, self.reply.usage.generated in ceilings)

    def _edits(self) -> Json:
        if not self.request.context_management:
            return {}
        return {"context_management": {"applied_edits": self.translation.applied_edits}}
