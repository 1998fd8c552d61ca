"""`latentserve serve`: check, deploy, show progress, and stay until told to stop."""

import logging
import signal
import socket
import time
from typing import Any

from ray import serve
from rich.console import Console
from rich.progress import Progress

from latentserve.cluster import app
from latentserve.cluster.embedded import embedded_ray
from latentserve.cluster.language import Language
from latentserve.cluster.placement import check_room, settle
from latentserve.cluster.settings import Settings
from latentserve.workers.messages import StartupError

POLL_SECONDS = 0.25


def launch(settings: Settings, console: Console) -> None:
    interrupt_on_signals()
    check_port(settings.host, settings.port)
    Language(settings, weights=True)
    with embedded_ray() as dashboard:
        interrupt_on_signals()  # Ray has put in a handler of its own.
        settings = settle(settings)
        check_room(settings)
        group = deploy(settings, console)["groups"][0]
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        console.print(
            f"Serving {settings.name} at http://{host}:{settings.port}/v1\n"
            f"  ranks: {settings.tensor_parallel}, kernels: {group['kernels']}, dtype: {group['dtype']}, "
            f"cache: {group['cache_tokens_total']:,} tokens\n"
            f"  Ray dashboard: {dashboard} (`ray get-auth-token` prints its token)"
        )
        while True:
            signal.pause()


def deploy(settings: Settings, console: Console) -> dict[str, Any]:
    """Returns the cluster's description once every group is ready."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=quiet)
    target = serve.RunTarget(app.bind(settings), app.NAME)
    [ingress] = serve.run_many([target], wait_for_applications_running=False)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Loading weights", total=1)
        while not running():
            time.sleep(POLL_SECONDS)
        while True:
            cluster, ready = ingress.progress.remote().result()
            for group in cluster["groups"]:
                if group["error"]:
                    raise StartupError(group["error"])
            if ready:
                return dict(cluster)
            shares = [rank["loaded"] for group in cluster["groups"] for rank in group["ranks"]]
            progress.update(bar, completed=sum(shares) / max(1, len(shares)))
            time.sleep(POLL_SECONDS)


def running() -> bool:
    status = serve.status().applications[app.NAME]
    if status.status == "DEPLOY_FAILED":
        reasons = [status.message, *(deployment.message for deployment in status.deployments.values())]
        raise StartupError(f"Serve could not start the app: {max(reasons, key=len).strip().splitlines()[-1]}")
    return status.status == "RUNNING"


def check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"Cannot listen on {host} port {port} ({reason}); change --host or --port.") from error


def interrupt_on_signals() -> None:
    def interrupt(number: int, frame: object) -> None:
        for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(name, signal.SIG_IGN)  # A second one must not cut the clean-up short.
        raise KeyboardInterrupt

    for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if name != signal.SIGHUP or signal.getsignal(name) != signal.SIG_IGN:  # nohup's wish stands.
            signal.signal(name, interrupt)
