"""Request bodies with a Content-Encoding."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentserve.cluster.api.transport import MAX_BODY_BYTES
from latentserve.cluster.errors import ApiError

# How zlib is told which wrapper to expect.
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "x-gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
PIECE_BYTES = 1 << 20


class DecodedBodies:
    """Decompresses a body as the route reads it: after the key check, and where errors get the protocol's format."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        encoding = content_encoding(scope)
        if not encoding:
            return await self.app(scope, receive, send)
        pieces = decode(Request(scope, receive).stream(), encoding)
        unread = True

        async def receive_decoded() -> Message:
            nonlocal unread
            if not unread:
                return await receive()
            piece = await anext(pieces, None)
            unread = piece is not None
            return {"type": "http.request", "body": piece or b"", "more_body": unread}

        await self.app(scope, receive_decoded, send)


def content_encoding(scope: Scope) -> str:
    if scope.get("method") not in ("POST", "PUT"):
        return ""
    names = ",".join(Headers(scope=scope).getlist("content-encoding")).lower().replace(",", " ").split()
    # Some clients put their charset here. Such a body is as plain as any other.
    return ", ".join(name for name in names if name not in ("identity", "utf-8", "utf8"))


async def decode(body: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """Decompresses in chunks, so that the route's size limit counts decoded bytes and stops the decoding."""
    decoder = None
    overhead = 0  # A compressed stream could be endless and decode to nothing.
    async for data in body:
        overhead += len(data)
        while data:
            decoder = decoder or zlib.decompressobj(window_bits(encoding))
            piece = await asyncio.to_thread(decompress, decoder, data, encoding)
            overhead -= len(piece)
            data = decoder.unconsumed_tail
            yield piece
        if overhead > MAX_BODY_BYTES:
            raise ApiError(f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB.", status=413)
    if decoder and not decoder.eof:
        raise ApiError(f"The request body's {encoding} stream is cut short.")


def window_bits(encoding: str) -> int:
    if encoding not in WINDOW_BITS:
        message = f"Content-Encoding {encoding[:100]!r} is not supported; send the body plain, or as gzip or deflate."
        raise ApiError(message, status=415)
    return WINDOW_BITS[encoding]


def decompress(decoder: "zlib._Decompress", data: bytes, encoding: str) -> bytes:
    try:
        piece = decoder.decompress(data, PIECE_BYTES)
    except zlib.error as error:
        raise ApiError(f"The request body is not {encoding}, though its Content-Encoding says so: {error}.") from error
    if decoder.unused_data:
        raise ApiError(f"The request body goes on after its {encoding} stream ends; compress it as one stream.")
    return piece
