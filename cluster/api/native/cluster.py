"""/health and /v1/cluster."""

from fastapi import APIRouter, Request
from pydantic import Field

from latentserve.cluster.api.access import require_admin
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.parameters import Json, Lenient
from latentserve.cluster.settings import MAX_GROUPS
from latentserve.workers.protocol.messages import SHUTTING_DOWN


class Resize(Lenient):
    groups: int = Field(ge=1, le=MAX_GROUPS)
    model: str | None = Field(None, max_length=1024)


def cluster_routes(models: Models) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    @routes.get("/health")
    async def health(request: Request) -> dict[str, str]:
        """Whether the server can generate. A restart would not fix the store, so its state does not set the status."""
        if models.draining:
            raise ApiError(SHUTTING_DOWN, status=503)
        if not models.can_generate:
            raise ApiError("No group can generate now.", status=503)
        return {"status": "ok", "store": request.app.state.runner.store.health.state}

    @routes.get("/v1/cluster")
    async def cluster(request: Request) -> Json:
        description = dict(await models.ask("describe"), dashboard_url=request.app.state.dashboard_url)
        store = request.app.state.runner.store.health
        return description | {"store": {"state": store.state, "error": store.fault}}

    @routes.put("/v1/cluster")
    async def resize(body: Resize, request: Request) -> Json:
        require_admin(request.state.context.caller)
        if reason := await models.ask("resize", body.groups, body.model):
            raise ApiError(reason, "groups")
        return await cluster(request)

    return routes
