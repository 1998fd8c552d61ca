"""A socket between two processes, for the messages of every step.

A call through Ray or Serve costs milliseconds of a core at each end, which a rank on the same cores then lacks. So Ray
carries only a listener's address, with the secret that admits a caller.

The caller sends the secret and its version, and the listener answers with its own version. Each message is then its
length and its MessagePack.
"""

import asyncio
import contextlib
import functools
import os
import secrets
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from latentserve.workers.protocol.messages import VERSION, Address
from latentserve.workers.protocol.tasks import Deadline

MAX_MESSAGE_BYTES = 256 << 20  # The logprobs of a whole prompt travel as one output.
GREETING_SECONDS = 30
SECRET_BYTES = 32
NUMBER = struct.Struct(">I")
T = TypeVar("T")
encode = msgspec.msgpack.encode


class Unreachable(ConnectionError):
    pass


class ProtocolError(ConnectionError):
    """A message is malformed, too large or of another version. The connection is of no further use."""


class Connection:
    """A stream of messages. Its methods raise OSError once it is broken."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self.deadline = Deadline(lambda: reader.set_exception(TimeoutError()))

    async def send(self, message: Any) -> None:
        await self._send_encoded(encode(message))

    async def send_batch(self, items: list[T], wrap: Callable[[list[T]], Any]) -> None:
        """Send `wrap(items)`, as several messages if one would be over the cap."""
        data = encode(wrap(items))
        if len(data) <= MAX_MESSAGE_BYTES or len(items) < 2:
            await self._send_encoded(data)
            return
        middle = len(items) // 2
        await self.send_batch(items[:middle], wrap)
        await self.send_batch(items[middle:], wrap)

    async def receive(self, kind: type[T], timeout: float | None = None) -> T:
        """Read a message. This does not yield while messages wait, so a lagging reader takes them all in one go."""
        self.deadline.set(timeout)
        try:
            length = await self.read_number()
            check_size(length)
            data = await self.read(length)
        finally:
            self.deadline.set(None)
        try:
            return decoder_for(kind).decode(data)  # type: ignore[arg-type]
        except msgspec.DecodeError as error:
            raise ProtocolError(f"A message is malformed: {error}") from error

    async def read_number(self) -> int:
        return NUMBER.unpack(await self.read(NUMBER.size))[0]

    async def read(self, count: int) -> bytes:
        try:
            return await self.reader.readexactly(count)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("The other end closed the connection.") from None

    def write(self, data: bytes) -> None:
        if self.writer.is_closing():  # uvloop would raise RuntimeError.
            raise ConnectionResetError("The connection is closed.")
        self.writer.write(data)

    @property
    def is_flushed(self) -> bool:
        """Whether the connection is open, and all that was written has gone to its socket."""
        return not (self.writer.is_closing() or self.writer.transport.get_write_buffer_size())

    def duplicate_socket(self) -> int:
        return os.dup(self.writer.get_extra_info("socket").fileno())

    def close(self) -> None:
        """Drop the connection at once, with any unsent data."""
        self.writer.transport.abort()

    async def _send_encoded(self, data: bytes) -> None:
        self.write(framed(data))
        await self.writer.drain()


class Listener:
    """Hands `serve` each caller that knows the secret and speaks this version. Any other is dropped."""

    address: Address

    def __init__(self, serve: Callable[[Connection], Awaitable[None]]) -> None:
        self.serve = serve
        self.connections: set[Connection] = set()

    async def open(self, host: str) -> Address:
        self.server = await asyncio.start_server(self._accept, host, 0)
        port = self.server.sockets[0].getsockname()[1]
        self.address = Address(host, port, secrets.token_bytes(SECRET_BYTES))
        return self.address

    def close(self) -> None:
        self.server.close()
        for connection in self.connections:
            connection.close()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer)
        self.connections.add(connection)
        try:
            with contextlib.closing(writer), contextlib.suppress(OSError):
                if await asyncio.wait_for(self._admits(connection), GREETING_SECONDS):
                    await self.serve(connection)
        finally:
            self.connections.remove(connection)

    async def _admits(self, connection: Connection) -> bool:
        secret = await connection.read(SECRET_BYTES)
        if not secrets.compare_digest(secret, self.address.secret):
            return False
        version = await connection.read_number()
        connection.write(NUMBER.pack(VERSION))
        return version == VERSION


async def connect(address: Address, timeout: float) -> Connection:
    """Connect, and return once the listener has answered the greeting, which shows that its process is alive."""
    place = f"{address.host}:{address.port}"
    with contextlib.ExitStack() as on_failure:
        try:
            async with asyncio.timeout(timeout):
                connection = Connection(*await asyncio.open_connection(address.host, address.port))
                on_failure.callback(connection.close)
                connection.write(address.secret + NUMBER.pack(VERSION))
                version = await connection.read_number()
        except OSError as error:
            raise Unreachable(f"Cannot reach {place}. Is a firewall in the way?") from error
        if version != VERSION:
            raise ProtocolError(f"{place} speaks protocol {version}, not {VERSION}; install one release on every node.")
        on_failure.pop_all()
    return connection


@contextlib.asynccontextmanager
async def dial(address: Address, timeout: float) -> AsyncIterator[Connection]:
    with contextlib.closing(await connect(address, timeout)) as connection:
        yield connection


@functools.cache
def decoder_for(kind: Any) -> msgspec.msgpack.Decoder:
    return msgspec.msgpack.Decoder(kind)


def framed(data: bytes) -> bytes:
    check_size(len(data))
    return NUMBER.pack(len(data)) + data


def check_size(length: int) -> None:
    if length > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"A message of {length:,} bytes is over the cap of {MAX_MESSAGE_BYTES:,}.")
