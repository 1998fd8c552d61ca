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
from latentserve.cluster.serve.settings import Settings

POLL_SECONDS = 0.5
RETRY_SECONDS = 5.0
log = logging.getLogger("ray.serve")


class Catalogue:
    def __init__(self, settings: Settings, deployment: str, directory: Directory) -> None:
        self.settings = settings
        self.deployment = deployment
        self.directory = directory
        self.name = secrets.token_hex(8)  # The router knows this replica's reports by it.
        self.pools = pools_for(settings.served)  # Until the router has written its own.
        self.allowances = Allowances()
        self.generators: dict[str, Generator] = {}  # These two are by the pool's key.
        self.connections: dict[str, asyncio.Task[None]] = {}
        self.models = Models(settings, [])

    @property
    def is_broken(self) -> bool:
        return any(task.done() for task in self.connections.values())

    async def refresh(self) -> None:
        """A closed pool is offered until those that replace it have been loaded."""
        fleet = await asyncio.to_thread(self.directory.fleet)
        if fleet and fleet.deployment == self.deployment:
            self.pools = list(fleet.pools)
        offered = [pool for pool in self.pools if pool.state != "closed"]
        for pool in offered:
            await self._load(pool)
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

    async def _load(self, pool: PoolRecord) -> None:
        settings = pool.settings
        old = self.generators.get(pool.key)
        if old and old.settings == settings:
            return
        is_same = old and Language.depends_on(old.settings) == Language.depends_on(settings)
        language = old.language if old and is_same else await asyncio.to_thread(Language, settings)
        router = old.router if old else RouterClient(self.directory, settings, pool.key)
        router.settings = settings
        self.generators[pool.key] = Generator(settings, language, router, self.allowances)
        if old:
            self.generators[pool.key].holders = old.holders
        else:
            self.connections[pool.key] = asyncio.create_task(router.keep_open())

    def _hang_up_unused(self) -> None:
        for key, generator in list(self.generators.items()):
            if not (generator in self.models.generators or generator.holders or generator.router.streams):
                self.connections.pop(key).cancel()
                del self.generators[key]

    async def _share_use(self) -> None:
        """A key's limits hold for all replicas together."""
        if self.settings.ingress_replicas > 1 and self.settings.api_key_file:
            reports = await self.models.ask("share", self.name, self.allowances.report())
            self.allowances.elsewhere = [{name: Use(*use) for name, use in report.items()} for report in reports]
