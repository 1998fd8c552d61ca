"""`latentserve serve` and `stop`: check, join or start a Ray, deploy, and stay until told to stop."""

import contextlib
import logging
import signal
import socket
from collections.abc import Iterator
from typing import Any

import huggingface_hub
import ray
from pydantic import SecretStr
from rich.console import Console

from latentserve.cluster import deploy
from latentserve.cluster.embedded import embedded_ray
from latentserve.cluster.errors import ApiError
from latentserve.cluster.language import Language
from latentserve.cluster.placement import check_room, node_resources, settle
from latentserve.cluster.settings import Settings
from latentserve.cluster.store.database import Store
from latentserve.workers.messages import StartupError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def launch(settings: Settings, console: Console, detach: bool) -> None:
    if not settings.address and (detach or settings.nodes > 1):
        raise StartupError("--detach and --nodes need a Ray that outlives this command; give its --address.")
    interrupt_on_signals()
    settings.check_access(settings.host)
    if not settings.address:
        check_port(settings.host, settings.port)
        if settings.metrics_port:
            check_port("127.0.0.1", settings.metrics_port, "--metrics-port")
    if settings.database_url or not settings.address:
        check_store(settings)
    settings = pinned(settings)
    with joined(settings.address, logs=not detach) if settings.address else embedded_ray(settings.metrics_port):
        interrupt_on_signals()  # Ray has put in a handler of its own.
        deploy.wait_for_nodes(settings, console)
        settings = settle(settings)
        check_room(settings, settings.groups)
        if settings.ingress_replicas > 1 and len(node_resources()) > 1 and not settings.database_url:
            console.print("Every ingress replica stays on the head, with SQLite's file; --database-url spreads them.")
        try:
            console.print(summary(settings, deploy.deploy(settings, console)))
            while not detach:
                signal.pause()
        except KeyboardInterrupt as interrupt:
            if not detach:
                deploy.drain(0 if interrupt.args == (signal.SIGINT,) else settings.drain_timeout)
            if settings.address and not detach:
                deploy.retire()


def pinned(settings: Settings) -> Settings:
    """Check the model, and settle what other machines and later rebuilds would see otherwise."""
    if commit := Language(settings, weights=not settings.address).model.commit:
        token = settings.hf_token or ((own := huggingface_hub.get_token()) and SecretStr(own))
        return settings.model_copy(update={"revision": commit, "hf_token": token})
    return settings


def check_store(settings: Settings) -> None:
    try:
        (store := Store(settings)).transact(bool)
    except ApiError as error:
        place = "--database-url" if settings.database_url else f"--data-dir {settings.data_folder}"
        raise StartupError(f"{error} It is at {place}.") from error
    store.engine.dispose()


def stop(address: str, console: Console) -> None:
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
        ray.shutdown()


def summary(settings: Settings, cluster: dict[str, Any]) -> str:
    group, here = cluster["groups"][0], ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return (
        f"Serving {settings.name} at http://{host}:{settings.port}/v1\n"
        f"  groups: {len(cluster['groups'])}, ranks: {settings.tensor_parallel}, kernels: {group['kernels']}, "
        f"dtype: {group['dtype']}, cache: {group['cache_tokens_total']:,} tokens\n"
        f"  Ray dashboard: http://{ray._private.worker.get_dashboard_url()} (`ray get-auth-token` prints its token)\n"
        f"  metrics: http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics"
    )


def check_port(host: str, port: int, flags: str = "--host or --port") -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"Cannot listen on {host} port {port} ({reason}); change {flags}.") from error


def interrupt_on_signals() -> None:
    def interrupt(number: int, frame: object) -> None:
        for name in SIGNALS:
            signal.signal(name, signal.SIG_IGN)  # A second one must not cut the clean-up short.
        raise KeyboardInterrupt(number)

    for name in SIGNALS:
        if name != signal.SIGHUP or signal.getsignal(name) != signal.SIG_IGN:  # nohup's wish stands.
            signal.signal(name, interrupt)
