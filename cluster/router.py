"""The router: one actor between the ingress replicas and the groups. It holds nothing that cannot be lost."""

import asyncio
import os
import secrets
import time
from dataclasses import dataclass
from typing import Any

from ray import serve

from latentserve.cluster.dispatch import Dispatcher, Inbox, Returned
from latentserve.cluster.group import Group
from latentserve.cluster.placement import Placement
from latentserve.cluster.replica import listen_on_node_alone
from latentserve.cluster.settings import Settings
from latentserve.workers.actor import HEARTBEAT
from latentserve.workers.messages import Abort, Mailbox, Output, Submit


@dataclass(frozen=True, slots=True)
class Delivery:
    """The router's one message to an ingress replica."""

    items: list[Output | Returned]
    cache_tokens: int  # Of the smallest group that is ready; 0 if none is.


@dataclass(slots=True)
class Session:
    """One unbroken line to an ingress replica. After any doubt, the replica opens another and submits all again."""

    ingress: str
    inbox: Inbox
    heard: float


class Router:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        listen_on_node_alone()
        self.settings, self.app = settings, serve.get_replica_context().app_name
        self.dispatcher = Dispatcher()
        self.sessions: dict[str, Session] = {}
        self.groups = [
            Group(Placement(f"{self.app}/group0", settings), settings, secrets.token_hex(8), self.dispatcher)
        ]
        self.tasks = [asyncio.create_task(job) for job in [self._expire(), *(g.keep_alive() for g in self.groups)]]

    async def open(self, ingress: str) -> str:
        self._close([name for name, session in self.sessions.items() if session.ingress == ingress])
        name, session = secrets.token_hex(8), Session(ingress, Mailbox(), time.monotonic())
        self.sessions[name] = session
        self.dispatcher.inboxes.add(session.inbox)
        session.inbox.put()
        return name

    async def send(self, name: str, commands: list[Submit | Abort]) -> bool:
        """False if the session is unknown here."""
        if session := self.sessions.get(name):
            self.dispatcher.obey(session.inbox, commands)
        return session is not None

    async def poll(self, name: str) -> Delivery | None:
        if not (session := self.sessions.get(name)):
            return None
        session.heard = time.monotonic()
        items = await session.inbox.take(HEARTBEAT)
        return Delivery(items, min((lane.cache_tokens for lane in self.dispatcher.lanes), default=0))

    async def describe(self) -> dict[str, Any]:
        router = {"pid": os.getpid(), "waiting": len(self.dispatcher.unplaced)}
        return {"model": self.settings.name, "router": router, "groups": [group.describe() for group in self.groups]}

    async def __del__(self) -> None:
        """Serve calls this when it replaces the router, too. The ranks go only if the app does."""
        for task in self.tasks:
            task.cancel()
        app = (await asyncio.to_thread(serve.status)).applications.get(self.app)
        if app is None or app.status == "DELETING":
            for group in self.groups:
                await asyncio.to_thread(group.placement.remove)

    async def _expire(self) -> None:
        """Abort the requests of ingress replicas that have died."""
        while True:
            await asyncio.sleep(HEARTBEAT)
            limit = time.monotonic() - self.settings.heartbeat_timeout
            self._close([name for name, session in self.sessions.items() if session.heard < limit])

    def _close(self, names: list[str]) -> None:
        for name in names:
            self.dispatcher.close(self.sessions.pop(name).inbox)
