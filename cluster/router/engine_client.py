"""The router's connection to one group's rank 0. A reset costs one more dial, and none of the group's work."""

import asyncio
import contextlib
import logging
import time

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.router.dispatch import Dispatcher
from latentserve.cluster.router.replicas import Replica
from latentserve.workers.protocol.connection import Connection, ProtocolError, Unreachable, connect
from latentserve.workers.protocol.messages import HEARTBEAT, Address, Commands, Load, Report, Resume
from latentserve.workers.protocol.outbox import Outbox
from latentserve.workers.protocol.tasks import forever, together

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
        self.received = 0  # The number of outputs received.
        self.blameless = False  # Set when a healthy group is released, so no request is blamed for a crash.

    @property
    def ready(self) -> bool:
        return self.replica in self.dispatcher.replicas

    async def run(self) -> None:
        """Keeps the group in the dispatcher while it can be reached. Raises `Unreachable` once it seems gone."""
        while True:
            connection = await self._connect_patiently()
            self.replica.commands = Outbox()
            self.received = 0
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

    async def _connect_patiently(self) -> Connection:
        deadline = time.monotonic() + self.timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(Unreachable):
                return await self._connect(Resume(None), self.timeout)
            await asyncio.sleep(RETRY_SECONDS)
        return await self._connect(Resume(None), REDIAL_SECONDS)

    async def _connect(self, resume: Resume, timeout: float) -> Connection:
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
        if resume.received is not None:
            self.replica.commands.rewind(answer.received)
        return connection

    async def _exchange_until_unreachable(self, connection: Connection) -> None:
        while True:
            try:
                with contextlib.closing(connection):
                    await self._exchange(connection)
            except ProtocolError:
                raise
            except OSError as error:
                cause = error
            connection = await self._redial()
            log.warning("The connection to rank 0 at %s broke (%r), and is open again.", self.address.host, cause)

    async def _redial(self) -> Connection:
        deadline = time.monotonic() + REDIAL_SECONDS
        while True:
            try:
                return await self._connect(Resume(self.received), REDIAL_SECONDS)
            except Unreachable as error:
                is_dead = isinstance(error.__cause__, ConnectionRefusedError)
                if is_dead or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.01)

    async def _exchange(self, connection: Connection) -> None:
        async def send() -> None:
            commands = await self.replica.commands.take(HEARTBEAT)  # A firewall may forget an idle connection.
            await connection.send_batch(commands, lambda part: Commands.pack(part, self.received))

        async def receive() -> None:
            report = await connection.receive(Report, self.timeout)
            self.load = report.load
            self.received += len(report.outputs)
            self.replica.commands.confirm(report.received)
            self.dispatcher.deliver(self.replica, report.outputs, report.load.waiting)

        await together(forever(send), forever(receive))
