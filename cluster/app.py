"""The Serve app: ingress replicas in front of a router and its standby. Serve's config files name `build`."""

import asyncio
import contextlib
import secrets
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import ray
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.threads import THREADS, FairThreads
from latentserve.cluster.observability.peers import MetricsPeer
from latentserve.cluster.router.actor import REPLICAS, Router
from latentserve.cluster.router.placement import settle
from latentserve.cluster.serve import draining, ray_private
from latentserve.cluster.serve.directory import Directory
from latentserve.cluster.serve.disconnects import QuietDisconnects
from latentserve.cluster.serve.memory import TrimAfterBursts, collect_less_often
from latentserve.cluster.serve.pinning import pinned
from latentserve.cluster.serve.published import refuse_secrets
from latentserve.cluster.serve.relay.frames import LISTED
from latentserve.cluster.serve.relay.ingress import RelayServer
from latentserve.cluster.settings import Settings
from latentserve.cluster.settings.sources import gather
from latentserve.workers.protocol.heap import trim_memory
from latentserve.workers.protocol.imports import importing
from latentserve.workers.protocol.logs import log_variables, start_logging
from latentserve.workers.protocol.messages import SHUTTING_DOWN, VERSION
from latentserve.workers.protocol.startup import STACK_BYTES, StartupError

LAST_SECONDS = 4  # The time left on a draining node when streams end, so that error events reach clients.
PROXY_SECONDS = 10
OTHER_RELEASE = (
    "This Ray cluster runs another release of latentserve; run `latentserve stop`, restart Ray on every node, "
    "and deploy again."
)
UNLIMITED = 1_000_000  # Serve would admit 5 requests to a replica. Queueing is the scheduler's job.


class Ingress:
    async def __init__(self, settings: Settings, router: Any, deployment: str) -> None:  # type: ignore[misc]
        """Starts the replica. `router` only makes the routers part of the app; the directory says which one leads."""
        with importing():  # The command imports this file too, and has no use for these or for their libraries.
            from latentserve.cluster.ingress.catalogue import Catalogue
            from latentserve.cluster.ingress.metrics import ingress_metrics

        ray_private.listen_on_node_alone()
        # An exception's message may quote a request.
        start_logging("ingress", settings.log_level, settings.log_format, quote_errors=settings.log_level == "debug")
        threading.stack_size(STACK_BYTES)
        threads = FairThreads() if settings.api_key_file else ThreadPoolExecutor(THREADS)  # A lone tenant gets all.
        asyncio.get_running_loop().set_default_executor(threads)
        settings.check_access((await asyncio.to_thread(ray_private.http_address))[0])
        self.store = ray_private.KeyValueStore(serve.get_replica_context().app_name)
        self.catalogue = Catalogue(settings, deployment, Directory(self.store, settings))
        self.models = self.catalogue.models
        await self.catalogue.refresh()
        self.following = asyncio.create_task(self.catalogue.follow())
        self.metrics_peer = MetricsPeer(self.store, "ingress", ingress_metrics().registry)
        self.offering = asyncio.create_task(self.metrics_peer.offer())
        self.watching_node = asyncio.create_task(self._end_streams_before_node_stops())

    async def __serve_build_asgi_app__(self) -> FastAPI:
        with importing():
            from latentserve.cluster.api.routes import create_api

        api = create_api(self.models)
        api.add_middleware(QuietDisconnects)
        api.state.metrics_peer = self.metrics_peer
        api.state.dashboard_url = ray_private.dashboard_url()
        self.relay = RelayServer(TrimAfterBursts(api), ray_private.ServeReplica().count)
        address = msgspec.msgpack.encode(await self.relay.open(ray.util.get_node_ip_address()))
        await asyncio.to_thread(self.store.put, LISTED + serve.get_replica_context().replica_id.unique_id, address)
        collect_less_often()
        trim_memory()  # Frees what parsing the tokenizer took.
        return api

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here."""
        if self.following.done() or self.catalogue.is_broken:
            raise RuntimeError("This ingress has stopped dialling the router.")

    async def progress(self) -> tuple[dict[str, Any], bool]:
        """The cluster's description, and whether this replica can generate with every model in it."""
        cluster = await self.models.ask("describe")
        offered = {name for name, generator in self.models.by_name.items() if generator.router.can_generate}
        return cluster, all(offered.issuperset(model["names"]) for model in cluster["models"])

    async def settings(self) -> Settings:
        """Returns the settings as they were deployed. The models may have been changed since."""
        return self.models.settings

    async def deployment(self) -> tuple[int, str]:
        return VERSION, self.catalogue.deployment

    async def drain(self, seconds: float) -> None:
        await asyncio.to_thread(self.store.put, draining.MARK, b"1")
        with contextlib.suppress(ApiError):  # With no router to end the streams, this replica ends its own.
            return await self.models.ask("drain", seconds, timeout=seconds)
        self._end_streams()

    async def _end_streams_before_node_stops(self) -> None:
        while (left := await asyncio.to_thread(ray_private.seconds_until_node_stops)) is None or left > LAST_SECONDS:
            await asyncio.sleep(1)
        self._end_streams()

    def _end_streams(self) -> None:
        for generator in self.models.generators:
            generator.router.fail_all(SHUTTING_DOWN)


def build(arguments: dict[str, Any]) -> serve.Application:
    """What `serve deploy` calls. The arguments are the settings, as in a --config file."""
    refuse_secrets("args", arguments)
    refuse_secrets("runtime_env", ray.get_runtime_context().runtime_env.env_vars())
    refuse_proxy_of_another_release()
    return bind(settle(gather(arguments).with_each_model(pinned)))


def refuse_proxy_of_another_release() -> None:
    """Serve's proxy outlives the app, and goes on running the middleware that it started with."""

    def loaded_version(proxy: Any) -> int | None:
        """It is nested so that Ray sends its code, which the proxy's own release does not have."""
        return getattr(sys.modules.get("latentserve.workers.protocol.messages"), "VERSION", None)

    with contextlib.suppress(RayError, TimeoutError):  # Serve replaces a proxy that does not answer.
        if serve.status().proxies and set(ray_private.ask_proxies(loaded_version, PROXY_SECONDS)) - {None, VERSION}:
            raise StartupError(OTHER_RELEASE)


def bind(settings: Settings) -> serve.Application:
    def deployment(target: Any, on_head: bool, **options: Any) -> Any:
        variables = ray_private.REPLICA_ENVIRONMENT | log_variables(settings.log_level, settings.log_format)
        actor = {"num_cpus": 0, "runtime_env": {"env_vars": variables}}
        return serve.deployment(
            target,
            max_ongoing_requests=UNLIMITED,
            ray_actor_options=actor | {"resources": {ray_private.HEAD_RESOURCE: 0.001} if on_head else {}},
            logging_config={"log_level": "WARNING", "enable_access_log": False},
            graceful_shutdown_wait_loop_s=0.1,
            **options,
        )

    router = deployment(
        Router,
        on_head=True,
        num_replicas=REPLICAS,
        graceful_shutdown_timeout_s=3,
        health_check_period_s=1,
        health_check_timeout_s=settings.heartbeat_timeout / 3,  # Serve replaces a replica after three failed checks.
    )
    ingress = deployment(
        serve.ingress()(Ingress),
        # No stream survives the head's loss in any case, and on the head, an ingress is lost with no other node.
        # SQLite's file is there too.
        on_head=settings.ingress_replicas == 1 or not settings.database_url,
        num_replicas=settings.ingress_replicas,
        graceful_shutdown_timeout_s=settings.drain_timeout,
    )
    name = secrets.token_hex(8)
    return ingress.bind(settings, router.bind(settings, name), name)
