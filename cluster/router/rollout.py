"""Rolls the fleet over to other models or settings, one group at a time.

Each step reads the fleet's current state and makes at most one move, so a new router or a newer change can continue.
"""

import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Iterable

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.router.fleet import Fleet
from latentserve.cluster.router.pool import Pool
from latentserve.cluster.serve.fleet_record import Change, ChangeState, PoolRecord, pools_for, settings_key
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.messages import OTHER_MODEL

RELEASE_SECONDS = 3.0  # Time for a removed group's resources to reach the group that waits for them.
QUIET_SECONDS = 1.0  # A pool seems idle for a moment when an ingress dials again.


class Rollout:
    def __init__(self, fleet: Fleet, clock: Callable[[], float] = time.monotonic) -> None:
        self.fleet = fleet
        self.clock = clock
        self.moved_at = clock()  # The time of the last move, or when a group was last seen starting.
        self.busy_at = clock()  # When a closed pool last had work, or an ingress that might bring some.

    @property
    def incoming(self) -> list[Pool]:
        return [pool for pool in self.fleet.pools if pool.state == "incoming"]

    @property
    def leaving(self) -> list[Pool]:
        return [pool for pool in self.fleet.pools if not pool.is_wanted]

    async def begin(self, change: Change, outdated: Collection[str] = ()) -> None:
        """Begins a change. Pools in `outdated` are replaced even with the same settings, since their files changed."""
        fleet = self.fleet
        fallback = fleet.change.fallback or tuple(pool.record for pool in fleet.pools)
        fleet.change = ChangeState(change.id, fallback)
        current = {settings_key(pool.key): pool.key for pool in reversed(fleet.pools) if pool.key not in outdated}
        records = pools_for(change.models)
        keys = [current.get(record.key, f"{record.key}+{change.id}") for record in records]
        for pool in fleet.pools:
            if pool.key in keys and not pool.groups:
                pool.version = None  # Its next group loads whatever files there are by then.
        await self._aim_at(dataclasses.replace(record, key=key) for record, key in zip(records, keys, strict=True))

    async def step(self) -> None:
        if not self.fleet.change.fallback:
            return
        if not self.fleet.change.error and (error := next(filter(None, map(self._failure, self.incoming)), None)):
            await self._go_back(error)
        elif closed := [pool for pool in self.leaving if pool.state == "closed"]:
            await self._drop_when_idle(closed[0])
        elif not all(pool.dispatcher.inboxes for pool in self.incoming):
            return  # No request can reach a new pool until an ingress has loaded its tokenizer.
        elif useless := [pool for pool in self.leaving if is_starting(pool) or not pool.groups]:
            await self._retire_group(useless[0])
        elif starting := [pool for pool in self.incoming if is_loading(pool)]:
            await self._make_room(starting[0])
        else:
            await self._replace_next()

    async def _aim_at(self, records: Iterable[PoolRecord]) -> None:
        fleet = self.fleet
        old = {pool.key: pool for pool in fleet.pools}
        wanted = []
        for record in records:
            size = self._size_for(record.settings)
            pool = old.pop(record.key, None) or Pool(dataclasses.replace(record, state="incoming"))
            pool.settings = record.settings
            pool.is_default = record.is_default
            pool.state = "serving" if pool.state == "serving" else "incoming"
            pool.size = size
            wanted.append(pool)
        for pool in old.values():
            pool.state = "closed" if pool.state == "closed" else "leaving"
        fleet.pools = wanted + list(old.values())
        for pool in wanted:
            if pool.state == "serving" or pool.has_surplus:
                await fleet.resize(pool, pool.size, "its settings have changed")
        await self._moved()

    def _size_for(self, settings: Settings) -> int:
        """Returns a new pool's size. An autoscaled model keeps its current size, within its new range."""
        fewest, most = settings.group_range
        sizes = [pool.size for pool in self.fleet.pools if set(pool.settings.names) & set(settings.names)]
        return min(most, max(fewest, max(sizes, default=settings.first_groups)))

    def _failure(self, pool: Pool) -> str | None:
        limit = pool.settings.stall_timeout
        if self.clock() - self.moved_at > limit:
            if is_stuck(pool):
                return f"The cluster has had no room for a group for {limit:g} s (--stall-timeout)."
            if not pool.dispatcher.inboxes:
                return f"No ingress has loaded the tokenizer in {limit:g} s (--stall-timeout); the log says why."
        return pool.start_error or next((group.error for group in pool.groups.values() if group.is_held), None)

    async def _go_back(self, error: str) -> None:
        log_event("rollout", f"The change is being undone. {error}", logging.ERROR)
        self.fleet.change = dataclasses.replace(self.fleet.change, error=error)
        await self._aim_at(self.fleet.change.fallback)

    async def _make_room(self, pool: Pool) -> None:
        if not is_stuck(pool):
            self.moved_at = self.clock()
        elif self.clock() - self.moved_at > RELEASE_SECONDS and self.leaving:
            await self._retire_group(max(self.leaving, key=lambda old: (self._can_spare(old), succeeds(pool, old))))

    async def _replace_next(self) -> None:
        short = [pool for pool in self.incoming if pool.shortfall]
        to_start = sum(pool.shortfall for pool in short)
        is_over = not short or sum(len(pool.groups) for pool in self.leaving) > to_start
        if is_over and (spare := [pool for pool in self.leaving if not short or self._can_spare(pool)]):
            await self._retire_group(spare[0])
        elif short:
            log_event("rollout", f"Starting a new group of {short[0].settings.name}.", model=short[0].settings.name)
            await self.fleet.add_group(short[0])
            await self._moved()
        else:
            await self._finish()

    def _can_spare(self, old: Pool) -> bool:
        """Whether the old pool's clients are still served if it loses one group."""
        successors = [pool for pool in self.incoming if succeeds(pool, old)]
        return len(old.groups) > 1 or all(pool.dispatcher.replicas for pool in successors)

    async def _retire_group(self, pool: Pool) -> None:
        """Removes one of an old pool's groups. The last cannot hand over its streams, so it stays until they end."""
        name = pool.settings.name
        if len(pool.groups) > 1 or is_starting(pool):
            log_event("rollout", f"Removing a replaced group of {name}.", model=name)
            await self.fleet.remove_group(pool, among=pool.groups)
        else:
            log_event("drain", f"A replaced version of {name} takes no more requests.", model=name)
            pool.state = "closed"
            self.busy_at = self.clock()
        await self._moved()

    async def _drop_when_idle(self, pool: Pool) -> None:
        """Drops a closed pool once it is idle. An ingress hangs up when none of its requests can still come here."""
        dispatcher = pool.dispatcher
        now = self.clock()
        reason = f"The model could not be started. {error}" if (error := self.fleet.change.error) else OTHER_MODEL
        self.moved_at = now
        if dispatcher.requests and pool.groups:
            self.busy_at = now
        if now - self.busy_at > QUIET_SECONDS + (pool.settings.drain_timeout if dispatcher.inboxes else 0):
            await self.fleet.drop(pool, reason)
            await self._moved()
        elif not pool.groups:
            dispatcher.fail_all(reason)

    async def _finish(self) -> None:
        if self.incoming:
            log_event("rollout", "The change has been undone." if self.fleet.change.error else "The change is through.")
        for pool in self.incoming:
            pool.state = "serving"
        self.fleet.change = dataclasses.replace(self.fleet.change, fallback=())
        await self._moved()

    async def _moved(self) -> None:
        self.moved_at = self.clock()
        await self.fleet.save()


def is_starting(pool: Pool) -> bool:
    return not all(group.has_served for group in pool.groups.values())


def is_loading(pool: Pool) -> bool:
    """Whether a group is still loading. Held groups do not count, since an undo may never get their old files."""
    return not all(group.has_served or group.is_held for group in pool.groups.values())


def is_stuck(pool: Pool) -> bool:
    return any(group.placement.has_no_room for group in pool.groups.values())


def succeeds(new: Pool, old: Pool) -> bool:
    return (new.is_default and old.is_default) or bool(set(new.settings.names) & set(old.settings.names))
