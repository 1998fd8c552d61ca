"""/metrics, for the whole cluster."""

import asyncio

from fastapi import APIRouter, Request, Response

from latentserve.cluster.ingress.metrics import ingress_metrics
from latentserve.cluster.observability.exposition import CONTENT_TYPE, Page, families_of


def metrics_routes() -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics", include_in_schema=False)
    async def metrics(request: Request) -> Response:
        peer = getattr(request.app.state, "metrics_peer", None)  # Outside Serve, this is the only process.
        families = await peer.gather() if peer else families_of(ingress_metrics().registry, "ingress")
        return Response(await asyncio.to_thread(lambda: Page(families).render()), media_type=CONTENT_TYPE)

    return routes
