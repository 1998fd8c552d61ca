"""Reading a JSON body, and writing a stream of events."""

import asyncio
import codecs
import contextlib
import json
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.types import Receive, Scope, Send

from latentserve.cluster.api.render import openai as render
from latentserve.cluster.errors import ApiError
from latentserve.cluster.observability.records import RECORD, Failure, RequestRecord
from latentserve.cluster.serve.relay.ingress import RELAY, TOO_SLOW
from latentserve.cluster.text.bounded_json import MAX_VALUES, OverLimit, parse_json
from latentserve.cluster.text.departure import check_client, stopping_threads_on_failure

MAX_BODY_BYTES = 32 << 20
SMALL_BODY_BYTES = 16 << 10  # A body this small is parsed on the event loop, since a thread would cost more.
KEEP_ALIVE = ": keep-alive\n\n"
COMPACT = json.JSONEncoder(separators=(",", ":"), check_circular=False)


async def read_bytes(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            advice = "If it holds images, leave out old ones, or upload them and send their file IDs."
            raise ApiError(f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB. {advice}", status=413)
    return bytes(body)


class ParsedRequest(Request):
    """A request whose body is read as JSON whatever its Content-Type, since `curl -d` labels JSON as a form."""

    def __init__(self, request: Request, parsed: Any) -> None:
        super().__init__(request.scope, request.receive)
        MutableHeaders(scope=self.scope)["content-type"] = "application/json"
        self.parsed = parsed

    async def body(self) -> bytes:
        return b"parsed"

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    """A route whose body is limited in size and depth, and holds only text that can be encoded again."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            if not self.body_field:
                return await handle(request)
            with stopping_threads_on_failure():
                parsed = await self._read(request)
                note_model(request, parsed)
                return await handle(ParsedRequest(request, parsed))

        return parse_and_handle

    async def _read(self, request: Request) -> Any:
        body = await read_bytes(request)
        record = request.scope[RECORD]
        if len(body) <= SMALL_BODY_BYTES:
            return self._parse(body, record)
        return await asyncio.to_thread(self._parse_and_validate, body, record)

    def _parse(self, body: bytes, record: RequestRecord) -> Any:
        assert self.body_field
        max_values = MAX_VALUES + getattr(self.body_field.field_info.annotation, "token_ids", 0)
        try:
            return parse_json(body.removeprefix(codecs.BOM_UTF8) or b"{}", max_values)
        except OverLimit as error:
            raise ApiError(f"The request body {error}.") from error
        except ValueError as error:
            record.fail(Failure("invalid_json"))
            raise ApiError(f"The request body: Invalid JSON: {error}") from error

    def _parse_and_validate(self, body: bytes, record: RequestRecord) -> Any:
        """Parses and validates in a thread. FastAPI would validate on the event loop, but accepts a finished model."""
        assert self.body_field
        parsed = self._parse(body, record)
        check_client()
        model, errors = self.body_field.validate(parsed, loc=("body",))
        if errors:
            raise RequestValidationError(errors)
        return model


def note_model(request: Request, body: Any) -> None:
    """Records the model, so a refusal is logged and counted under it. An unknown name is a user's text, and is not."""
    name = body.get("model") if isinstance(body, dict) else getattr(body, "model", None)
    if isinstance(name, str) and (generator := request.app.state.models.by_name.get(name)):
        request.scope[RECORD].model = generator.base_name


def event(data: Any) -> str:
    return f"data: {COMPACT.encode(data)}\n\n"


def chat_error_event(error: ApiError) -> str:
    return event(render.error_body(error))


class EventStream(StreamingResponse):
    def __init__(self, events: AsyncGenerator[str], error_event: Callable[[ApiError], str] = chat_error_event) -> None:
        """`error_event` writes what a client that falls too far behind is told."""
        self.events = events
        self.error_event = error_event
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, media_type="text/event-stream", headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette abandons the generator when the client leaves. Closing it is what aborts the request.
        async with contextlib.aclosing(self.events):
            await (self._relay(scope, send) if RELAY in scope else super().__call__(scope, receive, send))

    async def _relay(self, scope: Scope, send: Send) -> None:
        """Streams through the relay, which knows how far behind the client is and cancels this on a disconnect."""
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        last = ""
        async for text in self.events:
            if not await scope[RELAY].client_keeps_up():
                scope[RECORD].fail(Failure.of(TOO_SLOW))
                last = self.error_event(TOO_SLOW)
                break
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await send({"type": "http.response.body", "body": last.encode()})
