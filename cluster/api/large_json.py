"""Writes JSON of any size in pieces, since one call of the encoder holds the GIL until it returns."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

BATCH = 256  # Items of a list, for each call of the encoder.
CHUNK_CHARACTERS = 1 << 20
encode_utf8 = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
# Events are ASCII, because some clients would take a Unicode line separator for the end of a line.
encode_ascii = json.JSONEncoder(separators=(",", ":")).encode
Encode = Callable[[Any], str]


async def json_response(body: Any) -> Response:
    """A small body is sent whole, and a large one as it is written. See `pieces` for what it may hold."""
    chunks = in_thread(pieces(body, encode_utf8))
    first = await anext(chunks)
    if len(first) < CHUNK_CHARACTERS:
        return Response(first, media_type="application/json")

    async def all_chunks() -> AsyncIterator[str]:
        yield first
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(all_chunks(), media_type="application/json")


async def in_thread(texts: Iterator[str]) -> AsyncIterator[str]:
    """Joins the texts into larger chunks, each of which is produced in a thread."""

    def next_chunk() -> str:
        taken = []
        size = 0
        while size < CHUNK_CHARACTERS and (text := next(texts, None)) is not None:
            taken.append(text)
            size += len(text)
        return "".join(taken)

    while chunk := await asyncio.to_thread(next_chunk):
        yield chunk


def pieces(value: Any, encode: Encode) -> Iterator[str]:
    """Yields a value's JSON in pieces. A list's items must be small. For large or lazy items, pass an iterator."""
    if isinstance(value, dict):
        yield from enclosed("{", (member(key, each, encode) for key, each in value.items()), "}")
    elif isinstance(value, list):
        batches = (value[start : start + BATCH] for start in range(0, len(value), BATCH))
        yield from enclosed("[", (iter([encode(batch)[1:-1]]) for batch in batches), "]")
    elif isinstance(value, Iterator):
        yield from enclosed("[", (pieces(each, encode) for each in value), "]")
    else:
        yield encode(value)


def member(key: str, value: Any, encode: Encode) -> Iterator[str]:
    return itertools.chain([f"{encode(key)}:"], pieces(value, encode))


def enclosed(opening: str, items: Iterator[Iterator[str]], closing: str) -> Iterator[str]:
    yield opening
    for number, item in enumerate(items):
        if number:
            yield ","
        yield from item
    yield closing
