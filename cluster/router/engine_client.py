"""The router's connection to one group's rank 0. A reset costs one more dial, and none of the group's work."""

import asyncio
import contextlib
import logging
import time

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.router.dispatch import Dispatcher
from latentserve.cluster.router.replicas import Replica
from latentserve.workers.protocol.channel import Channel
from latentserve.workers.protocol.connection import Connection, ProtocolError, Unreachable, connect
from latentserve.workers.protocol.messages import Abort, Address, Commands, Load, Report, Resume, Submit

REDIAL_SECONDS = 2.0  # How long a group's requests stay with it while it is dialled again.
RETRY_SECONDS = 0.2
log = logging.getLogger("ray.serve")


class EngineClient:
    def __init__(self, dispatcher: Dispatcher, replica: Replica, address: Address, timeout: float) -> None:
        self.dispatcher = dispatcher
        self.replica = replica
        self.address = address
        self.timeout = timeout
        self.load = Load()
        self.channel: Channel[Submit | Abort] = Channel(Report, self._accept, lambda items: [Commands.pack(items)])
        self.blameless = False  # Set when a healthy group is released, so no request is blamed for a crash.

    @property
    def ready(self) -> bool:
        return self.replica in self.dispatcher.connected

    async def run(self) -> None:
        """Keeps the group in the dispatcher while it can be reached. Raises `Unreachable` once it seems gone."""
        while True:
            connection, _ = await self._connect_patiently()
            self.channel.clear()
            self.replica.commands = self.channel.outbox
            self.dispatcher.add(self.replica)
            try:
                await self._exchange_until_unreachable(connection)
            except ProtocolError as error:  # The same message would come again, so the request behind it must be found.
                log.error("The exchange with rank 0 starts afresh. %s", error)
            except Unreachable:
                continue
            finally:
                if count := self.replica.load:
                    message = f"{self.replica.name} hands over {count} sequences."
                    log_event("hand-over", message, group=self.replica.name, sequences=count)
                self.dispatcher.remove(self.replica, crashed=not self.blameless)

    async def _connect_patiently(self) -> tuple[Connection, int]:
        deadline = time.monotonic() + self.timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(Unreachable):
                return await self._connect(Resume(None), self.timeout)
            await asyncio.sleep(RETRY_SECONDS)
        return await self._connect(Resume(None), REDIAL_SECONDS)

    async def _connect(self, resume: Resume, timeout: float) -> tuple[Connection, int]:
        """Returns the connection, and the number of commands that rank 0 has received."""
        connection = await connect(self.address, timeout)
        try:
            await connection.send(resume)
            answer = await connection.receive(Resume, timeout)
        except OSError as error:
            connection.close()
            raise Unreachable(f"Rank 0 at {self.address.host} does not answer.") from error
        if answer.received is None:
            connection.close()
            raise ProtocolError("Rank 0 could not send or read a message.")
        return connection, answer.received

    async def _exchange_until_unreachable(self, connection: Connection) -> None:
        peer_received = 0
        while True:
            try:
                with contextlib.closing(connection):
                    await self.channel.run(connection, peer_received, self.timeout)
            except ProtocolError:
                raise
            except OSError as error:
                cause = error
            connection, peer_received = await self._redial()
            log.warning("The connection to rank 0 at %s broke (%r), and is open again.", self.address.host, cause)

    async def _redial(self) -> tuple[Connection, int]:
        deadline = time.monotonic() + REDIAL_SECONDS
        while True:
            try:
                return await self._connect(Resume(self.channel.received), REDIAL_SECONDS)
            except Unreachable as error:
                is_dead = isinstance(error.__cause__, ConnectionRefusedError)
                if is_dead or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.01)

    def _accept(self, report: Report) -> None:
        self.load = report.load
        self.dispatcher.deliver(self.replica, report.outputs, report.load)
