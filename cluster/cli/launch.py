"""`latentserve serve` and `stop`: check, join or start a Ray, deploy, and stay until told to stop."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray
from rich.console import Console

from latentserve.cluster.cli import deploy, preflight
from latentserve.cluster.cli.summary import summary
from latentserve.cluster.observability.forwarding import Forwarder, JsonNotices
from latentserve.cluster.router.placement import Placement, check_room, groups_per_node, node_resources, settle
from latentserve.cluster.serve.embedded import EmbeddedRay
from latentserve.cluster.serve.pinning import pinned
from latentserve.cluster.serve.progress import ACTIVITIES, StartProgress
from latentserve.cluster.serve.ray_private import JOIN_ONCE, forward_logs_to
from latentserve.cluster.serve.stopping import ignore_signals, interrupt_on_signals, until_ctrl_c
from latentserve.cluster.settings import APP_NAME, Settings
from latentserve.workers.inspection import bytes_downloaded
from latentserve.workers.protocol.heap import trim_memory
from latentserve.workers.protocol.logs import log_variables, start_logging
from latentserve.workers.protocol.polling import polling
from latentserve.workers.protocol.startup import StartupError

POLL_SECONDS = 0.1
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
    try:
        run_server(settings, console, detach)
    except OSError as error:
        raise StartupError(preflight.system_fault(error)) from error


def run_server(settings: Settings, console: Console, detach: bool) -> None:
    if not settings.address and (detach or settings.nodes > 1):
        raise StartupError("--detach and --nodes need a Ray that outlives this command; give its --address.")
    preflight.check_listeners(settings)
    settings = preflight.with_keys_checked(settings)
    progress = StartProgress(console)
    with progress, polling(download_watcher(settings, progress), interval=1):  # Both end before the fork.
        settings = settings.with_each_model(pinned)
    with contextlib.ExitStack() as stack:
        wait_for_checks = stack.enter_context(preflight.slow_checks(settings))
        own_ray = None if settings.address else EmbeddedRay(stack)
        stack.enter_context(progress)
        with polling(lambda: progress.show("Starting Ray and checking the model", only_if_slow=True), POLL_SECONDS):
            if own_ray:
                variables = log_variables(settings.log_level, settings.log_format)
                own_ray.start(settings.port, settings.metrics_port, variables, max(60, settings.stall_timeout))
            if settings.address:
                stack.enter_context(joined(settings.address, logs=not detach))
            interrupt_on_signals()  # Ray has installed its own handler.
            quantizations = wait_for_checks()
        wait_for_nodes(settings, console)
        settings = settle(settings)
        check_fit(settings, console)
        if settings.ingress_replicas > 1 and len(node_resources()) > 1 and not settings.database_url:
            console.print("Every ingress replica stays on the head, with SQLite's file; --database-url spreads them.")
        ranks = [] if settings.address else start_ranks(settings)  # An existing Ray may have ranks running already.
        serve(settings, progress, ranks, quantizations, detach)


def download_watcher(settings: Settings, progress: StartProgress) -> Callable[[], None]:
    """Returns a callback that shows the command's downloads: a model's small files, and all of the demo model."""

    def downloaded() -> int:
        return sum(bytes_downloaded(model.options) for model in settings.served)

    def look() -> None:
        if (count := downloaded()) > before:
            progress.show_download(count)
        else:
            progress.show("Finding the model", only_if_slow=True)

    before = downloaded()
    return look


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
    """Checks that the groups fit. With --max-groups, a model may count on nodes that Ray's autoscaler will add."""
    models = [model for model in settings.served if not (model.max_groups and settings.address)]
    check_room([(model, model.first_groups) for model in models])
    for model in models:
        check_room([(model, 1)])
    try:
        check_room([(model, model.group_range[1]) for model in settings.served])
    except StartupError:
        console.print("The cluster cannot hold --max-groups today. A group with no room waits for Ray to add a node.")


def start_ranks(settings: Settings) -> list[Any]:
    """Starts the ranks early, so that they load while Serve starts. The router adopts them."""
    groups = [group for model in settings.served for group in model.each_group(model.first_groups)]
    placements = [Placement(APP_NAME, n, model, groups_per_node(model, len(groups))) for n, model in enumerate(groups)]
    return [rank for placement in placements for rank in asyncio.run(placement.create(restarts=0))]


def rank_watcher(ranks: list[Any], progress: StartProgress) -> Callable[[], None]:
    """Returns a callback that polls the ranks. Each poll renews their lease, however long Serve takes to start."""
    asked: list[Any] = [None] * len(ranks)
    statuses: list[dict[str, Any]] = [{"stage": "starting", "loaded": 0} for _ in ranks]

    def look() -> None:
        for number, rank in enumerate(ranks):
            asked[number] = asked[number] or rank.report_status.remote().future()
        concurrent.futures.wait(asked, timeout=POLL_SECONDS)
        for number, answer in enumerate(asked):
            if answer.done() and not answer.exception():  # The router reports a dead rank, which is not asked again.
                statuses[number] = dataclasses.asdict(answer.result())
                asked[number] = None
        progress.show_ranks(statuses)
        if not any(status["stage"] in ACTIVITIES for status in statuses):
            progress.show("Waiting for Ray Serve", only_if_slow=not ranks)

    return look


def serve(
    settings: Settings, progress: StartProgress, ranks: list[Any], quantizations: dict[str, str | None], detach: bool
) -> None:
    with polling(rank_watcher(ranks, progress), POLL_SECONDS):
        try:
            cluster = deploy.deploy(settings, progress)
        except KeyboardInterrupt as interrupt:
            return None if detach else shut_down(settings, interrupt)
    try:
        progress.close()
        trim_memory()
        progress.console.print(summary(settings, cluster, quantizations))
        while not detach:
            time.sleep(1)  # A signal that another thread receives would not end a longer wait.
    except KeyboardInterrupt as interrupt:
        if not detach:
            shut_down(settings, interrupt)


def shut_down(settings: Settings, interrupt: KeyboardInterrupt) -> None:
    has_drained = False
    with until_ctrl_c():
        if deploy.has_ingress():
            if interrupt.args == (signal.SIGINT,) and deploy.has_requests():
                log.warning("Requests have %g s to end; press Ctrl-C again to end them now.", settings.drain_timeout)
            deploy.drain(settings.drain_timeout, waits_for_clients=not settings.address)
        has_drained = True
    if not has_drained:
        deploy.drain(0, waits_for_clients=not settings.address)
    if settings.address:
        deploy.retire()


def stop(address: str, console: Console) -> None:
    with joined(address, logs=False):
        console.print("Drained and removed." if deploy.retire() else "Nothing was being served.")


@contextlib.contextmanager
def joined(address: str, logs: bool) -> Iterator[None]:
    os.environ.update(JOIN_ONCE | os.environ)
    try:
        ray.init(address=address, namespace="latentserve", logging_level=logging.WARNING, log_to_driver=logs)
    except Exception as error:  # Ray has no one type for an address that is wrong, silent or wants a token.
        raise StartupError(f"Cannot join the Ray at {address}: {' '.join(str(error).split())[:300]}") from error
    try:
        yield
    finally:
        ignore_signals()
        ray.shutdown()
