"""The adapters of an engine without a router: those of its settings, and those that a `LoRARequest` brings."""

import asyncio

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.serve.pinning import read_adapter
from latentserve.cluster.settings.adapters import LoraModule
from latentserve.cluster.standalone.link import Ranks
from latentserve.workers.protocol.startup import StartupError


class Adapters:
    def __init__(self, models: Models, ranks: Ranks) -> None:
        self.models = models
        self.ranks = ranks
        self.digests: set[str] = set()  # The adapters that the ranks have.
        self.sending = asyncio.Lock()

    async def send(self, module: LoraModule) -> LoraModule:
        """Gives the ranks an adapter's files, unless they have the same ones. Returns the module with its digest."""
        module, files = await asyncio.to_thread(read_adapter, module, self.models.settings)
        async with self.sending:
            if files.digest not in self.digests:
                await self.ranks.add_adapter(files)
                self.digests.add(files.digest)
        return module

    async def add(self, module: LoraModule) -> None:
        """Makes the module's name mean the files that its path has now."""
        if not self.models.settings.enable_lora:
            raise ApiError("lora_request needs an LLM with enable_lora=True.")
        if module.name in self.models.settings.names:
            raise ApiError(f"{module.name!r} is the model's own name; give the adapter another.")
        try:
            module = await self.send(module)
        except StartupError as error:
            raise ApiError(str(error)) from error
        [old] = self.models.generators
        others = [each for each in old.settings.lora_modules if each.name != module.name]
        new = Generator(old.settings.model_copy(update={"lora_modules": (*others, module)}), old.language, old.router)
        new.seeds = old.seeds
        self.models.generators = self.models.defaults = [new]
