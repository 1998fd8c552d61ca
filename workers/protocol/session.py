"""Rank 0's end of its channel to the router. Its sequences go on while the router dials again after a reset."""

import asyncio
from collections.abc import Callable

from latentserve.workers.protocol.connection import GREETING_SECONDS, Connection, ProtocolError
from latentserve.workers.protocol.messages import Clear, Command, Commands, Load, Output, Report, Resume
from latentserve.workers.protocol.thread_channel import ThreadChannel


class RouterSession:
    def __init__(self, to_engine: Callable[[list[Command]], None]) -> None:
        self.to_engine = to_engine
        self.channel: ThreadChannel[Output] = ThreadChannel(
            Commands, self._accept, lambda outputs: [Report(outputs, self.load)]
        )
        self.load = Load()
        self.failed = False  # A message could not be sent or read, and resending it would fail too.

    def report(self, loop: asyncio.AbstractEventLoop, report: Report) -> None:
        """The engine's thread calls this after each step."""
        self.load = report.load
        self.channel.put_from_thread(loop, report.outputs)

    async def serve(self, connection: Connection) -> None:
        resume = await connection.receive(Resume, GREETING_SECONDS)
        async with self.channel.switching_to(connection):
            if resume.received is None:
                self.to_engine([Clear()])
                self.channel.clear()
                self.failed = False
            if self.failed:
                return await connection.send(Resume(None))
            await connection.send(Resume(self.channel.received))
            try:
                await self.channel.run(connection, resume.received or 0, silence_seconds=None)
            except ProtocolError:
                self.failed = True

    def _accept(self, commands: Commands) -> None:
        self.to_engine(list(commands.unpack()))
