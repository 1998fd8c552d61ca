"""The leading router, between the ingress replicas and the groups. All of its state can be rebuilt."""

import asyncio
import functools
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import ray
from ray.exceptions import RayActorError

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.router.adapters import AdapterKeeper
from latentserve.cluster.router.caches import Caches
from latentserve.cluster.router.fleet import Fleet
from latentserve.cluster.router.metrics import GroupMetrics
from latentserve.cluster.router.placement import Placement
from latentserve.cluster.router.pool import Pool
from latentserve.cluster.router.replicas import Inbox, choose, in_epoch
from latentserve.cluster.router.rollout import Rollout
from latentserve.cluster.router.supervisor import Supervisor
from latentserve.cluster.router.training import Training
from latentserve.cluster.router.versions import admit, outdated_pools
from latentserve.cluster.serve.directory import Directory
from latentserve.cluster.serve.fleet_record import Change, Version
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.connection import Connection, Listener
from latentserve.workers.protocol.messages import (
    HEARTBEAT,
    SHUTTING_DOWN,
    Address,
    Answer,
    Call,
    Commands,
    Prefix,
    Refusal,
)
from latentserve.workers.protocol.startup import StartupError
from latentserve.workers.protocol.tasks import Mailbox, forever, together

ADOPTION_SECONDS = 1.0
REPORT_SECONDS = 3.0  # An ingress that has shared nothing for this long is presumed gone.


class RouterServer:
    def __init__(
        self,
        settings: Settings,
        app: str,
        deployment: str,
        directory: Directory,
        still_leads: Callable[[], Awaitable[bool]],
    ) -> None:
        self.settings = settings
        self.still_leads = still_leads
        self.name = secrets.token_hex(8)  # The ranks know their router by this name.
        self.fleet = Fleet(app, deployment, directory, self._supervise)
        self.rollout = Rollout(self.fleet)
        self.caches = Caches(self.fleet, settings)
        self.adapters = AdapterKeeper(self.fleet, self._save_as_leader, unused_seconds=2 * settings.heartbeat_timeout)
        self.checking: tuple[Change, asyncio.Task[set[str]]] | None = None  # The file check that precedes a change.
        self.listener = Listener(self._serve)
        self.metrics = GroupMetrics()
        self.started = asyncio.Event()
        self.draining = False
        self.standbys: list[int] = []  # Their process IDs.
        self.reports: dict[str, tuple[float, Any]] = {}  # What each ingress last shared, and when.
        self.trainings: dict[Pool, Training] = {}

    async def listen(self) -> Address:
        return await self.listener.open(ray.util.get_node_ip_address())

    async def start(self) -> None:
        """Adopt or create the groups."""
        async with self.fleet.lock:
            await self.fleet.start(self.settings)
        # Wait briefly for all groups, or every request would go to the first one adopted and miss its cached prefix.
        deadline = time.monotonic() + ADOPTION_SECONDS
        while not all(group.is_ready for group in self.fleet.groups) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self.started.set()

    async def let_go(self) -> None:
        """Stops supervising, and leaves the ranks running for the next router."""
        await asyncio.gather(*(group.let_go() for group in self.fleet.groups))

    async def remove_groups(self) -> None:
        await asyncio.gather(*(asyncio.to_thread(group.placement.remove) for group in self.fleet.groups))
        await asyncio.to_thread(self.caches.remove)

    async def look_after_groups(self) -> None:
        """Advances rollouts and autoscaling, and publishes metrics. Call it at short intervals."""
        for group in self.fleet.groups:
            if group.task.done():
                raise RuntimeError(f"Nothing supervises {group.placement.name} any more.") from group.task.exception()
        if not self.draining:
            async with self.fleet.lock:
                await self._follow_change()
                await self._follow_queues()
        if self.settings.training_api:
            self.trainings = {pool: self._training(pool) for pool in self.fleet.pools}
            for training in self.trainings.values():
                training.look_after()
        self.adapters.look_after()
        waiting = [(pool.settings.name, pool.dispatcher.unplaced) for pool in self.fleet.pools]
        self.metrics.publish(self.fleet.describe_groups(), waiting, self.fleet.take_resumed())

    async def describe(self) -> dict[str, Any]:
        pools = self.fleet.pools
        router = {
            "pid": os.getpid(),
            "standby_pid": next(iter(self.standbys), None),
            "waiting": sum(pool.dispatcher.unplaced for pool in pools),
            "draining": self.draining,
        }
        return {
            "model": pools[0].settings.name,
            "models": [pool.describe() for pool in pools],
            "router": router,
            "groups": self.fleet.describe_groups(),
            "caches": self.caches.describe(),
        }

    async def resize(self, count: int, model: str | None) -> str | None:
        """Scales a model to `count` groups. Returns the reason if it cannot."""
        try:
            async with self.fleet.lock:
                await self.fleet.scale(model, count)
        except StartupError as error:
            return str(error)
        return None

    async def drain(self, seconds: float) -> None:
        """Turn new requests away, and end those that are still running after that long."""
        deadline = time.monotonic() + seconds
        dispatchers = [pool.dispatcher for pool in self.fleet.pools]
        count = sum(len(dispatcher.requests) for dispatcher in dispatchers)
        log_event("drain", f"Draining: {count} sequences have {seconds:g} s to end.", sequences=count)
        self.draining = True
        for dispatcher in dispatchers:
            dispatcher.announce()
        await asyncio.sleep(0.2)
        while any(dispatcher.has_foreground for dispatcher in dispatchers) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        for dispatcher in dispatchers:
            dispatcher.fail_all(SHUTTING_DOWN)

    async def share(self, ingress: str, report: Any) -> list[Any]:
        """Keep one ingress's report, and return the others'."""
        now = time.monotonic()
        self.reports = {name: entry for name, entry in self.reports.items() if now - entry[0] < REPORT_SECONDS}
        self.reports[ingress] = now, report
        return [theirs for name, (_, theirs) in self.reports.items() if name != ingress]

    async def edit(self, key: str, method: str, target: list, *arguments: Any) -> Any:
        """Call the cache's editor in the group that holds a prefix. None if no group answers."""
        prefix = msgspec.convert(target, Prefix)
        pool = next((pool for pool in self.fleet.pools if pool.key == key), None)
        if not (pool and pool.dispatcher.replicas) or pool.is_updating or pool.training.asleep:
            return None
        replicas = pool.dispatcher.replicas
        named = prefix._replace(scope=in_epoch(prefix.scope, pool.training.epoch))
        try:
            if method == "retrieve" and len(replicas) > 1:
                held = await asyncio.gather(*(each.leader.edit.remote("measure", named) for each in replicas))
                lengths = [0 if isinstance(length, Refusal) else length for length in held]
                replicas = [replicas[lengths.index(max(lengths))]]
            return await choose(replicas, prefix).leader.edit.remote(method, named, *arguments)
        except RayActorError:
            return None

    async def train(self, key: str, method: str, *arguments: Any) -> Any:
        """Makes a trainer's call on one model."""
        try:
            return await self._training(self._serving(key)).call(method, *arguments)
        except Refusal as refusal:
            return refusal

    async def set_adapter(self, key: str, name: str, path: str | None, may_replace: bool) -> Refusal | None:
        """Loads an adapter onto one model, or with no path unloads it."""
        try:
            pool = self._serving(key)
            await (self.adapters.load(pool, name, path, may_replace) if path else self.adapters.unload(pool, name))
        except Refusal as refusal:
            return refusal
        return None

    def _serving(self, key: str) -> Pool:
        pool = next((pool for pool in self.fleet.pools if pool.key == key and pool.state == "serving"), None)
        if not pool:
            raise Refusal("The model is being replaced; try again once it has been.", "error")
        return pool

    async def _admit(self, pool: Pool, group: Supervisor, version: Version) -> bool:
        is_admitted = await admit(self.fleet, pool, group, version)
        if is_admitted and pool.settings.enable_lora:
            await self.adapters.equip(pool, group)
        return is_admitted

    def _training(self, pool: Pool) -> Training:
        if pool not in self.trainings:
            self.trainings[pool] = Training(pool, self.name, self._save_as_leader)
        return self.trainings[pool]

    async def _save_as_leader(self) -> None:
        async with self.fleet.lock:
            if not await self.still_leads():
                raise Refusal("The router is being replaced; try again shortly.", "error")
            await self.fleet.save()

    def _supervise(self, placement: Placement, pool: Pool) -> Supervisor:
        gate = functools.partial(self._admit, pool)
        is_new_pool = pool.version is None
        settings = placement.settings
        return Supervisor(placement, settings, self.name, pool.dispatcher, self.still_leads, gate, is_new_pool)

    async def _follow_change(self) -> None:
        change = await asyncio.to_thread(self.fleet.directory.change)
        if change and change.deployment == self.fleet.deployment and change.id != self.fleet.change.id:
            await self._begin_once_checked(change)
        else:
            await self.rollout.step()

    async def _begin_once_checked(self, change: Change) -> None:
        """Begins the change once a background check says which pools' files changed. It may read whole checkpoints."""
        if not self.checking or self.checking[0].id != change.id:
            self.checking = change, asyncio.create_task(outdated_pools(list(self.fleet.pools)))
        if (check := self.checking[1]).done():
            await self.rollout.begin(change, check.result())

    async def _follow_queues(self) -> None:
        for pool in self.fleet.pools:
            pool.end_vain_waits()
            if pool.settings.max_groups and pool.state == "serving" and not pool.dispatcher.is_paused:
                size = pool.wanted_size()
                await self.fleet.resize(pool, size, "requests wait" if size > pool.size else "it has had some to spare")

    async def _serve(self, connection: Connection) -> None:
        """Answers a connection's call. `stand_by` and `generate` last as long as the connection does."""
        call = await connection.receive(Call, self.settings.heartbeat_timeout)
        if call.method == "stand_by":
            return await self._serve_standby(connection, *call.arguments)
        await self.started.wait()
        if call.method == "generate":
            return await self._serve_ingress(connection, *call.arguments)
        result = await getattr(self, call.method)(*call.arguments)
        await connection.send(Answer(refusal=result.args) if isinstance(result, Refusal) else Answer(result))

    async def _serve_standby(self, connection: Connection, pid: int) -> None:
        async def beat() -> None:
            await connection.send(Answer())
            await asyncio.sleep(HEARTBEAT)

        async def notice_its_end() -> None:
            await connection.read(1)

        self.standbys.append(pid)
        try:
            await together(forever(beat), notice_its_end())
        finally:
            self.standbys.remove(pid)

    async def _serve_ingress(self, connection: Connection, key: str, identity: str, text: str) -> None:
        """Serves an ingress. If its connection breaks, its requests are aborted, and a live ingress resubmits them."""
        pool = self.fleet.find(key, identity, text)
        await connection.send(Answer(bool(pool)))
        if not pool:
            return
        dispatcher = pool.dispatcher
        inbox: Inbox = Mailbox()

        async def receive() -> None:
            commands = await connection.receive(Commands, self.settings.heartbeat_timeout)
            if not pool.accepts(text):
                raise ConnectionAbortedError
            dispatcher.handle(inbox, commands.unpack())

        async def send() -> None:
            outputs = await inbox.take(HEARTBEAT)
            await connection.send_batch(outputs, lambda part: pool.delivery(inbox, part, self.draining))
            if pool not in self.fleet.pools or not pool.accepts(text):
                raise ConnectionAbortedError

        pool.texts[inbox] = text
        dispatcher.inboxes.add(inbox)
        inbox.put()
        try:
            await together(forever(receive), forever(send))
        finally:
            del pool.texts[inbox]
            dispatcher.close(inbox)
