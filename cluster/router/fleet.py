"""Every pool and its groups. Each change is saved, so that the next router adopts them as they are."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.router.placement import Placement, check_room, groups_per_node
from latentserve.cluster.router.pool import Pool
from latentserve.cluster.router.supervisor import Supervisor
from latentserve.cluster.serve.directory import Directory
from latentserve.cluster.serve.fleet_record import ChangeState, FleetRecord, PoolRecord, pools_for, settings_key
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.messages import HEARTBEAT
from latentserve.workers.protocol.startup import StartupError

Supervise = Callable[[Placement, Pool], Supervisor]


class Fleet:
    def __init__(self, app: str, deployment: str, directory: Directory, supervise: Supervise) -> None:
        self.app = app
        self.deployment = deployment
        self.directory = directory
        self.supervise = supervise
        self.pools: list[Pool] = []  # The wanted ones first, in the order of the settings.
        self.change = ChangeState()
        self.resumed_in_dropped: Counter[str] = Counter()  # By model.
        self.lock = asyncio.Lock()  # Hold this lock to change the fleet.

    @property
    def groups(self) -> list[Supervisor]:
        return [group for pool in self.pools for group in pool.groups.values()]

    def take_resumed(self) -> Counter[str]:
        """Each model's sequences that were submitted again since the last call."""
        resumed = self.resumed_in_dropped
        self.resumed_in_dropped = Counter()
        for pool in self.pools:
            resumed[pool.settings.name] += pool.dispatcher.resumed
            pool.dispatcher.resumed = 0
        return resumed

    def describe_groups(self) -> list[dict[str, Any]]:
        return [pool.describe_group(number) for pool in self.pools for number in pool.groups]

    def find(self, key: str, identity: str, text: str) -> Pool | None:
        """Returns an ingress's pool. An ingress of an earlier deployment may use any pool with its tokenizer."""
        same_model = [pool for pool in self.pools if pool.settings.identity == identity]
        candidates = [pool for pool in same_model if pool.key == key] or same_model
        return next((pool for pool in candidates if pool.accepts(text)), None)

    async def start(self, settings: Settings) -> None:
        """Restores the last router's fleet. Groups of an earlier deployment are kept if these settings can use them."""
        last = await asyncio.to_thread(self.directory.fleet)
        earlier = list(last.pools) if last else []
        if last and last.deployment == self.deployment:
            self.change = last.change
            self.pools = [Pool(record) for record in last.pools]
        else:
            self.pools = [Pool(record) for record in pools_for(settings.served)]
        for pool in self.pools:
            if record := next((each for each in earlier if settings_key(each.key) == settings_key(pool.key)), None):
                earlier.remove(record)
                pool.training = record.training
                pool.steer()
                for number in record.groups:
                    await self._supervise(pool, number, prefills=number in record.prefill_groups)
        for record in earlier:
            await asyncio.to_thread(self._remove_unsupervised, record)
        for pool in self.pools:
            if pool.state == "serving":
                await self.resize(pool, pool.size)
        await self.save()

    async def scale(self, model: str | None, size: int) -> None:
        """Resizes a model's pool at an admin's request."""
        pools = [pool for pool in self.pools if pool.is_wanted and model in (None, *pool.settings.names)]
        if len(pools) != 1:
            names = ", ".join(repr(pool.settings.name) for pool in self.pools if pool.is_wanted)
            raise StartupError(f"Give `model` as one of {names}.")
        [pool] = pools
        fewest, most = pool.settings.group_range
        if pool.state != "serving":
            raise StartupError("Its groups are being replaced; try again once they have been.")
        if pool.settings.max_groups and not fewest <= size <= most:
            raise StartupError(f"{size} is outside its range, from --min-groups {fewest} to --max-groups {most}.")
        if not pool.settings.max_groups:
            if size > pool.size:
                others = [(each.settings, each.size) for each in self.pools if each.is_wanted and each is not pool]
                await asyncio.to_thread(check_room, [(pool.settings, size), *others])
            pool.settings = pool.settings.model_copy(update={"groups": size})
        await self.resize(pool, size, "an admin asked")

    async def resize(self, pool: Pool, size: int, reason: str = "") -> None:
        """Gives the pool `size` decode groups, and the prefill groups that its settings ask for."""
        before = len(pool.decode_groups)
        if reason and size != before:
            message = f"{pool.settings.name} goes from {before} groups to {size}: {reason}."
            log_event("scaling", message, model=pool.settings.name, before=before, after=size)
        pool.size = size
        pool.dispatcher.prefill.threshold = pool.settings.long_prompt
        while pool.has_surplus:
            is_prefill = len(pool.prefill_groups) > pool.prefill_size
            await self.remove_group(pool, among=pool.prefill_groups if is_prefill else pool.decode_groups)
        while pool.shortfall:
            await self.add_group(pool)

    async def add_group(self, pool: Pool) -> None:
        """Adds a decode group, or a prefill group if the pool has all of those."""
        taken = {number for each in self.pools for number in each.groups}
        number = next(number for number in itertools.count() if number not in taken)
        await self._supervise(pool, number, prefills=len(pool.decode_groups) >= pool.size)
        await self.save()

    async def remove_group(self, pool: Pool, among: Collection[int]) -> None:
        """Removes a group that cannot serve, or else a prefill group, or else the last. Others take its requests."""
        stale = {replica.name for replica in pool.dispatcher.stale}
        serving = {number for number, each in pool.groups.items() if each.is_ready and each.placement.name not in stale}
        last_first = [number for number in reversed(pool.groups) if number in among]
        number = max(last_first, key=lambda number: (number not in serving, number in pool.prefill_groups))
        group = pool.groups.pop(number)
        pool.prefill_groups.discard(number)
        await group.let_go()
        pool.dispatcher.prefill.tallies.pop(group.placement.name, None)
        await asyncio.sleep(HEARTBEAT)  # Ray would log a rank's last heartbeat as a failure.
        await asyncio.to_thread(group.placement.remove)
        pool.dispatcher.announce()
        await self.save()

    async def drop(self, pool: Pool, reason: str) -> None:
        """Removes a pool and its groups. Any request that it still holds fails with `reason`."""
        self.pools.remove(pool)
        self.resumed_in_dropped[pool.settings.name] += pool.dispatcher.resumed
        pool.dispatcher.fail_all(reason)
        pool.dispatcher.announce()
        await self.resize(pool, 0)
        await self.save()

    async def save(self) -> None:
        record = FleetRecord(self.deployment, tuple(pool.record for pool in self.pools), self.change)
        await asyncio.to_thread(self.directory.set_fleet, record)

    async def _supervise(self, pool: Pool, number: int, prefills: bool) -> None:
        count = sum(each.size + each.prefill_size for each in self.pools if each.is_wanted)
        settings = pool.settings.for_prefill if prefills else pool.settings
        placement = Placement(self.app, number, settings, await asyncio.to_thread(groups_per_node, settings, count))
        if prefills:
            pool.prefill_groups.add(number)
            pool.dispatcher.prefill.enlist(placement.name)
        pool.groups[number] = self.supervise(placement, pool)

    def _remove_unsupervised(self, record: PoolRecord) -> None:
        for number in record.groups:
            settings = record.settings.for_prefill if number in record.prefill_groups else record.settings
            Placement(self.app, number, settings, crowd=1).remove()
