"""`latentserve serve` and `stop`: check, join or start a Ray, deploy, and stay until told to stop.

Serve takes a second to import, so `deploy` is imported only once the ranks are on their way.
"""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Iterator
from typing import Any

import ray
from rich.console import Console

from latentserve.cluster.cli import preflight
from latentserve.cluster.observability.forwarding import Forwarder, JsonNotices
from latentserve.cluster.router.placement import Placement, check_room, groups_per_node, node_resources, settle
from latentserve.cluster.serve.embedded import embedded_ray
from latentserve.cluster.serve.pinning import pinned
from latentserve.cluster.serve.ray_private import dashboard_url, forward_logs_to
from latentserve.cluster.serve.settings import APP_NAME, Settings
from latentserve.cluster.serve.stopping import ignore_signals, interrupt_on_signals
from latentserve.workers.protocol.logs import log_variables, start_logging
from latentserve.workers.protocol.startup import StartupError

log = logging.getLogger(__name__)


def launch(settings: Settings, console: Console, detach: bool) -> None:
    start_logging("command", settings.log_level, settings.log_format)
    forward_logs_to(Forwarder().show)
    if settings.log_format == "text":
        return start_and_serve(settings, console, detach)
    console = Console(file=JsonNotices(), force_terminal=False, markup=False, emoji=False, soft_wrap=True)
    try:
        start_and_serve(settings, console, detach)
    except Exception as error:
        log.error("%s", error, exc_info=not isinstance(error, StartupError))
        raise SystemExit(1) from error


def start_and_serve(settings: Settings, console: Console, detach: bool) -> None:
    if not settings.address and (detach or settings.nodes > 1):
        raise StartupError("--detach and --nodes need a Ray that outlives this command; give its --address.")
    interrupt_on_signals()
    preflight.check_listeners(settings)
    settings = preflight.with_keys_checked(settings).with_each_model(pinned)
    if settings.address:
        cluster = joined(settings.address, logs=not detach)
    else:
        cluster = embedded_ray(settings.metrics_port, log_variables(settings.log_level, settings.log_format))
    with preflight.slow_checks(settings) as wait_for_checks, cluster:
        interrupt_on_signals()  # Ray has put in a handler of its own.
        wait_for_checks()
        wait_for_nodes(settings, console)
        settings = settle(settings)
        check_fit(settings, console)
        if settings.ingress_replicas > 1 and len(node_resources()) > 1 and not settings.database_url:
            console.print("Every ingress replica stays on the head, with SQLite's file; --database-url spreads them.")
        if not settings.address:  # Another Ray may have ranks at work already.
            start_ranks(settings)
        serve(settings, console, detach)


def wait_for_nodes(settings: Settings, console: Console) -> None:
    seen, deadline = 0, 0.0
    while (count := len(node_resources())) < settings.nodes:
        if count > seen:
            seen, deadline = count, time.monotonic() + settings.stall_timeout
            console.print(f"Waiting for nodes: {count} of {settings.nodes} have joined.")
        if time.monotonic() > deadline:
            raise StartupError(
                f"Only {count} of {settings.nodes} nodes have joined, and no more in {settings.stall_timeout:g} s "
                "(--stall-timeout); `ray monitor` shows why."
            )
        time.sleep(1)


def check_fit(settings: Settings, console: Console) -> None:
    """A model with --max-groups may count on nodes that another Ray's autoscaler has yet to add."""
    models = [model for model in settings.served if not (model.max_groups and settings.address)]
    check_room([(model, model.first_groups) for model in models])
    for model in models:
        check_room([(model, 1)])
    try:
        check_room([(model, model.group_range[1]) for model in settings.served])
    except StartupError:
        console.print("The cluster cannot hold --max-groups today. A group with no room waits for Ray to add a node.")


def start_ranks(settings: Settings) -> None:
    """They load while Serve starts, and the router adopts them."""
    groups = [model for model in settings.served for _ in range(model.first_groups)]
    for number, model in enumerate(groups):
        asyncio.run(Placement(APP_NAME, number, model, groups_per_node(model, len(groups))).create(restarts=0))


def serve(settings: Settings, console: Console, detach: bool) -> None:
    from latentserve.cluster.serve import deploy

    start_logging("command", settings.log_level, settings.log_format)  # That import has given Serve a handler again.
    try:
        console.print(summary(settings, deploy.deploy(settings, console)))
        while not detach:
            signal.pause()
    except KeyboardInterrupt as interrupt:
        if not detach:
            deploy.drain(0 if interrupt.args == (signal.SIGINT,) else settings.drain_timeout)
        if settings.address and not detach:
            deploy.retire()


def stop(address: str, console: Console) -> None:
    from latentserve.cluster.serve import deploy

    with joined(address, logs=False):
        console.print("Drained and removed." if deploy.retire() else "Nothing was being served.")


@contextlib.contextmanager
def joined(address: str, logs: bool) -> Iterator[None]:
    try:
        ray.init(address=address, namespace="latentserve", logging_level=logging.WARNING, log_to_driver=logs)
    except Exception as error:  # Ray has no one type for an address that is wrong, silent or wants a token.
        raise StartupError(f"Cannot join the Ray at {address}: {' '.join(str(error).split())[:300]}") from error
    try:
        yield
    finally:
        ignore_signals()
        ray.shutdown()


def summary(settings: Settings, cluster: dict[str, Any]) -> str:
    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{settings.port}/v1"
    models = "".join(f"Serving {model.name} at {url}\n  {shape_of(model, cluster)}\n" for model in settings.served)
    return (
        f"{models}"
        f"  Ray dashboard: {dashboard_url()} (`ray get-auth-token` prints its token)\n"
        f"  Ray's metrics: http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics\n"
        f"  Prometheus can scrape http://{host}:{settings.port}/metrics"
    )


def shape_of(model: Settings, cluster: dict[str, Any]) -> str:
    groups = [group for group in cluster["groups"] if group["model"] == model.name]
    scaling = " (from {} to {})".format(*model.group_range) if model.max_groups else ""
    shape = f"groups: {len(groups)}{scaling}, ranks: {model.options.ranks}"
    shape += f" in {model.pipeline_parallel} stages" if model.pipeline_parallel > 1 else ""
    if group := next((group for group in groups if group["state"] == "ready"), None):
        shape += (
            f", kernels: {group['kernels']}, dtype: {group['dtype']}, cache: {group['cache_tokens_total']:,} tokens"
        )
        shape += f"\n  {group['advice']}" if group.get("advice") else ""
    return shape
