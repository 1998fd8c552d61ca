"""A node's cache as a Ray actor. It is detached, so it outlives ranks and routers. It never imports torch."""

import asyncio
import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from latentserve.workers.executor.cgroups import free_host_memory, total_host_memory
from latentserve.workers.planning.host_cache import host_cache_size
from latentserve.workers.protocol.heap import release_free_memory
from latentserve.workers.protocol.logs import FORMAT_VARIABLE, LEVEL_VARIABLE, start_logging
from latentserve.workers.protocol.messages import HEARTBEAT, VERSION, Address
from latentserve.workers.protocol.startup import StartupError
from latentserve.workers.tiers.disk import DiskTier
from latentserve.workers.tiers.host import HostTier
from latentserve.workers.tiers.node_cache import NodeCache
from latentserve.workers.tiers.server import CacheServer

TICK_SECONDS = HEARTBEAT / 2
log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class CacheStatus:
    node: str
    pid: int
    held_bytes: int
    size_bytes: int


class CacheActor:
    def __init__(self, gigabytes: float | None, lease: float) -> None:
        self.node = ray.util.get_node_ip_address()
        start_logging(repr(self), os.environ.get(LEVEL_VARIABLE, "info"), os.environ.get(FORMAT_VARIABLE, "text"))
        self.gigabytes = gigabytes
        self.lease = lease
        self.silence = 0.0  # Seconds since the last call that renewed the lease.
        self.total = total_host_memory()
        self.host = HostTier(self._size(held=0))
        self.servers: dict[tuple[str | None, float], asyncio.Future[CacheServer]] = {}  # By --spill-dir and its size.
        self.tending = asyncio.create_task(self._tend())

    def __repr__(self) -> str:
        return "cache"

    async def listen(self, spill_dir: str | None, spill_gb: float) -> Address:
        """Return the address of this node's memory over that folder. Models may have different folders."""
        spill = spill_dir, spill_gb
        if spill not in self.servers:
            self.servers[spill] = asyncio.ensure_future(asyncio.to_thread(self._open, *spill))
        return (await asyncio.shield(self.servers[spill])).address

    async def report_status(self) -> CacheStatus:
        """Return the status, and renew the lease."""
        self.silence = 0
        return CacheStatus(self.node, os.getpid(), self.host.held, self.host.size)

    def _size(self, held: int) -> int:
        """The default size gives way to mapped files too, such as Engram tables and experts."""
        free = free_host_memory(keep_mapped=self.gigabytes is None)
        return host_cache_size(self.gigabytes, self.total, free + held)

    def _open(self, spill_dir: str | None, spill_gb: float) -> CacheServer:
        disk = None
        try:
            disk = DiskTier(Path(spill_dir).expanduser(), int(spill_gb * 1e9)) if spill_dir else None
        except StartupError as error:
            log.warning("%s has no disk tier. %s", self.node, error)
        return CacheServer(NodeCache(self.host, disk), self.node)

    async def _tend(self) -> None:
        """Follow the node's free memory until the lease runs out, as it does when the app has vanished."""
        trimmed_at = 0
        while self.silence < self.lease:  # Short waits are counted, so that a pause of this process is left out.
            await asyncio.sleep(TICK_SECONDS)
            self.silence += TICK_SECONDS
            if self.host.held or not self.host.size:
                self.host.resize(self._size(self.host.held))
            if self.host.freed != trimmed_at:
                trimmed_at = self.host.freed
                release_free_memory()
        ray.kill(ray.get_runtime_context().current_actor)


def cache_name(app: str, node: str, gigabytes: float | None) -> str:
    """A cache of another release or size has another name, so it is never taken for this one."""
    return f"{app}/cache/{VERSION}-{gigabytes}/{node}"


def cache_on(node: str, app: str, gigabytes: float | None, lease: float) -> Any:
    """Return the node's cache, and start it if there is none. Ranks and the router may all call this at once."""
    actor = ray.remote(CacheActor).options(
        name=cache_name(app, node, gigabytes),
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        max_task_retries=-1,  # Without it, a reset of Ray's own connection would pass for the cache's death.
        enable_task_events=False,  # There is a call for every heartbeat.
    )
    return actor.remote(gigabytes, lease)


def cache_names(app: str) -> list[str]:
    return [str(name) for name in ray.util.list_named_actors() if str(name).startswith(f"{app}/cache/")]


def remove_cache(name: str) -> None:
    with contextlib.suppress(ValueError):
        ray.kill(ray.get_actor(name))
