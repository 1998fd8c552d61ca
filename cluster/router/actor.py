"""The router as a Serve deployment. One replica leads; the other stands by, so that no stream waits for a start."""

import asyncio
import contextlib
import logging

from ray import serve

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.observability.peers import MetricsPeer
from latentserve.cluster.router.election import wait_for_turn
from latentserve.cluster.router.server import RouterServer
from latentserve.cluster.serve import draining
from latentserve.cluster.serve.directory import Directory
from latentserve.cluster.serve.ray_private import KeyValueStore, listen_on_node_alone, seconds_until_node_stops
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.logs import start_logging
from latentserve.workers.protocol.messages import Leader

REPLICAS = 2
TICK_SECONDS = 0.5
NODE_MARGIN_SECONDS = 6  # Serve stops a router 3 s before its node stops, and the last events must be out by then.
log = logging.getLogger(__name__)


class Router:
    async def __init__(self, settings: Settings, deployment: str) -> None:  # type: ignore[misc]
        listen_on_node_alone()
        start_logging("router", settings.log_level, settings.log_format)
        self.settings = settings
        self.app = serve.get_replica_context().app_name
        self.directory = Directory(KeyValueStore(self.app), settings)
        self.server = RouterServer(settings, self.app, deployment, self.directory, self._leads)
        self.term: Leader | None = None  # Set once this router has become the leader.
        self.running = asyncio.create_task(self._run())

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here."""
        if self.running.done():
            raise RuntimeError("This router has stopped.")

    async def __del__(self) -> None:
        """Removes the ranks only if the app is being deleted. Serve also calls this when it replaces the router."""
        self.running.cancel()
        await asyncio.wait([self.running])
        await self.server.let_go()
        app = (await asyncio.to_thread(serve.status)).applications.get(self.app)
        if (app is None or app.status == "DELETING") and await self._leads():
            await self.server.remove_groups()
            self.directory.clear()

    async def _leads(self) -> bool:
        return bool(self.term) and await self.directory.leader() == self.term

    async def _run(self) -> None:
        try:
            await self._stand_by_and_lead()
        except Exception:
            log.exception("The router has failed, and leaves its place to the standby.")
        self.server.listener.close()
        with contextlib.suppress(Exception):
            await self.server.let_go()

    async def _stand_by_and_lead(self) -> None:
        address = await self.server.listen()
        self.term = await wait_for_turn(self.directory, address, self.settings.heartbeat_timeout)
        if self.term.term:
            log_event("hand-over", "A standby router has taken over.", logging.WARNING, term=self.term.term)
        await asyncio.to_thread(self.directory.store.delete, draining.MARK)
        offering = asyncio.create_task(
            MetricsPeer(self.directory.store, "router", self.server.metrics.registry).offer()
        )
        tending = asyncio.create_task(self.server.caches.tend())
        try:
            await self._lead(tending)
        finally:
            offering.cancel()
            tending.cancel()

    async def _lead(self, tending: asyncio.Task[None]) -> None:
        await self.server.start()
        while await self._leads():
            if tending.done():
                raise RuntimeError("Nothing tends the caches any more.") from tending.exception()
            await self._drain_if_head_stops()
            await self.server.look_after_groups()
            await asyncio.sleep(TICK_SECONDS)
        log.warning("Another router has taken over.")

    async def _drain_if_head_stops(self) -> None:
        """Drains when the head node is stopping, as when its pod is deleted. Ray would cut the streams silently."""
        if not self.server.draining and (left := await asyncio.to_thread(seconds_until_node_stops)) is not None:
            await asyncio.to_thread(self.directory.store.put, draining.MARK, b"1")
            await self.server.drain(round(max(0, min(self.settings.drain_timeout, left - NODE_MARGIN_SECONDS)), 1))
