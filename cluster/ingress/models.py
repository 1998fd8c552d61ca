"""Which model a request goes to. While one is being replaced, its old and new versions answer to the same name."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.settings import Settings


async def unchanging() -> None:
    pass


class Models:
    def __init__(
        self, settings: Settings, generators: Sequence[Generator], refresh: Callable[[], Awaitable[None]] = unchanging
    ) -> None:
        """`settings` are the whole server's. Each generator has its own model's settings."""
        self.settings = settings
        self.refresh = refresh  # Catches up with what the router serves now.
        self.generators = list(generators)
        self.defaults = self.generators[:1]  # For a request that names no model.

    @property
    def by_name(self) -> dict[str, Generator]:
        found: dict[str, Generator] = {}
        for generator in self.generators:
            for name in generator.settings.names:
                found.setdefault(name, generator)
        for generator in self.generators:
            for name, adapted in generator.adapters.items():
                found.setdefault(name, adapted)
        return found

    @property
    def can_generate(self) -> bool:
        return any(generator.router.can_generate for generator in self.generators)

    @property
    def draining(self) -> bool:
        return any(generator.router.news.draining for generator in self.generators)

    def choose(self, name: str | None, context: RequestContext) -> Generator:
        """Returns the least busy version of the model, which stays in service until `context.cleanup` is closed."""
        versions = self.versions_of(name)
        generator = min(versions, key=busyness) if len(versions) > 1 else versions[0]
        generator.hold(context)
        return generator

    def versions_of(self, name: str | None) -> list[Generator]:
        if name is None:
            return self.defaults
        if versions := [generator for generator in self.generators if name in generator.settings.names]:
            return versions
        if versions := [generator.adapters[name] for generator in self.generators if name in generator.adapters]:
            return versions
        served = ", ".join(map(repr, self.by_name))
        message = f"The model {name[:200]!r} does not exist; this server has {served}."
        raise ApiError(message, "model", 404, "model_not_found")

    async def ask(self, method: str, *arguments: Any, timeout: float = 0) -> Any:
        """Call the router, which all models share."""
        return await self.generators[0].router.ask(method, *arguments, timeout=timeout)


def busyness(generator: Generator) -> tuple[bool, float]:
    router = generator.router
    return not router.ready, (len(router.streams) + router.news.others) / max(1, router.news.slots)
