"""A socket between two actors, for the messages of every step.

A call through Ray or Serve costs milliseconds of a core at each end, which a rank on the same cores then lacks. So Ray
carries only a line's address, with a secret that admits one caller.
"""

import asyncio
import contextlib
import pickle
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

OFFER_SECONDS = 60


class Unreachable(ConnectionError):
    pass


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes


class Line:
    """Its methods raise OSError once it is broken."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def send(self, message: Any) -> None:
        data = pickle.dumps(message)
        self.write(len(data).to_bytes(8) + data)
        await self.writer.drain()

    def write(self, data: bytes) -> None:
        if self.writer.is_closing():  # uvloop would raise RuntimeError.
            raise ConnectionResetError
        self.writer.write(data)

    async def receive(self, patience: float | None = None) -> Any:
        """It does not yield while messages are waiting, so a reader that is behind takes them as one step."""
        async with asyncio.timeout(patience):
            return pickle.loads(await self.read(int.from_bytes(await self.read(8))))

    async def read(self, count: int) -> bytes:
        try:
            return await self.reader.readexactly(count)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError from None


async def offer(host: str, talk: Callable[[Line], Awaitable[None]]) -> Address:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            given = await asyncio.wait_for((line := Line(reader, writer)).read(len(secret)), OFFER_SECONDS)
            if secrets.compare_digest(given, secret) and server.is_serving():
                server.close()
                await talk(line)

    secret, server = secrets.token_bytes(32), await asyncio.start_server(answer, host, 0)
    asyncio.get_running_loop().call_later(OFFER_SECONDS, server.close)
    return Address(host, server.sockets[0].getsockname()[1], secret)


@contextlib.asynccontextmanager
async def dial(address: Address, patience: float) -> AsyncIterator[Line]:
    try:
        reader, writer = await asyncio.wait_for(asyncio.open_connection(address.host, address.port), patience)
    except OSError as error:
        raise Unreachable(f"Cannot reach {address.host}:{address.port}. Is a firewall in the way?") from error
    with contextlib.closing(writer):
        writer.write(address.secret)
        yield Line(reader, writer)


async def forever(action: Callable[[], Awaitable[None]]) -> None:
    while True:
        await action()


async def together(*jobs: Coroutine[Any, Any, None]) -> None:
    """Run all until one raises, and raise what it did."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for job in jobs:
                tasks.create_task(job)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
