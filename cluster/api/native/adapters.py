"""vLLM's routes that load and unload LoRA adapters while the server runs."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Request
from fastapi.responses import PlainTextResponse
from pydantic import StringConstraints

from latentserve.cluster.api.access import require_admin
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.catalogue import POLL_SECONDS
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.ingress.reply import engine_error
from latentserve.cluster.parameters import Lenient
from latentserve.cluster.settings.adapters import MAX_NAME
from latentserve.workers.protocol.messages import Refusal

PRINTABLE = r"^[^\x00-\x1f]*$"


class Unload(Lenient):
    lora_name: Annotated[str, StringConstraints(min_length=1, max_length=MAX_NAME, pattern=PRINTABLE)]


class Load(Unload):
    lora_path: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096, pattern=PRINTABLE)
    ]
    load_inplace: bool = False


def adapter_routes(models: Models) -> APIRouter:
    async def permitted(request: Request) -> None:
        require_admin(request.state.context.caller)
        if not models.settings.training_api:
            raise ApiError("This server does not load adapters; start it with --training-api.", status=404)

    routes = APIRouter(prefix="/v1", route_class=JsonRoute, dependencies=[Depends(permitted)])

    async def change(generator: Generator, name: str, path: str | None = None, may_replace: bool = False) -> None:
        router = generator.router
        limit = models.settings.stall_timeout
        answer = await router.ask("set_adapter", router.pool, name, path, may_replace, timeout=limit)
        if isinstance(answer, Refusal):
            raise engine_error(*answer.args)
        await models.refresh()
        if models.settings.ingress_replicas > 1:  # The caller's next request may reach another replica.
            await asyncio.sleep(3 * POLL_SECONDS)

    @routes.post("/load_lora_adapter")
    async def load(body: Load, model: str | None = None) -> PlainTextResponse:
        """Loads an adapter onto `model`, which is by default the first."""
        name = body.lora_name
        base = models.versions_of(models.versions_of(model)[0].base_name)[0]
        if not base.settings.enable_lora:
            raise ApiError(f"{base.base_name} has no room for adapters; start it with --enable-lora.")
        if name in models.by_name:
            if name not in base.adapters:
                raise ApiError(f"{name!r} already names a model, or another model's adapter.", "lora_name")
            if not body.load_inplace:
                raise ApiError(f"The adapter {name!r} is loaded already; replace it with load_inplace.", "lora_name")
        await change(base, name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @routes.post("/unload_lora_adapter")
    async def unload(body: Unload) -> PlainTextResponse:
        name = body.lora_name
        base = next((each for each in models.generators if name in each.adapters), None)
        if not base:
            raise ApiError(f"No adapter is called {name!r}.", "lora_name", 404, "model_not_found")
        await change(base, name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return routes
