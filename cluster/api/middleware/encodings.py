"""Request bodies with a Content-Encoding."""

import asyncio
import zlib

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentserve.cluster.api.transport import MAX_BODY_BYTES, read_bytes
from latentserve.cluster.errors import ApiError

# How zlib is told which wrapper to expect.
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "x-gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class DecodedBodies:
    """Decodes when the route reads: after the key check, and where a refusal gets the shape of the route's protocol."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        encoding = content_encoding(scope)
        if not encoding:
            return await self.app(scope, receive, send)
        unread = True

        async def receive_decoded() -> Message:
            nonlocal unread
            if not unread:
                return await receive()
            unread = False
            body = await read_bytes(Request(scope, receive))
            return {"type": "http.request", "body": body and await asyncio.to_thread(decode, body, encoding)}

        await self.app(scope, receive_decoded, send)


def content_encoding(scope: Scope) -> str:
    if scope.get("method") not in ("POST", "PUT"):
        return ""
    names = ",".join(Headers(scope=scope).getlist("content-encoding")).lower().replace(",", " ").split()
    # Some clients put their charset here. Such a body is as plain as any other.
    return ", ".join(name for name in names if name not in ("identity", "utf-8", "utf8"))


def decode(body: bytes, encoding: str) -> bytes:
    if encoding not in WINDOW_BITS:
        message = f"Content-Encoding {encoding[:100]!r} is not supported; send the body plain, or as gzip or deflate."
        raise ApiError(message, status=415)
    decoder = zlib.decompressobj(WINDOW_BITS[encoding])
    try:
        decoded = decoder.decompress(body, MAX_BODY_BYTES + 1)  # Enough for the route to find it too large.
    except zlib.error as error:
        raise ApiError(f"The request body is not {encoding}, though its Content-Encoding says so: {error}.") from error
    if len(decoded) <= MAX_BODY_BYTES and not decoder.eof:
        raise ApiError(f"The request body's {encoding} stream is cut short.")
    if decoder.unused_data:
        raise ApiError(f"The request body goes on after its {encoding} stream ends; compress it as one stream.")
    return decoded
