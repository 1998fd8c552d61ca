"""Bringing the app on a Ray to the state that the settings describe, and taking it away."""

import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from rich.console import Console
from rich.progress import Progress

from latentserve.cluster.errors import ApiError
from latentserve.cluster.serve import app
from latentserve.cluster.serve.directory import Directory
from latentserve.cluster.serve.fleet_record import Change
from latentserve.cluster.serve.ray_private import KeyValueStore, http_address
from latentserve.cluster.serve.settings import APP_NAME, PER_MODEL, Settings
from latentserve.cluster.serve.stopping import ignore_signals
from latentserve.workers.protocol.messages import VERSION
from latentserve.workers.protocol.startup import StartupError

POLL_SECONDS = 0.25
CALL_SECONDS = 30
UNANSWERED = (RayError, RayServeException, TimeoutError, ApiError)


def deploy(settings: Settings, console: Console) -> dict[str, Any]:
    """Returns the cluster's description once every group is ready. What is unchanged is left running."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    current = deployed()
    if current and server_wide(current) == server_wide(settings) and (deployment := running_deployment()):
        change_models(Change(deployment, secrets.token_hex(8), settings.served), console)
        return wait_until_ready(console, time.monotonic() + settings.recovery_timeout)
    if current or is_serving():
        console.print("The server's own settings have changed; draining.")
        drain(settings.drain_timeout)
    start_serve(settings)
    serve.run_many([serve.RunTarget(app.bind(settings), APP_NAME)], wait_for_applications_running=False)
    try:
        return wait_until_ready(console, patient_until=0)
    except StartupError:
        if settings.address:  # It would go on failing, unwatched.
            ignore_signals()
            serve.delete(APP_NAME)
        raise


def server_wide(settings: Settings) -> dict[str, Any]:
    """What Serve's replicas are started with. Any other setting can change under them."""
    return settings.model_dump(exclude=PER_MODEL | {"address", "nodes", "metrics_port"})


def running_deployment() -> str | None:
    """Its name, if it is of this release and is not draining."""
    with contextlib.suppress(*UNANSWERED):
        version, name = call("deployment")
        if version == VERSION and not call("progress")[0]["router"]["draining"]:
            return str(name)
    return None


def change_models(change: Change, console: Console) -> None:
    """The router does the work, and goes on with it if this command is stopped."""
    directory = Directory(KeyValueStore(APP_NAME))
    directory.set_change(change)
    with progress_bar(console) as show:
        while True:
            fleet = directory.fleet()
            if fleet and fleet.change.id == change.id and fleet.change.error:
                raise StartupError(f"The old groups go on serving, as a new one did not start. {fleet.change.error}")
            if fleet and fleet.change.id == change.id and not fleet.change.fallback:
                return
            latest = directory.change()
            if not (latest and latest.id == change.id) or (fleet and fleet.deployment != change.deployment):
                raise StartupError("Another command has changed or removed the app meanwhile.")
            with contextlib.suppress(*UNANSWERED):
                show(call("progress")[0])
            time.sleep(POLL_SECONDS)


def drain(seconds: float) -> None:
    with contextlib.suppress(*UNANSWERED):  # What cannot answer has nothing to finish.
        call("drain", seconds, timeout=seconds + CALL_SECONDS)
        time.sleep(2 * POLL_SECONDS)  # For the last events to leave the proxy.


def retire() -> bool:
    """Drain the app and delete it. False if there was none."""
    if APP_NAME not in serve.status().applications:
        return False
    if current := deployed():
        drain(current.drain_timeout)
    elif is_serving():
        drain(Settings.model_fields["drain_timeout"].default)
    serve.delete(APP_NAME)
    return True


def is_serving() -> bool:
    """Another release may be, though its settings cannot be read."""
    status = serve.status().applications.get(APP_NAME)
    return bool(status and status.status == "RUNNING")


def deployed() -> Settings | None:
    with contextlib.suppress(*UNANSWERED):
        return call("settings") if APP_NAME in serve.status().applications else None
    return None


def call(method: str, *arguments: Any, timeout: float = CALL_SECONDS) -> Any:
    return getattr(serve.get_app_handle(APP_NAME), method).remote(*arguments).result(timeout_s=timeout)


def start_serve(settings: Settings) -> None:
    status = serve.status()
    taken = http_address() if status.proxies else None
    if taken and taken != (settings.host, settings.port):
        if status.applications.keys() - {APP_NAME}:
            raise StartupError(f"Serve has other apps on {taken[0]} port {taken[1]}; give the same --host and --port.")
        serve.shutdown()
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    if not serve.status().proxies:
        serve.start("HeadOnly", {"host": settings.host, "port": settings.port}, logging_config=quiet)


def wait_until_ready(console: Console, patient_until: float) -> dict[str, Any]:
    """A group's error ends the wait, unless the group may still be recovering."""
    with progress_bar(console) as show:
        while not running():
            time.sleep(POLL_SECONDS)
        while True:
            with contextlib.suppress(*UNANSWERED):
                cluster, connected = call("progress")
                errors = [group["error"] for group in cluster["groups"] if group["error"]]
                if errors and time.monotonic() > patient_until:
                    raise StartupError(errors[0])
                if connected and has_enough_groups(cluster):
                    return dict(cluster)
                show(cluster)
            time.sleep(POLL_SECONDS)


def has_enough_groups(cluster: dict[str, Any]) -> bool:
    """Beyond a model's minimum, a group may wait a long time for its node."""
    ready = {group["number"] for group in cluster["groups"] if group["state"] == "ready"}
    return all(
        len(ready.intersection(model["groups"])) >= max(model["min_groups"], bool(model["groups"]))
        for model in cluster["models"]
    )


@contextlib.contextmanager
def progress_bar(console: Console) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that shows a cluster's slowest rank."""
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Starting", total=1)

        def show(cluster: dict[str, Any]) -> None:
            if ranks := [rank for group in cluster["groups"] for rank in group["ranks"]]:
                slowest = min(ranks, key=lambda rank: (rank["loaded"], rank["downloaded_bytes"]))
                progress.update(bar, description=stage_of(slowest), completed=slowest["loaded"])

        yield show


def stage_of(rank: dict[str, Any]) -> str:
    if rank["stage"] == "downloading":
        return f"Downloading ({rank['downloaded_bytes'] / 1e9:.1f} GB)"
    return str(rank["stage"]).capitalize()


def running() -> bool:
    status = serve.status().applications[APP_NAME]
    if status.status == "DEPLOY_FAILED":
        reasons = [status.message, *(deployment.message for deployment in status.deployments.values())]
        raise StartupError(f"Serve could not start the app: {max(reasons, key=len).strip().splitlines()[-1]}")
    return status.status == "RUNNING"
