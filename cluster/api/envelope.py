"""What chat and text completions share: the request's common fields, and the wrapping around choices."""

import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from latentserve.cluster.api.wire import event
from latentserve.cluster.errors import ApiError
from latentserve.cluster.generation import Delta, Reply
from latentserve.cluster.parameters import Lenient, Parameters

Json = dict[str, Any]


class StreamOptions(Lenient):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Parameters):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


def heading(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


async def stream(
    reply: Reply, head: Json, options: StreamOptions, write: Callable[[Delta], Json], first: Json | None = None
) -> AsyncGenerator[str]:
    """One write per step. `first` holds fields for the first chunk alone."""
    usage: Json = {"usage": None} if options.include_usage else {}
    try:
        async with contextlib.aclosing(reply.steps()) as steps:
            async for deltas in steps:
                if options.continuous_usage_stats:
                    usage = {"usage": reply.usage}
                chunks = [head | usage | {"choices": [write(delta)]} for delta in deltas]
                if chunks and first:
                    chunks[0], first = chunks[0] | first, None
                yield "".join(map(event, chunks)) or ": keep-alive\n\n"
        last = event(head | {"choices": [], "usage": reply.usage}) if options.include_usage else ""
    except ApiError as error:
        last = event(error.body)
    yield last + "data: [DONE]\n\n"
