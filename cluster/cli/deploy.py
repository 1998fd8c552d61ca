"""Bringing the app on a Ray to the state that the settings describe, and taking it away."""

import contextlib
import logging
import secrets
import time
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from latentserve.cluster import app
from latentserve.cluster.errors import ApiError
from latentserve.cluster.serve.directory import Directory
from latentserve.cluster.serve.fleet_record import Change
from latentserve.cluster.serve.progress import StartProgress
from latentserve.cluster.serve.ray_private import KeyValueStore, http_address, requests_in_proxy, wait_for_proxy_up_to
from latentserve.cluster.serve.stopping import ignore_signals
from latentserve.cluster.settings import APP_NAME, PER_MODEL, Settings
from latentserve.workers.protocol.messages import VERSION
from latentserve.workers.protocol.startup import StartupError

POLL_SECONDS = 0.25
CALL_SECONDS = 30
LAST_EVENTS_SECONDS = 3  # The time after a drain for clients to read their error events.
UNANSWERED = (RayError, RayServeException, TimeoutError, ApiError)


def deploy(settings: Settings, progress: StartProgress) -> dict[str, Any]:
    """Returns the cluster's description once every group is ready. What is unchanged is left running."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    app.refuse_proxy_of_another_release()
    current = deployed()
    deployment = running_deployment()
    if current and deployment and can_roll_out(current, settings):
        change_models(current, Change(deployment, secrets.token_hex(8), settings.served), progress)
        wait_until_running(settings.stall_timeout)
        return wait_until_ready(progress, time.monotonic() + settings.recovery_timeout)
    if current:
        progress.console.print("The server's own settings have changed; draining.")
        drain(settings.drain_timeout)
    start_serve(settings)
    serve.run_many([serve.RunTarget(app.bind(settings), APP_NAME)], wait_for_applications_running=False)
    try:
        wait_until_running(settings.stall_timeout)
        return wait_until_ready(progress, patient_until=0)
    except StartupError:
        if settings.address:  # The app would go on failing, unwatched.
            ignore_signals()
            serve.delete(APP_NAME)
        raise


def can_roll_out(current: Settings, wanted: Settings) -> bool:
    """A change is written to Ray's key-value store, so it cannot bring a token that the replicas do not have."""
    return server_wide(current) == server_wide(wanted) and wanted.hub_tokens <= current.hub_tokens


def server_wide(settings: Settings) -> dict[str, Any]:
    """Returns the settings that Serve's replicas are started with. The others can change while they run."""
    return settings.model_dump(exclude=PER_MODEL | {"address", "nodes", "metrics_port"})


def running_deployment() -> str | None:
    """The deployment's name, unless it is draining."""
    with contextlib.suppress(*UNANSWERED):
        if has_ingress():
            version, name = call("deployment")
            if version != VERSION:
                raise StartupError(app.OTHER_RELEASE)
            return None if call("progress")[0]["router"]["draining"] else str(name)
    return None


def change_models(current: Settings, change: Change, progress: StartProgress) -> None:
    """Requests a change of models and waits for it. The router does the work, even if this command is stopped."""
    directory = Directory(KeyValueStore(APP_NAME), current)
    directory.set_change(change)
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
            progress.show_cluster(call("progress")[0])
        time.sleep(POLL_SECONDS)


def drain(seconds: float, waits_for_clients: bool = False) -> None:
    """Drains the app. With `waits_for_clients`, unread responses and uploads also get that long to finish."""
    deadline = time.monotonic() + seconds + LAST_EVENTS_SECONDS
    with contextlib.suppress(*UNANSWERED):  # An app that cannot answer has nothing to finish.
        call("drain", seconds, timeout=seconds + CALL_SECONDS)
        while waits_for_clients and time.monotonic() < deadline and has_requests():
            time.sleep(POLL_SECONDS)
        time.sleep(2 * POLL_SECONDS)  # Let the last events leave the proxy.


def has_requests() -> bool:
    try:
        return requests_in_proxy(LAST_EVENTS_SECONDS) > 0
    except UNANSWERED as error:
        return isinstance(error, TimeoutError)  # A proxy that is slow to answer is busy.


def has_ingress() -> bool:
    """Whether an ingress replica is running. Without one, as early in a start, a call waits for its whole timeout."""
    with contextlib.suppress(*UNANSWERED, KeyError):
        states = serve.status().applications[APP_NAME].deployments[app.Ingress.__name__].replica_states
        return any(count and state not in ("STARTING", "STOPPING") for state, count in states.items())
    return False


def retire() -> bool:
    """Drains the app and deletes it. Returns False if there was no app."""
    if APP_NAME not in serve.status().applications:
        return False
    if has_ingress():
        drain((deployed() or Settings.model_construct()).drain_timeout)
    serve.delete(APP_NAME)
    return True


def deployed() -> Settings | None:
    """Returns the running app's settings. Those of another protocol version cannot be read."""
    with contextlib.suppress(*UNANSWERED):
        if APP_NAME in serve.status().applications and call("deployment")[0] == VERSION:
            return call("settings")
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
    wait_for_proxy_up_to(settings.stall_timeout)
    if serve.status().proxies:
        return
    try:
        serve.start("HeadOnly", {"host": settings.host, "port": settings.port}, logging_config=quiet)
    except (RayError, TimeoutError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise StartupError(f"Serve's proxy did not start ({reason}); check --host and --port.") from error


def wait_until_ready(progress: StartProgress, patient_until: float) -> dict[str, Any]:
    """Waits for enough ready groups. A group's error ends the wait, unless the group may still be recovering."""
    while True:
        with contextlib.suppress(*UNANSWERED):
            cluster, connected = call("progress")
            errors = [group["error"] for group in cluster["groups"] if group["error"]]
            if errors and time.monotonic() > patient_until:
                raise StartupError(errors[0])
            if connected and has_enough_groups(cluster):
                return dict(cluster)
            progress.show_cluster(cluster)
        time.sleep(POLL_SECONDS)


def has_enough_groups(cluster: dict[str, Any]) -> bool:
    """Whether each model has its prefill groups and its minimum of others. Further ones may wait long for a node."""
    ready = {group["number"] for group in cluster["groups"] if group["state"] == "ready"}
    return all(
        len(ready.intersection(model["groups"])) >= max(model["min_groups"], bool(model["groups"]))
        and ready.issuperset(model["prefill_groups"])
        for model in cluster["models"]
    )


def wait_until_running(patience: float) -> None:
    """Waits for the app to run. A busy replica may miss health checks, so Serve reports a failure but replaces it."""
    forgiven_until = 0.0
    while (status := serve.status().applications[APP_NAME]).status != "RUNNING":
        deployments = status.deployments.values()
        triggers = {each.status_trigger for each in deployments if each.status == "DEPLOY_FAILED"}
        if triggers == {"HEALTH_CHECK_FAILED"}:
            forgiven_until = forgiven_until or time.monotonic() + patience
        if status.status == "DEPLOY_FAILED" and (
            any(trigger != "HEALTH_CHECK_FAILED" for trigger in triggers) or time.monotonic() > forgiven_until
        ):
            reason = max([status.message, *(each.message for each in deployments)], key=len)
            raise StartupError(f"Serve could not start the app: {reason.strip().splitlines()[-1]}")
        time.sleep(POLL_SECONDS)
