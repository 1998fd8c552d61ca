"""A rank as a Ray actor: the engine runs in a thread, and the router talks to it through these methods.

The router imports this file, so torch is imported only where it is used.
"""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec
import psutil
import ray
from ray.exceptions import RayError

from latentserve.workers.cache_actor import cache_on
from latentserve.workers.executor.cgroups import usable_cores
from latentserve.workers.executor.tenancy import take_over
from latentserve.workers.profiler import Profiler
from latentserve.workers.protocol.connection import Listener
from latentserve.workers.protocol.heap import trim_memory
from latentserve.workers.protocol.imports import importing
from latentserve.workers.protocol.logs import FORMAT_VARIABLE, LEVEL_VARIABLE, start_logging
from latentserve.workers.protocol.messages import (
    HEARTBEAT,
    VERSION,
    Address,
    RankStatus,
    Refusal,
)
from latentserve.workers.protocol.session import RouterSession
from latentserve.workers.protocol.startup import STACK_BYTES, Options, StartupError
from latentserve.workers.protocol.tasks import Mailbox
from latentserve.workers.protocol.text_files import TextFiles
from latentserve.workers.tiers.client import ClusterCache
from latentserve.workers.tiers.disk import make_folder

PROFILING = "profiling"  # A stage. torch may hold the GIL for minutes while it collects a profile.
CACHE_SECONDS = 2.0  # How long a start waits for each answer of the node's cache.
log = logging.getLogger(__name__)


class Superseded(Exception):
    """A newer router has claimed this rank."""


class RankActor:
    def __init__(self, name: str, rank: int, restarts: int, options: Options, lease: float) -> None:
        start_logging(name, os.environ.get(LEVEL_VARIABLE, "info"), os.environ.get(FORMAT_VARIABLE, "text"))
        threading.stack_size(STACK_BYTES)
        self.name = name
        self.options = options
        self.lease = lease
        node_id = ray.get_runtime_context().get_node_id()
        self.status = RankStatus(rank, os.getpid(), ray.util.get_node_ip_address(), restarts, node_id=node_id)
        self.caches = ClusterCache(node_id)
        self.router: str | None = None
        self.silence = 0.0  # Seconds since the last call that renewed the lease.
        self.started = False
        self.downloaded = 0
        self.store_address: Future[tuple[str, int]] = Future()
        self.updating = threading.Lock()
        self.loaded: Any = None  # The `Rank`.
        self.engine: Any = None
        self.editor: Any = None
        self.profiler = Profiler()
        self.listener: Listener | None = None
        self.session = RouterSession(lambda commands: self.engine.inbox.put(commands))
        self.changes: Mailbox[None] = Mailbox()
        threading.Thread(target=self._expire, daemon=True).start()

    def __repr__(self) -> str:
        return self.name

    async def claim(self, router: str) -> bytes | None:
        """Serve this router alone from now on. Returns the rank's signature, if it was ever started."""
        self.router = router
        self.silence = 0
        if self.listener:
            self.listener.close()
        self.changes = Mailbox()  # The last router may still be waiting on the old one.
        self.changes.put()
        return signature(self.options) if self.started else None

    async def start(self, leader: Any, groups: int) -> None:
        """Load the model and serve, with or without a router. `leader` is rank 0; `groups` counts the node's groups."""
        if self.started:  # Ray repeats a call whose connection was reset.
            return
        self.loop = asyncio.get_running_loop()
        self.started = True
        threading.Thread(target=self._run, args=(leader, groups), name="engine", daemon=True).start()

    async def rendezvous(self) -> tuple[str, int]:
        """Return the address of rank 0's TCPStore, once it is open."""
        return await asyncio.wrap_future(self.store_address)

    async def watch(self, router: str) -> RankStatus:
        """Return the rank's status at its next change, or at the next heartbeat."""
        self._admit(router)
        await self.changes.take(HEARTBEAT)
        began = self.engine and self.engine.turn_began
        limit = self.options.step_timeout
        # A collective in a CUDA graph has no timeout of its own.
        if began and time.monotonic() - began > limit and not self.status.error and self.status.stage != PROFILING:
            self._update(error=f"A step has taken over {limit:g} s (--step-timeout).")
        return await self.report_status()

    async def report_status(self) -> RankStatus:
        """Return the status and renew the lease. The CLI calls this too, to keep its ranks alive while Serve starts."""
        self.silence = 0
        if self.status.stage in ("downloading", "loading"):
            from latentserve.workers.checkpoint.locate import downloaded_bytes

            self.downloaded = downloaded_bytes(self.options.model)
            if draft_model := self.options.draft_model:
                self.downloaded += downloaded_bytes(draft_model)
        return dataclasses.replace(self.status, downloaded_bytes=self.downloaded)

    async def listen(self, router: str) -> Address:
        """Open the port on which rank 0 takes `Commands` and sends a `Report` for each step, or for several at once."""
        self._admit(router)
        if self.listener:
            self.listener.close()
        self.listener = Listener(self.session.serve)
        return await self.listener.open(self.status.node)

    async def use_caches(self, addresses: dict[str, Address]) -> None:
        """Tell rank 0 where each node's cache listens."""
        self.caches.use(addresses)

    async def text_files(self) -> TextFiles:
        """Return the text files that rank 0 read while it loaded the model."""
        return self.loaded.text_files

    async def is_outdated(self) -> bool:
        """Whether a new start would load other files than this rank has. False while it is still loading."""
        inventories = self.loaded.inventories if self.loaded else []
        outdated = asyncio.ensure_future(asyncio.to_thread(any, (each.is_outdated() for each in inventories)))
        while not outdated.done():  # Reading a large checkpoint may take longer than the lease.
            self.silence = 0
            await asyncio.wait([outdated], timeout=HEARTBEAT)
        return outdated.result()

    async def edit(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `Editor`. A refusal is returned, since Ray would log one that was raised."""
        if self.loaded.trainer and not self.loaded.trainer.updater.can_serve:
            return Refusal("The group is asleep or awaits its weights; try again.", "error")
        try:
            return await asyncio.to_thread(getattr(self.editor, method), *arguments)
        except Refusal as refusal:
            return refusal
        except Exception as error:
            log.exception("A call on the cache failed.")
            return Refusal(f"The cache could not do that ({type(error).__name__}); try again.", "error")

    async def train(self, router: str, method: str, *arguments: Any) -> Any:
        """Have every rank call a method of its `Updater`. Only rank 0 takes this, and it returns any refusal."""
        self._admit(router)
        try:
            return await asyncio.to_thread(self.loaded.trainer.call, method, *arguments)
        except Refusal as refusal:
            return refusal

    async def manage_adapters(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `AdapterLoader`."""
        return await asyncio.to_thread(getattr(self.loaded.adapter_loader, method), *arguments)

    async def start_profile(self, folder: str, options: dict[str, bool]) -> bool:
        """Start the profiler. Return False if this rank is still loading."""
        if not self.status.facts:
            return False
        await asyncio.to_thread(self.profiler.start, folder, self.name.replace("/", "_"), **options)
        self._update(stage=PROFILING)
        return True

    async def stop_profile(self) -> str | None:
        """Stop the profiler, and return the path of its trace."""
        if self.status.stage != PROFILING:
            return None
        await asyncio.sleep(HEARTBEAT / 10)  # The router must hear of the stage before the rank falls silent.
        try:
            return await asyncio.to_thread(self.profiler.stop)
        finally:
            self._update(stage=PROFILING if self.profiler.running else "ready")

    def _admit(self, router: str) -> None:
        if router != self.router:
            raise Superseded
        self.silence = 0

    def _run(self, leader: Any, groups: int) -> None:
        try:
            use_interface_of(self.status.node)
            if self.options.on_cpu_kernels:  # torch's threads then only load, and would spin on cores that Serve needs.
                os.environ.setdefault("OMP_WAIT_POLICY", "passive")
            options, status = self.options, self.status
            cache_status, cache_address = self._call_cache() if options.has_tiers else (None, None)
            with importing():
                from latentserve.workers.rank import Rank, RankContext

            context = RankContext(
                self._meet(leader),
                status.rank,
                options.ranks,
                status.node,
                f"cuda:{own_gpu()}" if options.device == "cuda" else options.device,
                cores(),
                options.step_timeout,
                groups,
                page_store=self.caches if options.has_tiers else None,
                host_cache_held=cache.held_bytes if (cache := answer_of(cache_status)) else 0,
            )
            self.tenancy = take_over(f"{status.node_id} {ray.get_gpu_ids() or self.name}")
            rank = Rank.load(context, options, self._update)
            self.loaded, self.engine, self.editor = rank, rank.engine, rank.editor
            if address := answer_of(cache_address):
                self.caches.start_with(address)
            trim_memory()  # Frees what loading took.
            self._update(stage="ready", facts=rank.facts)
            rank.serve(functools.partial(self.session.report, self.loop))
        except StartupError as error:
            self._update(error=str(error))
        except Exception as error:
            log.exception("%s stopped.", self.name)
            self._update(error=f"{type(error).__name__}: {' '.join(str(error).split())}")

    def _call_cache(self) -> tuple[Any, Any]:
        """Start the node's cache, which then comes up while torch is imported. Ask for its status and its address."""
        options = self.options
        if options.spill_dir and not self.status.rank:
            make_folder(Path(options.spill_dir).expanduser())
        cache = cache_on(self.status.node_id, self.name.rsplit("/", 2)[0], options.host_cache_gb, self.lease)
        return cache.report_status.remote(), cache.listen.remote(options.spill_dir, options.spill_gb)

    def _meet(self, leader: Any) -> Any:
        """Return the TCPStore of the group's rendezvous, which rank 0 opens."""
        from latentserve.workers.distributed.sockets import join_store, open_store

        if self.status.rank:
            return join_store(*leader.rendezvous.remote().future().result())
        store = open_store(self.status.node)
        self.store_address.set_result((self.status.node, store.port))
        return store

    def _update(self, **changes: Any) -> None:
        with self.updating:
            self.status = dataclasses.replace(self.status, **changes)
        self.loop.call_soon_threadsafe(lambda: self.changes.put())

    def _expire(self) -> None:
        """Remove the group when its lease runs out. Ranks are detached, so they would outlive a vanished app."""
        group = ray.util.get_placement_group(self.name.rpartition("/")[0])
        while self.silence < self.lease:  # Short waits are counted, so that a pause of this process is left out.
            time.sleep(HEARTBEAT / 2)
            self.silence += HEARTBEAT / 2
        log.warning("No router has claimed %s for %g s; its group is leaving.", self.name, self.lease)
        ray.util.remove_placement_group(group)


def answer_of(call: Any) -> Any:
    """Return the cache's answer, or None. A rank starts without it, and the router replaces a cache that has failed."""
    with contextlib.suppress(RayError):
        return call and ray.get(call, timeout=CACHE_SECONDS)


def signature(options: Options) -> bytes:
    """Encode the version and the options, on which a router and a rank must agree."""
    return msgspec.msgpack.encode([VERSION, dataclasses.replace(options, hf_token=None)])


def own_gpu() -> int:
    """Return this rank's GPU index in this process. Ray names the GPU as CUDA_VISIBLE_DEVICES does, if that is set."""
    [name] = map(str, ray.get_gpu_ids())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(name) if visible is None else visible.split(",").index(name)


def cores() -> int:
    """Return the count of CPUs that Ray found on this node, capped by this process's own limits."""
    node = ray.get_runtime_context().get_node_id()
    counted = next(entry["Resources"].get("CPU", 1) for entry in ray.nodes() if entry["NodeID"] == node)
    return max(1, min(int(counted), usable_cores()))


def use_interface_of(address: str) -> None:
    """Make collectives use Ray's network. By default they may pick a Docker bridge, or the host name's interface."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
