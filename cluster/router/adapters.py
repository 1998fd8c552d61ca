"""Keeps every group supplied with its pool's LoRA adapters.

A request names an adapter by the digest of its files. An adapter that is unloaded or replaced only loses its name: the
ranks keep its weights until the last request for them has ended.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray.exceptions import RayActorError

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.router.fleet import Fleet
from latentserve.cluster.router.pool import Pool
from latentserve.cluster.router.supervisor import GroupDown, Supervisor
from latentserve.cluster.serve.adapter_store import AdapterStore
from latentserve.cluster.serve.pinning import read_adapter
from latentserve.cluster.settings.adapters import LoraModule
from latentserve.workers.inspection import AdapterFiles
from latentserve.workers.protocol.messages import Refusal
from latentserve.workers.protocol.startup import AdapterError

TIDY_SECONDS = 2.0
log = logging.getLogger("ray.serve")


class AdapterKeeper:
    def __init__(self, fleet: Fleet, save: Callable[[], Awaitable[None]], unused_seconds: float) -> None:
        self.unused_seconds = unused_seconds
        self.fleet = fleet
        self.save = save
        self.store = AdapterStore(fleet.directory.store)
        self.lock = asyncio.Lock()  # No group is equipped while an adapter comes or goes.
        self.equipped: dict[Supervisor, list[Any]] = {}  # Each group's ranks, as of when it was equipped.
        self.used_at: dict[tuple[str, str], float] = {}  # By the pool's key and the digest.
        self.tidied_at = 0.0
        self.tidying: asyncio.Task[None] | None = None

    async def equip(self, pool: Pool, group: Supervisor) -> None:
        """Gives a group that has loaded the model every adapter that a request might name."""
        ranks = group.ranks
        async with self.lock:
            if refusals := await self._supply(pool, ranks):
                raise GroupDown(refusals[0])
            self.equipped[group] = ranks

    async def load(self, pool: Pool, name: str, path: str, may_replace: bool) -> None:
        """Loading the same files again changes nothing, so the call is safe to repeat."""
        try:
            module, files = await asyncio.to_thread(
                read_adapter, LoraModule(name, path, loaded_later=True), pool.settings
            )
            async with self.lock:
                others = {each.digest for each in pool.settings.lora_modules if each.name == name} - {module.digest}
                if others and not may_replace:
                    raise Refusal(f"Another adapter has just been loaded as {name!r}.", "invalid")
                shared = await asyncio.to_thread(ray.put, files)
                added = await asyncio.gather(*(add(ranks, module.digest, shared) for ranks in self._groups_of(pool)))
                if not any(added):
                    raise Refusal("No group is ready to check the adapter; try again once one is.", "error")
                await asyncio.to_thread(self.store.put, pool.key, files)
                await self._name(pool, name, [module])
        except AdapterError as error:
            raise Refusal(str(error), "invalid") from error
        log_event("adapter", f"The adapter {name!r} is loaded.", model=pool.settings.name, digest=module.digest)

    async def unload(self, pool: Pool, name: str) -> None:
        async with self.lock:
            await self._name(pool, name, [])
        log_event("adapter", f"The adapter {name!r} is unloaded.", model=pool.settings.name)

    def look_after(self) -> None:
        """Frees unused adapters in the background. Call it at short intervals."""
        if self.tidying and not self.tidying.done():
            return
        if self.tidying and (error := self.tidying.exception()):
            log.warning("Unused adapters could not be freed (%r).", error)
        self.tidying = None
        is_needed = self.used_at or any(pool.settings.enable_lora for pool in self.fleet.pools)
        if is_needed and time.monotonic() - self.tidied_at > TIDY_SECONDS:
            self.tidied_at = time.monotonic()
            self.tidying = asyncio.create_task(self._tidy())

    async def _name(self, pool: Pool, name: str, modules: list[LoraModule]) -> None:
        others = [each for each in pool.settings.lora_modules if each.name != name]
        pool.settings = pool.settings.model_copy(update={"lora_modules": (*others, *modules)})
        await self.save()

    def _groups_of(self, pool: Pool) -> list[list[Any]]:
        return [group.ranks for group in pool.groups.values() if self.equipped.get(group) is group.ranks]

    async def _supply(self, pool: Pool, ranks: list[Any]) -> list[str]:
        """Adds what the ranks lack. Returns why any adapter that the model was started with could not be added."""
        named = {module.digest: module for module in pool.settings.lora_modules}
        stored = {digest for key, digest in await asyncio.to_thread(self.store.listed) if key == pool.key}
        refusals = []
        for digest in (stored | named.keys()) - await call(ranks[0], "offered"):
            module = named.get(digest)
            try:
                if files := await asyncio.to_thread(self._files, pool, digest, module):
                    await add(ranks, digest, await asyncio.to_thread(ray.put, files))
            except AdapterError as error:
                if module and not module.loaded_later:
                    refusals.append(f"The adapter at {module.path} cannot be served. {error}")
                elif module:
                    log_event("adapter", f"The adapter {module.name!r} is unloaded. {error}", logging.ERROR)
                    await self._name(pool, module.name, [])
        return refusals

    def _files(self, pool: Pool, digest: str, module: LoraModule | None) -> AdapterFiles | None:
        files = self.store.get(pool.key, digest)
        if module and not files:
            _, files = read_adapter(module, pool.settings)
            if files.digest != digest:
                raise AdapterError("Its files have changed; run `latentserve serve` again.")
            self.store.put(pool.key, files)
        return files

    async def _tidy(self) -> None:
        async with self.lock:
            self.equipped = {group: ranks for group, ranks in self.equipped.items() if group in self.fleet.groups}
            kept = await self._delete_unused()
            for pool in list(self.fleet.pools):
                for ranks in self._groups_of(pool):
                    with contextlib.suppress(RayActorError):
                        for digest in await call(ranks[0], "offered"):
                            if (pool.key, digest) not in kept:
                                await remove(ranks, digest)
                        await self._supply(pool, ranks)  # `latentserve serve` may have brought one back.

    async def _delete_unused(self) -> set[tuple[str, str]]:
        """Returns the adapters that stay. An unused one stays a while, since a request may be on its way here."""
        stored = await asyncio.to_thread(self.store.listed)
        now = time.monotonic()
        self.used_at = {adapter: self.used_at.get(adapter, now) for adapter in stored}
        for pool in self.fleet.pools:
            digests = {request.submit.scope.adapter for request in pool.dispatcher.requests.values()}
            digests |= {module.digest for module in pool.settings.lora_modules}
            self.used_at |= {(pool.key, digest): now for digest in digests if digest}
        for adapter in [adapter for adapter, at in self.used_at.items() if now - at > self.unused_seconds]:
            await asyncio.to_thread(self.store.delete, *adapter)
            del self.used_at[adapter]
        return set(self.used_at)


async def call(rank: Any, method: str, *arguments: Any) -> Any:
    return await rank.manage_adapters.remote(method, *arguments)


async def add(ranks: list[Any], digest: str, files: Any) -> bool:
    """Adds an adapter to all of a group's ranks, or to none. Returns False if the group has died."""
    try:
        if digest in await call(ranks[0], "offered"):
            return True
        number = await call(ranks[0], "new_number")
        if refusal := next(
            filter(None, await asyncio.gather(*(call(rank, "add", number, files) for rank in ranks))), ""
        ):
            await asyncio.gather(*(call(rank, "remove", number) for rank in ranks))
            raise AdapterError(refusal)
        await call(ranks[0], "offer", digest, number)
    except RayActorError:
        return False
    return True


async def remove(ranks: list[Any], digest: str) -> None:
    if number := await call(ranks[0], "withdraw", digest):
        await asyncio.gather(*(call(rank, "remove", number) for rank in ranks))
