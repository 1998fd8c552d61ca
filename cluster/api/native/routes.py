"""This folder's routes, as one router."""

from fastapi import APIRouter

from latentserve.cluster.api.native.adapters import adapter_routes
from latentserve.cluster.api.native.cache import cache_routes
from latentserve.cluster.api.native.cluster import cluster_routes
from latentserve.cluster.api.native.metrics import metrics_routes
from latentserve.cluster.api.native.profile import profile_routes
from latentserve.cluster.api.native.tokenizer import tokenizer_routes
from latentserve.cluster.ingress.models import Models


def native_routes(models: Models) -> APIRouter:
    routes = APIRouter()
    routes.include_router(tokenizer_routes(models))
    routes.include_router(cluster_routes(models))
    routes.include_router(cache_routes(models))
    routes.include_router(adapter_routes(models))
    routes.include_router(metrics_routes())
    routes.include_router(profile_routes(models.settings.profiler_config))
    return routes
