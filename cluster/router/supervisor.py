"""Keeps one group alive: adopts or creates its ranks, watches them, and rebuilds the group."""

import asyncio
import dataclasses
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ray.exceptions import RayActorError, RayError

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.router.affinity import Prefixes
from latentserve.cluster.router.dispatch import Dispatcher
from latentserve.cluster.router.engine_client import EngineClient
from latentserve.cluster.router.placement import Placement
from latentserve.cluster.router.replicas import Replica
from latentserve.cluster.serve.fleet_record import Version
from latentserve.cluster.settings import Settings
from latentserve.workers.actor import PROFILING, Superseded, signature
from latentserve.workers.protocol.connection import Unreachable
from latentserve.workers.protocol.messages import HEARTBEAT, Load, RankStatus
from latentserve.workers.protocol.tasks import together
from latentserve.workers.protocol.text_files import TextFiles

FIRST_BACK_OFF = 0.5  # The delay after a failed start. A group that had loaded is rebuilt at once.
MAX_BACK_OFF = 30.0
IMPORT_SECONDS = 60.0  # Importing torch and CUDA can hold a rank's GIL for longer than a heartbeat.
FILE_CHECK_SECONDS = 5.0  # How often a held group looks whether its files have changed again.
SHOWN = ["rank", "pid", "node", "stage", "downloaded_bytes", "compiled", "loaded"]
HELD = (
    "A group has loaded other files than those that {name} is being served from, so it takes no requests. "
    "To serve the new files, put them on every node and run `latentserve serve` again; or put the old ones back."
)
log = logging.getLogger("ray.serve")


class GroupDown(Exception):
    """The message says which rank failed, and how."""


class Supervisor:
    def __init__(
        self,
        placement: Placement,
        settings: Settings,
        router: str,
        dispatcher: Dispatcher,
        still_leads: Callable[[], Awaitable[bool]],
        admit: Callable[["Supervisor", Version], Awaitable[bool]],
        needs_current_files: bool,
    ) -> None:
        """`admit` says whether the group may serve what it has loaded.

        With `needs_current_files`, it adopts no ranks whose files have changed since they loaded them.
        """
        self.placement = placement
        self.settings = settings
        self.router = router
        self.dispatcher = dispatcher
        self.still_leads = still_leads
        self.admit = admit
        self.needs_current_files = needs_current_files
        self.stage = "placing"  # Then loading; held, if it is not admitted; and after a failure, down.
        self.ranks: list[Any] = []
        self.start_failed = False  # Whether the latest start that ended was a failure.
        self.restarts = 0
        self.had_loaded = False  # Whether the group had loaded before some failure.
        self.error: str | None = None
        self.statuses: dict[int, RankStatus] = {}
        self.engine: EngineClient | None = None  # Set once every rank has loaded.
        self.progressed = time.monotonic()
        self.task = asyncio.create_task(self.keep_alive())
        self.task.add_done_callback(lambda _: placement.release_spares())

    @property
    def is_ready(self) -> bool:
        return bool(self.engine and self.engine.ready)

    @property
    def has_served(self) -> bool:
        """Whether the group has ever been ready under this router."""
        return self.had_loaded or self.is_ready

    @property
    def is_held(self) -> bool:
        return self.stage == "held"

    @property
    def may_serve(self) -> bool:
        """Whether the group has its pool's version, or is loading what might be that version."""
        return not (self.is_held or self.start_failed or self.placement.has_no_room)

    @property
    def is_profiling(self) -> bool:
        return any(status.stage == PROFILING for status in self.statuses.values())

    @property
    def patience(self) -> float:
        """How long a rank may be silent while a library holds its GIL, as in an import from a slow disk."""
        return self.settings.heartbeat_timeout + max(IMPORT_SECONDS, self.settings.stall_timeout)

    async def is_outdated(self) -> bool:
        """Whether any rank's files have changed since it loaded them."""
        return await self._any_outdated(self.ranks)

    async def text_files(self) -> TextFiles:
        return await call(0, self.ranks[0].text_files.remote())

    async def let_go(self) -> None:
        """Hand the requests to other groups, and leave the ranks as they are."""
        if self.engine:
            self.engine.blameless = True
        self.task.cancel()
        await asyncio.wait([self.task])

    async def keep_alive(self) -> None:
        """Serves the group and rebuilds it after each failure, until another router takes over."""
        back_off = 0.0
        adopting = True
        while True:
            try:
                ranks = await self._adopt() if adopting else []
                await self._serve(ranks or await self._create())
            except Superseded:
                return
            except Exception as error:
                if not await self.still_leads():
                    return
                had_loaded = bool(self.engine)
                self.had_loaded |= had_loaded
                self.start_failed = not had_loaded
                await self._tear_down(error)
            adopting = False
            back_off = 0 if had_loaded else min(MAX_BACK_OFF, max(FIRST_BACK_OFF, 2 * back_off))
            await asyncio.sleep(back_off)

    def describe(self) -> dict[str, Any]:
        ranks = [status for _, status in sorted(self.statuses.items())]
        facts = ranks[0].facts if ranks else None
        ready = self.is_ready
        return {
            "state": "ready" if ready else self.stage,
            "restarts": self.restarts,
            "error": None if ready else self.error,
            "kernels": facts and facts.kernels,
            "operations": [dataclasses.asdict(choice) for choice in facts.operations] if facts else [],
            "dtype": facts and facts.dtype,
            "speculate": facts and facts.speculate,
            "stages": facts.stages if facts else [],
            "advice": facts and facts.advice,
            "max_num_seqs": facts and facts.sequences,
            "cache_tokens_total": facts.cache_tokens if facts else 0,
            "collectives": ranks[0].collectives if ranks else None,
            "all_reduce_ms": ranks[0].all_reduce_ms if ranks else None,
            **dataclasses.asdict(self.engine.load if self.engine else Load()),
            "ranks": [{name: getattr(status, name) for name in SHOWN} for status in ranks],
        }

    async def _adopt(self) -> list[Any]:
        """Returns the group's existing ranks, if all are there and have this release and these settings."""
        ranks = await asyncio.to_thread(self.placement.find)
        may_be_starting = self.needs_current_files  # No group of its pool has loaded yet.
        timeout = self.patience if may_be_starting else self.settings.heartbeat_timeout + IMPORT_SECONDS
        try:
            async with asyncio.timeout(timeout):
                signatures = await self._claim(ranks)
        except (RayError, TimeoutError, TypeError):  # TypeError is Ray's for a class that this release cannot load.
            return []
        if any(each != signature(self.settings.options) for each in signatures):
            return []
        return [] if self.needs_current_files and await self._any_outdated(ranks) else ranks

    async def _any_outdated(self, ranks: list[Any]) -> bool:
        """Whether any rank's files have changed. A rank that dies does not count, as it is rebuilt from new files."""
        try:
            async with asyncio.timeout(self.settings.stall_timeout):
                return True in await asyncio.gather(
                    *(rank.is_outdated.remote() for rank in ranks), return_exceptions=True
                )
        except TimeoutError:
            return True

    async def _create(self) -> list[Any]:
        if not await self.still_leads():  # The actors' names now belong to the successor.
            raise Superseded
        self.stage = "placing"
        ranks = await self.placement.create(self.restarts)
        self.stage = "loading"
        async with asyncio.timeout(self.patience):
            await self._claim(ranks)
        return ranks

    async def _claim(self, ranks: list[Any]) -> list[bytes | None]:
        return await asyncio.gather(*(rank.claim.remote(self.router) for rank in ranks))

    async def _serve(self, ranks: list[Any]) -> None:
        """Watches the ranks and serves requests until the group fails, and then raises."""
        self.ranks = ranks
        self.stage = "loading"
        self.progressed = time.monotonic()
        loaded = asyncio.Event()
        watches = [self._watch(number, rank, loaded) for number, rank in enumerate(ranks)]
        await together(*watches, self._feed(ranks[0], loaded))

    async def _watch(self, number: int, rank: Any, loaded: asyncio.Event) -> None:
        while True:
            timeout = self.settings.heartbeat_timeout if loaded.is_set() and not self.is_profiling else self.patience
            status = await call(number, rank.watch.remote(self.router), timeout)
            if status != self.statuses.get(number) or loaded.is_set():
                self.progressed = time.monotonic()
            self.statuses[number] = status
            self.restarts = status.restarts
            if status.error:
                raise GroupDown(status.error)
            self._check_progress()
            if sum(bool(each.facts) for each in self.statuses.values()) == len(self.placement.rank_names):
                loaded.set()

    def _check_progress(self) -> None:
        limit = self.settings.stall_timeout
        if time.monotonic() - self.progressed > limit:
            stages = ", ".join(sorted({each.stage for each in self.statuses.values()}))
            raise GroupDown(f"No rank has made progress for {limit:g} s while {stages} (--stall-timeout).")

    async def _feed(self, leader: Any, loaded: asyncio.Event) -> None:
        await loaded.wait()
        facts = self.statuses[0].facts
        assert facts
        version = Version(facts.weights, facts.text)
        if not await self.admit(self, version):
            await self._hold(version)
        self.start_failed = False
        await self.placement.keep_spares()
        prefixes = Prefixes(facts.cache_tokens)
        incarnation = f"{self.statuses[0].node_id}/{self.statuses[0].pid}/{self.restarts}"
        replica = Replica(
            facts.longest, facts.sequences, prefixes, leader, self.placement.name, len(self.ranks), incarnation
        )
        address = await call(0, leader.listen.remote(self.router))
        self.engine = EngineClient(self.dispatcher, replica, address, self.settings.heartbeat_timeout)
        self.error = None
        if self.restarts:
            log_event("restart", f"{self.placement.name} is back.", **self._log_fields())
        while True:
            try:
                await self.engine.run()
            except Unreachable:
                if not self.is_profiling:
                    raise

    async def _hold(self, version: Version) -> None:
        """Holds the group with its weights loaded, to take over at once when the old version's last group dies."""
        self.stage = "held"
        self.error = HELD.format(name=self.settings.name)
        log_event("rollout", f"{self.placement.name} is held. {self.error}", logging.ERROR, **self._log_fields())
        outdated = asyncio.create_task(self._wait_until_outdated())
        try:
            while not await self.admit(self, version):
                await asyncio.sleep(HEARTBEAT)
                if outdated.done():
                    raise GroupDown("The model's files have changed again.")
        finally:
            outdated.cancel()
        self.stage = "loading"

    async def _wait_until_outdated(self) -> None:
        while not await self.is_outdated():
            await asyncio.sleep(FILE_CHECK_SECONDS)

    async def _tear_down(self, error: Exception) -> None:
        self.error = str(error) if isinstance(error, GroupDown | ConnectionError) else repr(error)
        if self.restarts or self.engine:  # The launcher reports a first start's failure.
            message = f"{self.placement.name} is down and will be rebuilt. {self.error}"
            log_event("restart", message, logging.ERROR, **self._log_fields())
        self.stage = "down"
        self.ranks = []
        self.statuses = {}
        self.engine = None
        self.restarts += 1
        try:
            await asyncio.to_thread(self.placement.remove)
        except Exception as failure:  # Creating the group removes what is left of it first.
            log.warning("%s could not be removed (%r).", self.placement.name, failure)

    def _log_fields(self) -> dict[str, Any]:
        return {"model": self.settings.name, "group": self.placement.name, "restarts": self.restarts}


async def call(rank: int, reply: Awaitable[Any], timeout: float | None = None) -> Any:
    """Awaits a rank's reply. The timeout is counted in short waits, so a suspended router blames no rank on waking."""
    answer = asyncio.ensure_future(reply)
    try:
        if timeout and not await ends_within(answer, timeout):
            raise GroupDown(f"Rank {rank} has not answered for {timeout:g} s.")
        return await answer
    except RayActorError as error:
        raise GroupDown(f"Rank {rank} died.") from error
    finally:
        answer.cancel()


async def ends_within(future: asyncio.Future, seconds: float) -> bool:
    for _ in range(math.ceil(2 * seconds)):
        done, _ = await asyncio.wait([future], timeout=0.5)
        if done:
            return True
    return False
