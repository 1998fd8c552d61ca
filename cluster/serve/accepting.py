"""The HTTP server in Serve's proxy. It accepts a burst of connections at once.

uvloop accepts one connection in each pass of its loop. A burst would wait in the kernel, in order of arrival, where no
key can take a turn and no health check can pass it.
"""

import asyncio
import contextlib
import socket
from typing import Any

import uvicorn

from latentserve.workers.protocol.tasks import spawn

ACCEPTS_PER_PASS = 512  # No stream makes progress during a pass of the event loop.


class ProxyServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.listening = contextlib.ExitStack()
        self.opening: set[asyncio.Task[Any]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        loop = asyncio.get_running_loop()
        for original in sockets or ():
            listener = self.listening.enter_context(original.dup())  # The loop allows a descriptor only one reader.
            listener.setblocking(False)
            loop.add_reader(listener, self._accept_waiting, listener)
            self.listening.callback(loop.remove_reader, listener)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.listening.close()
        await super().shutdown(sockets)

    def _accept_waiting(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):  # No connection is left. uvloop's reader handles other errors.
            for _ in range(ACCEPTS_PER_PASS):
                spawn(self._open(listener.accept()[0]), self.opening)

    async def _open(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(self._new_protocol, client, ssl=self.config.ssl)

    def _new_protocol(self) -> asyncio.Protocol:
        protocol: Any = self.config.http_protocol_class
        return protocol(config=self.config, server_state=self.server_state, app_state=self.lifespan.state)
