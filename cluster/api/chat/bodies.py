"""What chat and text completions put around their choices, streamed or whole."""

import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator

from latentserve.cluster.api.chat.requests import StreamOptions
from latentserve.cluster.api.large_json import encode_ascii, in_thread, pieces
from latentserve.cluster.api.render import openai as render
from latentserve.cluster.api.transport import KEEP_ALIVE, event
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.outputs import Delta
from latentserve.cluster.ingress.reply import KEEP_ALIVE_SECONDS, Reply
from latentserve.cluster.parameters import Json

DONE = "data: [DONE]\n\n"
MANY_SCORES = 512  # One step brings fewer logprobs than this, so more have piled up behind a slow reader.
WriteChoice = Callable[[Delta], Json | None]  # None if the delta has nothing to show.
TakeDeltas = Callable[[list[Delta]], Awaitable[None]]


def new_head(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


async def choices_and_usage(reply: Reply, write: WriteChoice) -> Json:
    """Returns an unstreamed body's choices and usage. Each choice is built only when `json_response` reaches it."""
    totals = await reply.whole()
    return {"choices": map(write, totals), "usage": render.completion_usage(reply.usage)}


async def stream_chunks(
    reply: Reply,
    head: Json,
    options: StreamOptions,
    write: WriteChoice,
    first: Json | None = None,
    repeats_prompt: bool = False,
    before_sending: TakeDeltas | None = None,
) -> AsyncGenerator[str]:
    """Yields the stream's chunks, in one write per engine step. `first` holds fields for the first chunk only.

    With `repeats_prompt` or routed experts, each choice's first chunk is as large as its prompt.
    """
    repeats_prompt |= reply.choices[0].submit.sampling.experts_from is not None
    unopened = set(range(len(reply.choices)) if repeats_prompt else ())
    usage: Json = {"usage": None} if options.include_usage else {}
    written_at = time.monotonic()
    last = ""

    def chunks_of(deltas: list[Delta], usage: Json) -> Iterator[Json]:
        nonlocal first
        for choice in filter(None, map(write, deltas)):
            yield head | usage | {"choices": [choice]} | (first or {})
            first = None

    try:
        async with contextlib.aclosing(reply.steps()) as steps:
            async for deltas in steps:
                if before_sending:
                    await before_sending(deltas)
                if options.continuous_usage_stats:
                    usage = {"usage": render.completion_usage(reply.usage)}
                chunks = chunks_of(deltas, usage)
                indexes = {delta.index for delta in deltas}
                if indexes & unopened or sum(len(delta.scores) for delta in deltas) > MANY_SCORES:
                    unopened -= indexes
                    async for text in in_thread(large_events(chunks)):
                        yield text
                    continue
                text = "".join(map(event, chunks))
                if text or time.monotonic() - written_at > KEEP_ALIVE_SECONDS / 2:
                    written_at = time.monotonic()
                    yield text or KEEP_ALIVE
        if options.include_usage:
            last = event(head | {"choices": [], "usage": render.completion_usage(reply.usage)})
    except ApiError as error:
        reply.router.metrics.errors.inc(tags={"status": str(error.status)})
        last = event(render.error_body(error))
    yield last + DONE


def large_events(chunks: Iterator[Json]) -> Iterator[str]:
    for chunk in chunks:
        yield "data: "
        yield from pieces(chunk | {"choices": iter(chunk["choices"])}, encode_ascii)
        yield "\n\n"
