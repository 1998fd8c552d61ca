"""Keeps a cache alive on each node that has ranks, and tells every group where the caches are."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from typing import Any

import ray
from ray.exceptions import RayError

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.router.fleet import Fleet
from latentserve.cluster.router.supervisor import Supervisor, ends_within
from latentserve.cluster.settings import Settings
from latentserve.workers.cache_actor import CacheStatus, cache_name, cache_names, cache_on, remove_cache
from latentserve.workers.protocol.messages import HEARTBEAT, Address
from latentserve.workers.protocol.tasks import spawn

TICK_SECONDS = 0.2
START_SECONDS = 60.0
# How long a cache stays once its node has no rank. Ray's autoscaler cannot remove the node until it has gone.
LINGER_SECONDS = 30.0
Spill = tuple[str | None, float]  # --spill-dir and --spill-gb.
log = logging.getLogger("ray.serve")


@dataclasses.dataclass
class Node:
    needed_at: float
    status: CacheStatus | None = None  # Set while its cache answers.
    addresses: dict[Spill, Address] = dataclasses.field(default_factory=dict)


class Caches:
    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self.fleet = fleet
        self.settings = settings
        self.nodes: dict[str, Node] = {}  # By Ray's ID.
        self.told: dict[Any, dict[str, Address]] = {}  # What each rank 0 has been told, or is being told.
        self.telling: set[Any] = set()
        self.tasks: set[asyncio.Task[Any]] = set()

    async def tend(self) -> None:
        """Runs for as long as this router leads. Cancelling it leaves the caches to the next one."""
        own_node = ray.get_runtime_context().get_node_id()
        try:
            await self._adopt()
            while True:
                for node in {status.node_id for group in self._groups for status in group.statuses.values()}:
                    self._need(node)
                if own_node in self.nodes:  # This node stays in any case, so its cache outlasts a scaling to zero.
                    self._need(own_node)
                self._tell_groups()
                await asyncio.sleep(TICK_SECONDS)
        finally:
            for task in self.tasks:
                task.cancel()

    def describe(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(node.status) for node in self.nodes.values() if node.status]

    def remove(self) -> None:
        for name in cache_names(self.fleet.app):
            remove_cache(name)

    @property
    def _groups(self) -> list[Supervisor]:
        return [group for group in self.fleet.groups if group.ranks and group.settings.options.has_tiers]

    def _name(self, node: str) -> str:
        return cache_name(self.fleet.app, node, self.settings.host_cache_gb)

    async def _adopt(self) -> None:
        for name in await asyncio.to_thread(cache_names, self.fleet.app):
            node = name.rpartition("/")[2]
            if name == self._name(node) and any(model.options.has_tiers for model in self.settings.served):
                self._need(node)
            else:
                await asyncio.to_thread(remove_cache, name)

    def _need(self, node: str) -> None:
        if node not in self.nodes:
            self.nodes[node] = Node(0)
            spawn(self._keep_alive(node), self.tasks)
        self.nodes[node].needed_at = time.monotonic()

    async def _keep_alive(self, name: str) -> None:
        node = self.nodes[name]
        try:
            while is_needed(node):
                try:
                    arguments = name, self.fleet.app, self.settings.host_cache_gb, self.settings.lease
                    await self._watch(node, await asyncio.to_thread(cache_on, *arguments))
                except (RayError, TimeoutError) as error:
                    if node.status:
                        fault = "does not answer" if isinstance(error, TimeoutError) else "died"
                        message = f"The cache on {node.status.node} {fault}, and what it had in memory is lost."
                        log_event("restart", message, logging.WARNING, node=node.status.node)
                    else:  # Its node may be gone.
                        await asyncio.sleep(HEARTBEAT)
                node.status, node.addresses = None, {}
                await asyncio.to_thread(remove_cache, self._name(name))
        finally:
            del self.nodes[name]

    async def _watch(self, node: Node, cache: Any) -> None:
        opening: dict[Spill, asyncio.Future[Address]] = {}  # A stuck disk must not pass for a dead cache.
        try:
            while is_needed(node):
                timeout = self.settings.heartbeat_timeout if node.status else START_SECONDS
                node.status = await within(cache.report_status.remote(), timeout)
                for spill in {spill_of(group) for group in self._groups} - opening.keys():
                    opening[spill] = asyncio.ensure_future(cache.listen.remote(*spill))
                if pending := [address for address in opening.values() if not address.done()]:
                    await asyncio.wait(pending, timeout=HEARTBEAT)
                node.addresses = {spill: address.result() for spill, address in opening.items() if address.done()}
                await asyncio.sleep(HEARTBEAT)
        finally:
            for address in opening.values():
                address.cancel()

    def _tell_groups(self) -> None:
        leaders = {group.ranks[0]: spill_of(group) for group in self._groups}
        self.told = {leader: addresses for leader, addresses in self.told.items() if leader in leaders}
        for leader, spill in leaders.items():
            addresses = {name: node.addresses[spill] for name, node in self.nodes.items() if spill in node.addresses}
            if addresses and addresses != self.told.get(leader) and leader not in self.telling:
                self.told[leader] = addresses
                self.telling.add(leader)
                spawn(self._tell(leader, addresses), self.tasks)

    async def _tell(self, leader: Any, addresses: dict[str, Address]) -> None:
        with contextlib.suppress(RayError):  # The group's supervisor sees to a dead rank.
            await leader.use_caches.remote(addresses)
        self.telling.remove(leader)


def spill_of(group: Supervisor) -> Spill:
    return group.settings.spill_dir, group.settings.spill_gb


def is_needed(node: Node) -> bool:
    return time.monotonic() - node.needed_at < LINGER_SECONDS


async def within(reply: Any, seconds: float) -> Any:
    answer = asyncio.ensure_future(reply)
    try:
        if not await ends_within(answer, seconds):
            raise TimeoutError
        return answer.result()
    finally:
        answer.cancel()
