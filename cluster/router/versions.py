"""Keeps each pool on one version of its model's files, whatever happens to them on disk.

The first group that loads settles a pool's version. A group that loads another is held back, for as long as any group
has the pool's version or may yet load it. After that the old files are gone for good, and the pool takes up the new.
"""

import asyncio
import logging

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.router.fleet import Fleet
from latentserve.cluster.router.pool import Pool
from latentserve.cluster.router.supervisor import Supervisor
from latentserve.cluster.serve.fleet_record import Version


async def admit(fleet: Fleet, pool: Pool, group: Supervisor, version: Version) -> bool:
    """Whether a group that has loaded this version may serve the pool's requests."""
    if version == pool.version:
        return True
    async with fleet.lock:
        others = [other for other in pool.groups.values() if other is not group]
        if pool.version and any(other.may_serve for other in others):
            return version == pool.version
        await asyncio.to_thread(fleet.directory.set_text_files, await group.text_files())
        if pool.version and version != pool.version:
            name = pool.settings.name
            message = f"The files of {name} have changed, and no group has the old ones. The new ones are now served."
            log_event("rollout", message, logging.WARNING, model=name)
        pool.take_up(version)
        await fleet.save()
        versions = [each.version for each in fleet.pools] + [record.version for record in fleet.change.fallback]
        in_use = {each.text for each in versions if each}
        await asyncio.to_thread(fleet.directory.keep_only_text_files, in_use)
    return True


async def outdated_pools(pools: list[Pool]) -> set[str]:
    """Returns the keys of the pools whose groups would not all load the same files again."""

    async def is_outdated(pool: Pool) -> bool:
        groups = list(pool.groups.values())
        return any(group.is_held for group in groups) or any(
            await asyncio.gather(*(group.is_outdated() for group in groups))
        )

    verdicts = await asyncio.gather(*map(is_outdated, pools))
    return {pool.key for pool, verdict in zip(pools, verdicts, strict=True) if verdict}
