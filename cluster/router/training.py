"""The router's side of --training-api, for one pool: pausing, aborting, sleeping, and the order of weight updates."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from latentserve.cluster.router.pool import Pool
from latentserve.cluster.router.weight_updates import (
    WeightUpdates,
    emptied,
    incarnations,
    new_epoch,
    raise_any,
    wrote_nothing,
)
from latentserve.workers.protocol.messages import Refusal
from latentserve.workers.protocol.tasks import spawn

TAGS = frozenset({"weights", "kv_cache"})
UPDATE_CALLS = ("join", "leave", "start", "receive", "finish", "load")
POLL_SECONDS = 0.02
NO_WEIGHTS = "No group holds the latest weights whole, after a failed update or a restart; send all of them again."


class Training:
    def __init__(self, pool: Pool, router: str, save: Callable[[], Awaitable[None]]) -> None:
        self.pool = pool
        self.dispatcher = pool.dispatcher
        self.weights = WeightUpdates(pool, router, save)
        self.lock = asyncio.Lock()  # Hold this lock to call the ranks.
        self.restoring: set[asyncio.Task[None]] = set()

    async def call(self, method: str, *arguments: Any) -> Any:
        if method not in UPDATE_CALLS:
            return await getattr(self, method)(*arguments)
        async with self.lock:
            return await getattr(self.weights, method)(*arguments)

    def look_after(self) -> None:
        """Drops an abandoned update, restores stale groups, and fails what no group will serve. Call it often."""
        if self.lock.locked() or "weights" in self.pool.training.asleep:
            return
        limit = self.pool.settings.step_timeout
        if self.weights.update and time.monotonic() - self.weights.update.heard_at > limit:
            self.weights.close(f"The trainer has been silent for {limit:g} s (--step-timeout).")
        elif self.pool.is_updating:
            self.weights.close("The router could not save its record.")
        elif self.weights.update:
            return
        elif self.pool.training.sleepers & incarnations(self.dispatcher.stale) and not self.pool.training.asleep:
            spawn(self._wake_the_rest(), self.restoring)
        elif self.weights.restorable:
            spawn(self._restore(), self.restoring)
        elif self.dispatcher.stale and not (self.dispatcher.replicas or self.dispatcher.is_paused):
            is_adopting = any(not (group.is_ready or group.restarts) for group in self.pool.groups.values())
            if not is_adopting:
                self.dispatcher.fail_all(NO_WEIGHTS)

    async def describe(self) -> dict[str, Any]:
        record, groups = self.pool.training, self.dispatcher.connected
        return {
            "weight_version": record.label,
            "is_paused": record.is_paused or bool(record.asleep),
            "is_sleeping": bool(record.asleep),
            "world_size": sum(group.ranks for group in groups),
            "joined": bool(groups) and record.members == incarnations(groups),
            "stale_groups": [group.name for group in self.dispatcher.stale],
        }

    async def pause(self, mode: str, clear_cache: bool) -> None:
        await self.weights.change(is_paused=True)
        await self._empty_groups(mode)
        if clear_cache:
            await self.reset_prefix_cache()

    async def resume(self) -> None:
        await self.weights.change(is_paused=False)

    async def abort(self, request_ids: list[str]) -> int:
        """Aborts these requests, or with none named all but the Batch API's. Returns the count of sequences."""
        named = set(request_ids)
        requests = self.dispatcher.requests.values()
        chosen = [each for each in requests if (each.submit.request_id in named if named else not each.is_background)]
        self.dispatcher.cut_short(chosen)
        return len(chosen)

    async def reset_prefix_cache(self) -> None:
        await self.weights.change(epoch=new_epoch())

    async def label(self, label: str) -> None:
        await self.weights.change(label=label)

    async def sleep(self, level: int, mode: str) -> None:
        """Level 0 only stops scheduling, level 1 moves the weights to the host, and level 2 discards them."""
        async with self.lock:
            self.weights.close("The server has been put to sleep.")
            before = self.pool.training
            await self.weights.change(asleep=before.asleep | (TAGS if level else {"scheduling"}))
            await self._empty_groups(mode)
            if level:
                groups = self.dispatcher.connected
                await self.weights.change(sleepers=before.sleepers | incarnations(groups))
                results = await self.weights.call_all(groups, "sleep", level)
                if results and all(map(wrote_nothing, results)):
                    await self.weights.change(asleep=before.asleep, sleepers=before.sleepers)
                raise_any(results)

    async def wake(self, tags: list[str]) -> bool:
        """Returns whether all is awake now."""
        async with self.lock:
            waking = TAGS.intersection(tags or TAGS)
            record, groups = self.pool.training, self.dispatcher.connected
            if waking:  # To the ranks, no tags would mean all.
                raise_any(await self.weights.call_all(groups, "wake", sorted(waking)))
            asleep = record.asleep & (TAGS - waking)
            sleepers = record.sleepers if asleep else record.sleepers - incarnations(groups)
            await self.weights.change(asleep=asleep, sleepers=sleepers)
            return not asleep

    async def _empty_groups(self, mode: str) -> None:
        """Aborts the running requests, waits for them, or keeps them in the queue. The dispatcher must be paused."""
        if mode == "abort":
            await self.abort([])
        while mode == "wait" and self.dispatcher.is_paused and any(each.load for each in self.dispatcher.replicas):
            await asyncio.sleep(POLL_SECONDS)
        if self.dispatcher.is_paused:
            self.dispatcher.recall()

    async def _wake_the_rest(self) -> None:
        async with self.lock:
            record = self.pool.training
            groups = [group for group in self.dispatcher.stale if group.incarnation in record.sleepers]
            if not record.asleep:
                results = await self.weights.call_all(groups, "wake", sorted(TAGS))
                failed = [group for group, result in zip(groups, results, strict=True) if isinstance(result, Refusal)]
                await self.weights.note(emptied(failed), sleepers=record.sleepers - incarnations(groups))

    async def _restore(self) -> None:
        async with self.lock:
            if not self.weights.update and "weights" not in self.pool.training.asleep:
                await self.weights.restore()
