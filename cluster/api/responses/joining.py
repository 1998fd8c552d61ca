"""Streaming a background response's stored events, from any replica."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Any

from latentserve.cluster.api.responses.events import unnumbered_error
from latentserve.cluster.api.transport import KEEP_ALIVE
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.ingress.reply import KEEP_ALIVE_SECONDS
from latentserve.cluster.observability.records import Failure, RequestRecord
from latentserve.cluster.store.database import TenantStore
from latentserve.cluster.store.records import Records
from latentserve.cluster.store.tasks import TICK, TaskRunner
from latentserve.workers.protocol.messages import SHUTTING_DOWN

POLL_SECONDS = 0.05  # For events that another replica writes. This replica's own commits wake the reader.
EVENTS_PER_READ = 1000


class JoinedStream:
    def __init__(self, runner: TaskRunner, store: TenantStore, models: Models, name: str, start: int) -> None:
        self.runner = runner
        self.store = store.patient
        self.models = models
        self.name = name
        self.position = start  # The next event's sequence number.
        self.holder = ""  # The lease's owner, when it was last read.

    async def events(self, record: RequestRecord) -> AsyncGenerator[str]:
        try:
            async for text in self._follow():
                yield text
        except ApiError as error:
            record.fail(Failure.of(error))
            yield unnumbered_error(error)

    async def _follow(self) -> AsyncGenerator[str]:
        sent_at = time.monotonic()
        while True:
            local = self.runner.leased.get(self.holder)
            commit = local.next_commit if local else asyncio.Event()  # Taken before the read, so no commit is missed.
            lease, events = await self.store.read(self._read)
            if events or time.monotonic() - sent_at > KEEP_ALIVE_SECONDS:
                yield "".join(events) or KEEP_ALIVE
                sent_at = time.monotonic()
                self.position += len(events)
            if len(events) == EVENTS_PER_READ:
                continue
            if not lease:
                return
            if lease.overdue and self.models.draining:
                raise ApiError(SHUTTING_DOWN, status=503)
            if lease.owner != self.holder:
                self.holder = lease.owner
                continue
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(commit.wait(), TICK if local else POLL_SECONDS)

    def _read(self, records: Records) -> tuple[Any, list[str]]:
        """Reads the lease and then the events. The last event is stored as the lease is released, so none is missed."""
        lease = records.leases.of(self.name)
        events = records.events.read(self.name, self.position, EVENTS_PER_READ)
        if not lease or lease.cancelled:
            records.get("response", self.name)  # A 404 if it was deleted.
        return lease, events
