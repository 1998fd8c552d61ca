"""Reading a JSON body, and writing a stream of events."""

import codecs
import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError
from starlette.types import Receive, Scope, Send

from latentserve.cluster.errors import ApiError

MAX_BODY_BYTES = 32 << 20
Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, kind: type[Body]) -> Body:
    """The body is JSON whatever its Content-Type says: `curl -d` calls it a form."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB.", status=413)
    try:
        return kind.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        raise ApiError(f"{param or 'The request body'}: {reason}", param or None) from error


def event(data: Any) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class EventStream(StreamingResponse):
    def __init__(self, events: AsyncGenerator[str]) -> None:
        self.events = events
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, media_type="text/event-stream", headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette abandons the generator when the client leaves. Closing it is what aborts the request.
        async with contextlib.aclosing(self.events):
            await super().__call__(scope, receive, send)
