"""Serving a request that offers to change protocol, as `curl --http2` and Java's client do on plain HTTP.

At such an offer, httptools takes all that follows the headers for the new protocol. uvicorn declines the offer, and
the body is lost. Its other parser, h11, keeps the body, but would run Python over every chunk of every stream.
"""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class DecliningProtocol(HttpToolsProtocol):
    """Parses a request with an Upgrade header again without it. Nothing here runs when a response is written."""

    parser: "Parser"

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.parser = Parser(self)
        self.plain_head = b""  # The head of the request that is to be parsed again.

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        while self.plain_head:
            again = self.plain_head + self.parser.unparsed
            self.plain_head = b""
            self.parser = Parser(self)  # After `Connection: close`, the old one would take no more.
            super().data_received(again)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and self._is_declined():
            self.plain_head = self._head_without_offer()
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.plain_head:
            super().on_message_complete()

    def _is_declined(self) -> bool:
        """WebSockets are left to the app: the proxy may serve others beside ours."""
        offer = dict(self.headers).get(b"upgrade")
        return offer is not None and offer.lower() != b"websocket"

    def _head_without_offer(self) -> bytes:
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join([start, *headers, b"", b""])


class Parser(httptools.HttpRequestParser):
    """A parser that keeps the bytes that follow an upgrade offer."""

    def __init__(self, protocol: DecliningProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # uvicorn sets this on its own parser.
        self.unparsed = b""

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            self.unparsed = data[offer.args[0] :]
            raise
