"""Runs tasks that outlive their requests: renews their leases, polls for cancels, and takes over from dead replicas."""

import asyncio
import contextlib
import functools
import json
import logging
import math
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from latentserve.cluster.errors import ApiError
from latentserve.cluster.observability.events import log_event
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.database import Store, through_outage
from latentserve.cluster.store.expiry import purge
from latentserve.cluster.store.group_commit import GroupCommit
from latentserve.cluster.store.health import UNAVAILABLE
from latentserve.cluster.store.journal import Entry
from latentserve.cluster.store.leases import HANDED_OVER
from latentserve.cluster.store.records import Records
from latentserve.cluster.store.retention import expire
from latentserve.workers.protocol.tasks import forever, spawn

TICK = 0.25  # Seconds until a task hears that another replica has cancelled it.
RENEWAL_SECONDS = 1.0
RETENTION_SECONDS = 60.0
PURGE_SECONDS = 2.0
MAX_TAKEOVERS = 3  # The work itself may be what kills its replicas.
LEASE_LOST = "lease_lost"
T = TypeVar("T")
# This ends the work of an overdue lease, or returns True to have a successor resumed that ends it.
Abandon = Callable[[Records, Any], bool | None]
Resume = Callable[["LeasedTask"], Awaitable[None]]  # Resumes from the task's checkpoints, or raises if it cannot.
log = logging.getLogger("ray.serve")


class LeasedTask:
    """The work on a run, a response or a batch. Its lease gives it `scope`: a thread, a conversation or its own ID."""

    def __init__(self, runner: "TaskRunner", kind: str, name: str, scope: str, tenant: str = "") -> None:
        self.runner = runner
        self.store = runner.store.of(tenant).patient
        self.kind = kind
        self.name = name
        self.scope = scope
        self.owner = secrets.token_hex(12)
        self.checkpoint_count = 0
        self.stopped = asyncio.Event()
        self.next_commit = asyncio.Event()  # Each commit sets this event and replaces it.
        self.cleanup = contextlib.ExitStack()  # The runner closes it when the task ends, or fails to start.

    def claim(self, records: Records, checkpoint: Json | None = None) -> None:
        """Takes the lease, and stores the first checkpoint. Only a task with a checkpoint is ever taken over."""
        records.leases.grant(self.scope, self.kind, self.name, self.owner, self.runner.lease_seconds)
        if checkpoint is not None:
            records.checkpoints.add([Entry(self.name, 0, json.dumps(checkpoint))])
            self.checkpoint_count = 1

    async def write(self, change: Callable[[Records], T]) -> T:
        """Commits a change, or raises if the lease is no longer this task's."""

        def fenced(records: Records) -> T:
            records.lock(self.scope)
            lease = records.leases.on(self.scope)
            if not lease or lease.owner != self.owner:
                raise self._lost()
            return change(records)

        result = await self.store.write(fenced)
        self._wake_readers()
        return result

    async def append(self, checkpoint: Json, events: list[Entry]) -> None:
        """Stores a checkpoint and its events like `write`, but in a transaction that other tasks share."""
        entry = Entry(self.name, self.checkpoint_count, json.dumps(checkpoint))
        if not await through_outage(lambda: self.runner.commits.append(self.owner, entry, events)):
            raise self._lost()
        self.checkpoint_count += 1
        self._wake_readers()

    async def load_checkpoints(self) -> list[Json]:
        def load(records: Records) -> list[Json]:
            return [json.loads(body) for body in records.checkpoints.read(self.name)]

        checkpoints = await self.store.read(load)
        self.checkpoint_count = len(checkpoints)
        return checkpoints

    async def leave(self, graceful: bool) -> None:
        """Make the lease overdue, once the store allows. The takeover is counted unless this is graceful."""
        self.runner.leaving[self.owner] = graceful
        if graceful:  # The replica may not last until the next tick.
            with contextlib.suppress(ApiError):
                await self.runner.vacate()

    def _wake_readers(self) -> None:
        self.next_commit.set()
        self.next_commit = asyncio.Event()

    def _lost(self) -> ApiError:
        return ApiError(f"The {self.kind} was deleted, or given up for lost here.", status=409, code=LEASE_LOST)


class TaskRunner:
    def __init__(
        self,
        store: Store,
        timeout: float,
        abandon: dict[str, Abandon],
        resume: dict[str, Resume] | None = None,
        can_generate: Callable[[], bool] = lambda: True,
    ) -> None:
        self.store = store
        self.lease_seconds = math.ceil(timeout) + 1
        self.abandon = abandon  # By the kind of task.
        self.resume = resume or {}
        self.can_generate = can_generate
        self.commits = GroupCommit(store)
        self.leased: dict[str, LeasedTask] = {}  # By owner.
        self.leaving: dict[str, bool] = {}  # For each owner that is leaving, whether it does so gracefully.
        self.spawned: set[asyncio.Task] = set()  # The event loop holds tasks only weakly.
        spawn(forever(self.commits.commit_next), self.spawned)
        spawn(repeat(self._stop_unwanted, TICK), self.spawned)
        spawn(repeat(self.vacate, TICK), self.spawned)
        spawn(repeat(self._renew, RENEWAL_SECONDS), self.spawned)
        spawn(repeat(self._sweep, RENEWAL_SECONDS), self.spawned)
        spawn(repeat(store.recover, RENEWAL_SECONDS), self.spawned)
        spawn(repeat(functools.partial(purge, store), PURGE_SECONDS), self.spawned)
        spawn(repeat(store.finish_erasing, PURGE_SECONDS), self.spawned)

    def keep_for(self, seconds: float) -> None:
        """From now on, delete what has not changed for that long."""
        spawn(repeat(functools.partial(expire, self.store, seconds), min(seconds, RETENTION_SECONDS)), self.spawned)

    async def start(self, task: LeasedTask, begin: Callable[[Records], T], go_on: Callable[[T], Awaitable[None]]) -> T:
        """Commits `begin`, which claims the lease, and then runs `go_on` even if the client disconnects."""

        async def commit() -> T:
            try:
                begun = await self.store.write(begin, task.store.tenant)
            except BaseException:
                task.cleanup.close()
                raise
            self.run(task, self._hold_lease(task, lambda: go_on(begun)))
            return begun

        return await asyncio.shield(spawn(commit(), self.spawned))

    def run(self, task: LeasedTask, work: Coroutine[Any, Any, None]) -> None:
        """Runs the work and then the task's cleanup. A task that stores nothing calls this in place of `start`."""
        spawn(work, self.spawned).add_done_callback(lambda _: task.cleanup.close())

    async def vacate(self) -> None:
        for owner, graceful in list(self.leaving.items()):
            await self.store.write(functools.partial(vacate, owner, graceful))
            self.leaving.pop(owner, None)

    async def _hold_lease(self, task: LeasedTask, work: Callable[[], Awaitable[None]]) -> None:
        self.leased[task.owner] = task
        try:
            await work()
        finally:
            del self.leased[task.owner]

    async def _stop_unwanted(self) -> None:
        if tasks := dict(self.leased):
            wanted = await self.store.read(lambda records: records.leases.wanted(list(tasks)))
            for owner in tasks.keys() - wanted:
                tasks[owner].stopped.set()

    async def _renew(self) -> None:
        if owners := list(self.leased):
            await self.store.write(lambda records: records.leases.renew(owners, self.lease_seconds))

    async def _sweep(self) -> None:
        for lease in await self.store.read(lambda records: records.leases.overdue()):
            if lease.owner in self.leased or lease.owner in self.leaving:
                continue  # The store was away, and the change to the lease is on its way.
            if lease.deadline and self.store.health.failed_within(self.lease_seconds):
                continue  # The same may hold for another replica. A lease that was given up has no deadline.
            tenant = await self.store.read(functools.partial(Records.tenant_of, name=lease.scope))
            task = LeasedTask(self, lease.kind, lease.id, lease.scope, tenant)
            if await self.store.write(functools.partial(self._take_or_abandon, task), tenant):
                self.run(task, self._hold_lease(task, functools.partial(self._resume, task)))

    def _take_or_abandon(self, task: LeasedTask, records: Records) -> bool:
        """Returns whether the task now holds the lease. The takeover count is on disk before any work resumes."""
        records.lock(task.scope)
        records.lock(task.name)
        lease = records.leases.on(task.scope, lock=True)
        if not (lease and lease.overdue and lease.id == task.name):
            return False
        takeovers = lease.takeovers + (lease.owner != HANDED_OVER)
        if takeovers > MAX_TAKEOVERS or not records.checkpoints.length(task.name):
            if not self._abandon(task, records):
                return False
            takeovers = 0
        elif lease.cancelled:
            task.stopped.set()  # Nothing awaits the event yet, so this thread may set it.
        elif not self.can_generate():
            return False
        records.leases.take_over(task.scope, task.owner, self.lease_seconds, takeovers)
        return True

    async def _resume(self, task: LeasedTask) -> None:
        log_event("takeover", f"Taking over the {task.kind} {task.name}.", logging.WARNING, id=task.name)
        try:
            await self.resume[task.kind](task)
        except Exception as error:
            if getattr(error, "code", None) == UNAVAILABLE:
                await task.leave(graceful=True)
                return
            log.warning("The %s %s cannot be resumed: %s", task.kind, task.name, error)
            with contextlib.suppress(ApiError):
                await task.write(functools.partial(self._abandon, task))

    def _abandon(self, task: LeasedTask, records: Records) -> bool:
        """Abandons the task's work. Returns whether the lease is kept, for a successor that ends the work."""
        if self.abandon[task.kind](records, records.leases.on(task.scope)):
            return True
        records.leases.release(task.scope)
        return False


def vacate(owner: str, graceful: bool, records: Records) -> None:
    records.leases.vacate(owner, graceful)


async def repeat(action: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await action()
        except ApiError:
            pass  # The store is down, and has logged that itself.
        except Exception:
            log.exception("Looking after the store failed.")
        await asyncio.sleep(seconds)
