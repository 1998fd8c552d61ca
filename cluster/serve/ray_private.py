"""All that we use of Ray beyond its public API. Each has a test, and pyproject.toml allows the tested release alone.

Ray reads its variables as it is imported, so the functions here import it late.
"""

import contextlib
import functools
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

from starlette.types import ASGIApp, Scope

HEAD_RESOURCE = "node:__internal_head__"
PROXYS_OWN_PATHS = ("/-/healthz", "/-/routes")
REMEMBERED_PATHS = 256
SERVES_OWN_WARNING = "This API is deprecated"  # Serve's own use of Ray sets this one off.
RETRY_NOTICE = "so the task will be retried. Error: "

# For a Ray of the server's own. deploy/node.sh has those for a cluster.
EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite the name, this is what keeps Ray on loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    # Ray would start an idle Python for every core, and none could become one of ours.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # A forked agent is not the raylet's child.
    "RAY_worker_niceness": "0",  # Ray would put the ranks behind every other program.
    "RAY_memory_monitor_refresh_ms": "0",  # It would kill a rank whose weights fit, once 95% of the memory is used.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",  # Busy cores miss the default, and each miss is a warning.
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "0.1",  # A dead proxy is replaced after three checks, not 10 s apart.
    # By default each of these wakes ten times a second, and takes a core from a rank for a moment.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "latentserve.cluster.proxy.middleware",
    "PYTHONWARNINGS": f"ignore:{SERVES_OWN_WARNING}",
}

REPLICA_ENVIRONMENT = {
    # By default every message moves between threads, and each crossing costs more than the work on either side.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}

# An attempt to reach a Ray takes 40 s to fail, and the default is 20. This variable counts them, despite its name.
JOIN_ONCE = {"RAY_gcs_server_port_wait_time_s": "1"}
SHOW_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}  # For an actor.

RAYLETS_COMMANDS = ("--python_worker_command", "--dashboard_agent_command", "--runtime_env_agent_command")
ONCE_STDIN_CLOSES = ("sh", "-c", 'read line; exec "$@"', "sh")
READ_AT_START = ("PYTHON", "LD_", "RAY_")  # The beginnings of the variables that a forked process gets too late.


def metrics_on(port: int) -> dict[str, Any]:
    """Returns the `ray.init` arguments that export Ray's metrics on this port."""
    return {"_metrics_export_port": port}


def start_deadlines(seconds: float) -> dict[str, str]:
    """Variables for a Ray of the server's own. Busy cores or a slow disk miss the defaults of a minute or less."""
    whole = math.ceil(seconds)
    return {
        "RAY_agent_register_timeout_ms": str(min(1000 * whole, 2**31 - 1)),
        "RAY_worker_register_timeout_seconds": str(whole),
        "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(whole),
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": str(whole),
    }


@contextlib.contextmanager
def waiting_for_node(may_come: Callable[[], bool]) -> Iterator[None]:
    """Makes `ray.init` wait for its raylet while `may_come()`. Ray allows 30 s, and has no setting for that."""
    from ray._private import services

    get_node = services.get_node

    def get_patiently(*arguments: Any) -> Any:
        while may_come():
            with contextlib.suppress(RuntimeError):
                return get_node(*arguments)
            time.sleep(0.05)
        raise TimeoutError("its raylet did not come up")

    with mock.patch.object(services, "get_node", get_patiently):
        yield


@contextlib.contextmanager
def launching_with(prefix: list[str], dashboard_port: int) -> Iterator[Callable[[], None]]:
    """Puts `prefix` before the command of each Python that `ray.init` starts, and of each that its raylet ever starts.

    The dashboard is listed at that port, but is held back. Yields the function that lets it start.
    """
    from ray._private import ray_constants, services
    from ray.experimental.internal_kv import _internal_kv_put

    start = services.start_ray_process
    held = contextlib.ExitStack()

    def prefixed(word: str) -> str:
        flag, _, command = word.partition("=")
        return f"{flag}={subprocess.list2cmdline(prefix)} {command}" if flag in RAYLETS_COMMANDS else word

    def start_prefixed(command: list[str], kind: str, **options: Any) -> Any:
        command = [*prefix, *command] if command[0] == sys.executable else list(map(prefixed, command))
        if kind != ray_constants.PROCESS_TYPE_DASHBOARD:
            return start(command, kind, **options)
        address = f"127.0.0.1:{dashboard_port}"  # `ray.init` would wait for the dashboard to write this.
        _internal_kv_put(ray_constants.DASHBOARD_ADDRESS, address, namespace=ray_constants.KV_NAMESPACE_DASHBOARD)
        started = start([*ONCE_STDIN_CLOSES, *command], kind, pipe_stdin=True, **options)
        held.enter_context(started.process.stdin)
        return started

    with mock.patch.object(services, "start_ray_process", start_prefixed):
        yield held.close


def listed_dashboard_port() -> int:
    from ray._private.ray_constants import DASHBOARD_ADDRESS, KV_NAMESPACE_DASHBOARD
    from ray.experimental.internal_kv import _internal_kv_get

    return int(_internal_kv_get(DASHBOARD_ADDRESS, namespace=KV_NAMESPACE_DASHBOARD).rpartition(b":")[2])


def prepare_fork(command: Sequence[str]) -> list[str]:
    """Sets this process up for a command of Ray's. Returns its script and arguments, unless it needs a new Python."""
    from ray import _raylet

    arguments = [word for word in command[1:] if word != "-u"]
    if arguments[0].endswith("/setup_worker.py"):
        arguments = prepare_worker(arguments[1:])
    elif arguments[0].endswith("/dashboard/agent.py"):
        import psutil
        from ray.dashboard.modules.reporter.reporter_agent import ReporterAgent

        raylet = psutil.Process(int(os.environ["RAY_RAYLET_PID"]))  # The agent would look among its ancestors.
        ReporterAgent._get_raylet_proc = lambda self: raylet  # type: ignore[method-assign]
    if not (arguments and arguments[0].endswith(".py")):
        return []
    _raylet.setproctitle(f"ray::{os.path.basename(arguments[0])}")  # type: ignore[attr-defined]
    return arguments


def prepare_worker(arguments: list[str]) -> list[str]:
    """Applies a worker's runtime environment, if that has only variables. Returns the remaining arguments, or none."""
    from ray._private.runtime_env.context import RuntimeEnvContext
    from ray._private.utils import update_envs
    from ray._private.workers.setup_worker import parser
    from ray.serve._private import constants_utils, replica

    own, remaining = parser.parse_known_args(arguments)
    context = RuntimeEnvContext.deserialize(own.serialized_runtime_env_context or "{}")
    names = context.env_vars.keys() - REPLICA_ENVIRONMENT.keys() - SHOW_ALL_GPUS.keys()
    if vars(context) != vars(RuntimeEnvContext(env_vars=context.env_vars)):
        return []
    if any(name.startswith(READ_AT_START) for name in names):
        return []
    update_envs(context.env_vars)
    in_thread = constants_utils.get_env_bool("RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD", "1")
    replica.RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD = in_thread
    return remaining


def set_titles_with(set_title: Callable[[str], None]) -> None:
    """Replaces the function that names Ray's workers in `ps`. Ray's own does nothing once a title has been set."""
    from ray import _raylet

    _raylet.setproctitle = set_title  # type: ignore[attr-defined]


def wait_for_proxy_up_to(seconds: float) -> None:
    """Serve would give its proxy 60 s to start, and has no setting for that."""
    from ray.serve._private import api, client

    api.HTTP_PROXY_TIMEOUT = client.HTTP_PROXY_TIMEOUT = max(client.HTTP_PROXY_TIMEOUT, math.ceil(seconds))


def object_store_in(folder: str) -> dict[str, Any]:
    """Returns the `ray.init` arguments that put the object store in this folder."""
    return {"_plasma_directory": folder}


def requests_in_proxy(timeout: float) -> int:
    """How many responses Serve's proxies have yet to finish writing."""
    return sum(ask_proxies(lambda actor: actor.http_proxy._ongoing_requests, timeout))


def ask_proxies(question: Callable[[Any], Any], timeout: float) -> list[Any]:
    """Calls the function in the process of each of Serve's proxies, with the proxy's actor."""
    import ray
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client
    proxies = ray.get(client._controller.get_proxies.remote(), timeout=timeout).values()
    return ray.get([proxy.__ray_call__.remote(question) for proxy in proxies], timeout=timeout)


def seconds_until_node_stops() -> float | None:
    """Returns None unless Ray is draining this process's node, as it does when `ray start --block` gets SIGTERM."""
    import ray
    from ray._private.state import state

    deadline = state.get_draining_nodes().get(ray.get_runtime_context().get_node_id())
    if deadline is None:
        return None
    return deadline / 1000 - time.time() if deadline else math.inf


def dashboard_url() -> str | None:
    from ray._private.worker import get_dashboard_url

    return f"http://{address}" if (address := get_dashboard_url()) else None


def forward_logs_to(show: Callable[[str, int | None, Iterable[str]], None]) -> None:
    """Sends workers' logs to `show`, with each process's name and ID. Call this before `ray.init`.

    Ray would put a prefix before each line, fold those that look alike, and obey markers that a client can spell.
    It also announces a retry of each call that a rank's death cuts off. The router reports the death, if it is news.
    """
    from ray._private import worker

    def forward(batch: dict[str, Any], ignore_prefix: bool) -> None:
        pid = str(batch.get("pid"))  # Ray's own processes have a name here.
        lines = worker.filter_autoscaler_events(batch["lines"]) if pid == "autoscaler" else batch["lines"]
        if pid.isdigit():
            show(batch.get("actor_name") or "ray", int(pid), lines)
        else:
            show(pid, None, [line for line in lines if RETRY_NOTICE not in line])

    worker.print_to_stdstream = forward  # type: ignore[assignment]


def listen_on_node_alone() -> None:
    """Binds a replica's gRPC port to the node's address. Serve would use every interface, and has no setting."""
    import ray
    from ray.serve._private import replica

    host = ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address_: add_port(server, address)


def set_proxy_protocol(protocol: type) -> None:
    """Sets uvicorn's `http`, which Serve cannot. Call it from the proxy's callback, before uvicorn starts."""
    from uvicorn.config import HTTP_PROTOCOLS

    HTTP_PROTOCOLS["auto"] = f"{protocol.__module__}:{protocol.__name__}"


def set_proxy_server(server: type) -> None:
    """Replaces `uvicorn.Server`, which Serve looks up as it starts the proxy. Call it from the proxy's callback."""
    import uvicorn

    uvicorn.Server = server  # type: ignore[misc,assignment]


def http_address() -> tuple[str, int]:
    """Where Serve's proxy listens. That is settled once for the cluster, when Serve starts."""
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client
    return str(client.http_config.host or "127.0.0.1"), client.http_config.port


class KeyValueStore:
    """An app's part of the head's store, which outlives every actor. Each call waits for the head."""

    def __init__(self, app: str) -> None:
        from ray.experimental import internal_kv

        self.store = internal_kv
        self.prefix = f"latentserve/{app}/"

    def get(self, key: str) -> bytes | None:
        return self.store._internal_kv_get(self.prefix + key)

    def put(self, key: str, value: bytes) -> None:
        self.store._internal_kv_put(self.prefix + key, value)

    def add(self, key: str, value: bytes) -> bool:
        """Adds a key, or returns False if it exists. If several callers race, one wins."""
        return not self.store._internal_kv_put(self.prefix + key, value, overwrite=False)

    def delete(self, key: str) -> None:
        self.store._internal_kv_del(self.prefix + key)

    def keys(self, start: str) -> list[str]:
        return [key.decode().removeprefix(self.prefix) for key in self.store._internal_kv_list(self.prefix + start)]


@dataclass(frozen=True, slots=True)
class ServeRoute:
    """Where Serve's proxy would send a request."""

    prefix: str
    handle: Any

    @property
    def store(self) -> KeyValueStore:
        return KeyValueStore(self.handle.app_name)

    def replicas(self) -> list[str]:
        """Returns the IDs of the running replicas. The controller takes one off this list before it stops it."""
        router = self.handle._router._asyncio_router._request_router
        return [replica.unique_id for replica in list(router.curr_replicas)] if router else []


class ServeProxy:
    """The routes and the metrics of Serve's proxy, for requests that do not go through its handles."""

    def __init__(self, app: Any) -> None:
        from ray.serve._private.http_util import parse_request_timeout_header

        self.app = app
        self.parse_timeout = parse_request_timeout_header
        self.pattern_of = functools.lru_cache(REMEMBERED_PATHS)(self._pattern_of)

    def route_of(self, scope: Scope) -> ServeRoute | None:
        """Returns the request's route, or None for a WebSocket and for what the proxy answers by itself."""
        path = scope["path"].removeprefix(scope["root_path"])
        if scope["type"] != "http" or path in PROXYS_OWN_PATHS:
            return None
        found = self.app.proxy_router.match_route(path)
        return ServeRoute(*found[:2]) if found else None

    def timeout_of(self, scope: Scope) -> float | None:
        """Serve's `request_timeout_s`, or its header for the same."""
        return self.parse_timeout(dict(scope["headers"]), self.app.request_timeout_s)

    @contextlib.contextmanager
    def count(self, route: ServeRoute, scope: Scope, status: Callable[[], int]) -> Iterator[None]:
        """Counts a request for the dashboard, and so that Serve does not take a busy proxy for a drained one."""
        started = time.monotonic()
        self.app._ongoing_requests_start()
        try:
            yield
        finally:
            self.app._ongoing_requests_end()
            self.app._proxy_metrics.record_request(
                route=self.pattern_of(route.prefix, scope["method"], scope["root_path"], scope["path"]),
                method=scope["method"],
                application=route.handle.app_name,
                status_code=str(status()),
                latency_ms=1e3 * (time.monotonic() - started),
                is_error=status() >= 400,
                deployment_name=route.handle.deployment_name,
            )

    def _pattern_of(self, prefix: str, method: str, root_path: str, path: str) -> str:
        return str(self.app.proxy_router.match_route_pattern(prefix, bare_scope(method, root_path, path)))


def wrap_proxy(app: Any, wrap: Callable[[ServeProxy], ASGIApp]) -> Any:
    """Wraps Serve's proxy from the first middleware, whose `app` is the X-Request-ID layer. That stays outside."""
    app._app = wrap(ServeProxy(app._app))
    return app


class ServeReplica:
    """The metrics of the replica that this process is, for requests that do not come through Serve's handles."""

    def __init__(self) -> None:
        from ray._private.worker import global_worker
        from ray.serve._private.common import RequestMetadata

        self.replica = global_worker.actors[global_worker.actor_id]._replica_impl
        self.metadata = RequestMetadata("", "")
        self.pattern_of = functools.lru_cache(REMEMBERED_PATHS)(self._pattern_of)

    @contextlib.contextmanager
    def count(self, scope: Scope) -> Iterator[None]:
        """Counts a request for the dashboard, and so that a replica that Serve stops waits for it."""
        metrics = self.replica._metrics_manager
        started = time.monotonic()
        failure = None
        metrics.inc_num_ongoing_requests(self.metadata)
        try:
            yield
        except BaseException as error:
            failure = type(error).__name__
            raise
        finally:
            metrics.dec_num_ongoing_requests(self.metadata)
            metrics.record_request_metrics(
                route=self.pattern_of(scope["method"], scope["root_path"], scope["path"]),
                latency_ms=1e3 * (time.monotonic() - started),
                is_error=failure is not None,
                exception_type=failure,
            )

    def _pattern_of(self, method: str, root_path: str, path: str) -> str:
        return str(self.replica._determine_http_route(bare_scope(method, root_path, path)))


def bare_scope(method: str, root_path: str, path: str) -> Scope:
    return {"type": "http", "method": method, "root_path": root_path, "path": path, "headers": []}
