"""/start_profile and /stop_profile: a torch profile of every rank, as in vLLM."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request

from latentserve.cluster.api.access import require_admin
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json
from latentserve.cluster.settings.profiler import ProfilerConfig

NOT_ENABLED = "This server does not offer profiles; start it with --profiler-config.torch_profiler_dir FOLDER."


def profile_routes(config: ProfilerConfig | None) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    def permitted(request: Request) -> ProfilerConfig:
        require_admin(request.state.context.caller)
        if not config:
            raise ApiError(NOT_ENABLED, status=404)
        return config

    @routes.post("/start_profile")
    async def start(request: Request) -> Json:
        config = permitted(request)
        try:
            started = await call_ranks("start_profile", config.torch_profiler_dir, config.options)
        except ApiError:
            await call_ranks("stop_profile")  # Or the ranks that did start would record until their memory is full.
            raise
        if not started:
            raise ApiError("No group is ready; try again shortly.", status=503, code="not_ready")
        return {"ranks": len(started)}

    @routes.post("/stop_profile")
    async def stop(request: Request) -> Json:
        permitted(request)
        return {"traces": await call_ranks("stop_profile")}

    return routes


async def call_ranks(method: str, *arguments: Any) -> list[Any]:
    """Call every rank of this app. The results leave out ranks that had nothing to do, and those that have died."""
    import ray
    from ray.exceptions import RayActorError
    from ray.serve import get_replica_context

    prefix = f"{get_replica_context().app_name}/group"

    async def call(name: str) -> Any:
        try:
            rank = await asyncio.to_thread(ray.get_actor, name)
        except ValueError:
            return None
        try:
            return await getattr(rank, method).remote(*arguments)
        except RayActorError:
            return None
        except OSError as error:
            cause = getattr(error, "cause", error)
            raise ApiError(f"{name} cannot write its trace ({cause}); change --profiler-config.", status=500) from error

    names = sorted(name for name in await asyncio.to_thread(ray.util.list_named_actors) if name.startswith(prefix))
    calls = [asyncio.create_task(call(name)) for name in names]
    await asyncio.gather(*calls, return_exceptions=True)
    return [each.result() for each in calls if each.result()]
