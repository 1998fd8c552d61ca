"""Starts Ray's dashboard at its first visit. Its dozen processes take seconds of a core to start, and hold 300 MB."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable

START_SECONDS = 120
POLL_SECONDS = 0.1
READ_BYTES = 1 << 16


class DashboardDoor:
    """Listens on the dashboard's public port, and passes each connection on to the port that the dashboard picked."""

    def __init__(self, preferred_port: int) -> None:
        try:
            self.listener = socket.create_server(("127.0.0.1", preferred_port))
        except OSError:
            self.listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self.listener.getsockname()[1]

    def open(self, start: Callable[[], None], listed_port: Callable[[], int]) -> None:
        """`start` may be called again. `listed_port` gives the door's own port until the dashboard listens."""
        self.start = start
        self.listed_port = listed_port
        threading.Thread(target=asyncio.run, args=(self._serve(),), name="dashboard", daemon=True).start()

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._admit, sock=self.listener)
        await server.serve_forever()

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            self.start()
            async with asyncio.timeout(START_SECONDS):
                while (port := self.listed_port()) == self.port:
                    await asyncio.sleep(POLL_SECONDS)
            answers, requests = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(requests):
                await asyncio.gather(copy(reader, requests), copy(answers, writer))


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(READ_BYTES):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
