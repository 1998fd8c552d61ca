"""Keeps an ingress's `Models` in step with the router: a tokenizer and a connection for each of its pools."""

import asyncio
import logging
import secrets

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.allowances import Allowances, Use
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.ingress.router_client import RouterClient
from latentserve.cluster.serve.directory import Directory
from latentserve.cluster.serve.fleet_record import PoolRecord, pools_for
from latentserve.cluster.settings import Settings
from latentserve.workers.inspection import prepare, unpack
from latentserve.workers.protocol.text_files import TextFiles

POLL_SECONDS = 0.5
RETRY_SECONDS = 5.0
log = logging.getLogger("ray.serve")


class Catalogue:
    def __init__(self, settings: Settings, deployment: str, directory: Directory) -> None:
        self.settings = settings
        self.deployment = deployment
        self.directory = directory
        self.name = secrets.token_hex(8)  # The router keys this replica's reports by this name.
        self.pools = pools_for(settings.served)  # Used until the router has written its fleet record.
        self.allowances = Allowances()
        self.change = ""  # The ID of the latest change that this ingress has followed.
        self.generators: dict[str, Generator] = {}  # By the pool's key.
        self.connections: dict[RouterClient, asyncio.Task[None]] = {}
        self.models = Models(settings, [], self.refresh)
        self.refreshing = asyncio.Lock()

    @property
    def is_broken(self) -> bool:
        return any(task.done() for task in self.connections.values())

    async def refresh(self) -> None:
        """Syncs the models with the router's pools. A closed pool is offered until its replacements are loaded."""
        async with self.refreshing:
            await self._refresh()

    async def _refresh(self) -> None:
        fleet = await asyncio.to_thread(self.directory.fleet)
        change = self.change
        if fleet and fleet.deployment == self.deployment:
            self.pools = list(fleet.pools)
            change = fleet.change.id
        offered = [pool for pool in self.pools if pool.state != "closed"]
        for pool in offered:
            await self._load(pool, is_new_change=change != self.change and pool.state != "leaving")
        self.change = change
        self.models.generators = [self.generators[pool.key] for pool in offered]
        self.models.defaults = [self.generators[pool.key] for pool in offered if pool.is_default]
        self._hang_up_unused()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self.refresh()
                await self._share_use()
            except ApiError:
                continue  # The router is being replaced.
            except Exception:
                log.exception("This ingress cannot follow the router's models.")
                await asyncio.sleep(RETRY_SECONDS)

    async def _load(self, pool: PoolRecord, is_new_change: bool) -> None:
        """Loads or updates a pool's generator. Until a group fixes the pool's version, local files are used."""
        old = self.generators.get(pool.key)
        if old and (pool.version.text == old.router.text if pool.version else not is_new_change):
            return await self._update(pool, old)
        text_files = await asyncio.to_thread(self._text_files, pool)
        if old and old.router.text == text_files.digest:
            return await self._update(pool, old)
        language = await asyncio.to_thread(lambda: Language(pool.settings, model=unpack(text_files)))
        router = RouterClient(self.directory, pool.settings, pool.key, text_files.digest)
        self.generators[pool.key] = Generator(pool.settings, language, router, self.allowances)
        self.connections[router] = asyncio.create_task(router.keep_open())
        if old:  # The old generator stays under another key until its requests have ended.
            self.generators[secrets.token_hex(8)] = old

    async def _update(self, pool: PoolRecord, old: Generator) -> None:
        """Applies a pool's new settings to a generator whose files have not changed."""
        settings = pool.settings
        if old.settings == settings:
            return
        is_same = Language.depends_on(old.settings) == Language.depends_on(settings)
        language = old.language if is_same else await asyncio.to_thread(Language, settings, model=old.model)
        old.router.settings = settings
        self.generators[pool.key] = Generator(settings, language, old.router, self.allowances)
        self.generators[pool.key].holders = old.holders
        if settings.seed == old.settings.seed:
            self.generators[pool.key].seeds = old.seeds

    def _text_files(self, pool: PoolRecord) -> TextFiles:
        of_the_groups = self.directory.text_files(pool.version.text) if pool.version else None
        return of_the_groups or TextFiles.read(prepare(pool.settings.options, weights=False))

    def _hang_up_unused(self) -> None:
        for key, generator in list(self.generators.items()):
            if not (generator in self.models.generators or generator.holders or generator.router.streams):
                self.connections.pop(generator.router).cancel()
                del self.generators[key]

    async def _share_use(self) -> None:
        """Exchanges usage reports through the router, since a key's limits apply to all replicas together."""
        if self.settings.ingress_replicas > 1 and self.settings.api_key_file:
            reports = await self.models.ask("share", self.name, self.allowances.report())
            self.allowances.elsewhere = [{name: Use(*use) for name, use in report.items()} for report in reports]
