"""What can be checked of Ray's private names with no Ray running. The tiny server's tests check the rest."""

import inspect
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import ray
import uvicorn
from packaging.requirements import Requirement
from paths import ROOT
from servers import COMMAND, free_port

from latentserve.cluster.serve import ray_private
from latentserve.cluster.serve.upgrades import DecliningProtocol

# Ray documents the variables for its token, its temporary folder and its memory monitor.
PRIVATE = re.compile(
    r"\bray\.[\w.]*\b_\w|from ray\b.* import _|from ray\.(_|[\w.]*\._|experimental)|\"RAY_(?!AUTH|TMPDIR|memory_)"
)


def test_no_other_module_uses_a_private_name_or_variable():
    sources = [path for folder in ("cluster", "workers") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in sources if PRIVATE.search(path.read_text())] == ["ray_private.py"]


def test_the_package_allows_only_the_release_of_ray_that_is_tested():
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    [allowed] = [each.specifier for each in requirements if each.name == "ray"]
    major, minor = map(int, ray.__version__.split(".")[:2])
    assert [f"{major}.{minor + step}.0" in allowed for step in (-1, 0, 1)] == [False, True, False]


@pytest.fixture(scope="module")
def words_in_ray():
    """Of its Python, and of the settings that are compiled into it."""
    folder = Path(ray.__file__).parent
    paths = [
        folder / "_private",
        folder / "_common",
        folder / "serve",
        folder / "dashboard/consts.py",
        folder / "_raylet.so",
    ]
    pattern = "|".join(re.sub("^RAY_(?=[a-z])", "(RAY_)?", name) for name in VARIABLES)
    return set(subprocess.run(["grep", "-rhoaE", pattern, *paths], capture_output=True, text=True).stdout.split())


ENVIRONMENTS = ray_private.EMBEDDED_ENVIRONMENT | ray_private.REPLICA_ENVIRONMENT | ray_private.SHOW_ALL_GPUS
VARIABLES = [name for name in ENVIRONMENTS | ray_private.JOIN_ONCE | ray_private.start_deadlines(60) if "RAY_" in name]


def test_ray_reads_every_variable_that_we_set(words_in_ray):
    assert [name for name in VARIABLES if not {name, name.removeprefix("RAY_")} & words_in_ray] == []


def test_ray_names_the_head_as_we_do():
    from ray._common.constants import HEAD_NODE_RESOURCE_NAME

    assert ray_private.HEAD_RESOURCE == HEAD_NODE_RESOURCE_NAME


def test_ray_init_takes_the_metrics_port():
    [name] = ray_private.metrics_on(1)
    assert f'"{name}"' in inspect.getsource(ray.init)


def test_ray_init_waits_for_its_raylet_for_as_long_as_that_may_come(monkeypatch):
    from ray._private import node, services

    def get_node(address, name):
        if answers.pop() is None:
            raise RuntimeError("It has not registered.")
        return name

    assert "ray._private.services.get_node(" in inspect.getsource(node.Node.__init__)
    monkeypatch.setattr(services, "get_node", get_node)
    answers = ["registered", None, None]
    with ray_private.waiting_for_node(lambda: bool(answers)):
        assert services.get_node("address", "node") == "node"
        with pytest.raises(TimeoutError):
            services.get_node("address", "node")


def test_serves_wait_for_its_proxy_can_be_made_longer(monkeypatch):
    from ray.serve._private import api, client

    for module in (api, client):
        assert "timeout=HTTP_PROXY_TIMEOUT" in inspect.getsource(module)
        monkeypatch.setattr(module, "HTTP_PROXY_TIMEOUT", 60)
    ray_private.wait_for_proxy_up_to(600)
    assert api.HTTP_PROXY_TIMEOUT == client.HTTP_PROXY_TIMEOUT == 600


def test_a_replicas_port_is_moved_to_the_nodes_address(monkeypatch):
    from ray.serve._private import replica

    opened = []
    assert "add_port_to_grpc_server(" in inspect.getsource(replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda server, address: opened.append(address))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    ray_private.listen_on_node_alone()
    replica.add_port_to_grpc_server(None, "[::]:0")
    assert opened == ["127.0.0.1:0"]


def test_the_proxys_uvicorn_takes_our_protocol(monkeypatch):
    from ray.serve._private import http_util

    assert not re.search(r"\bhttp=", inspect.getsource(http_util.start_asgi_http_server))
    monkeypatch.setitem(uvicorn.config.HTTP_PROTOCOLS, "auto", "")
    ray_private.set_proxy_protocol(DecliningProtocol)
    config = uvicorn.Config(print, log_config=None)
    config.load()
    assert config.http_protocol_class is DecliningProtocol


def test_rays_driver_hands_us_each_forwarded_line(monkeypatch):
    from ray._private import ray_constants, worker

    assert "partial(print_to_stdstream, ignore_prefix=" in inspect.getsource(worker.connect)
    assert "print_to_stdstream(" in inspect.getsource(worker.listen_error_messages)
    monkeypatch.setattr(worker, "print_to_stdstream", None)
    monkeypatch.setattr("ray.autoscaler.v2.utils.is_autoscaler_v2", lambda: False)
    shown = []
    ray_private.forward_logs_to(lambda source, pid, lines: shown.append((source, pid, list(lines)[-1])))
    event = f"{ray_constants.LOG_PREFIX_EVENT_SUMMARY}Adding a node."
    worker.print_to_stdstream({"pid": "7", "actor_name": "rank0", "lines": ["a"]}, ignore_prefix=False)
    worker.print_to_stdstream({"pid": "autoscaler", "lines": [event, "Noise."]}, ignore_prefix=False)
    assert shown == [("rank0", 7, "a"), ("autoscaler", None, "Adding a node.")]


def test_a_call_that_a_killed_rank_cuts_off_is_not_announced(monkeypatch):
    from ray._private import worker

    assert ray_private.RETRY_NOTICE.encode() in Path(ray._raylet.__file__).read_bytes()
    monkeypatch.setattr(worker, "print_to_stdstream", None)
    shown = []
    ray_private.forward_logs_to(lambda source, pid, lines: shown.extend(lines))
    notice = (
        "Task RankActor.report_status failed. There are infinite retries remaining, so the task will be retried. "
        "Error: The actor is dead because it was killed by `ray.kill`."
    )
    for line in (notice, "The disk is full."):
        worker.print_to_stdstream({"pid": "raylet", "lines": [line]}, ignore_prefix=False)
    assert shown == ["The disk is full."]


@pytest.mark.slow
def test_an_address_where_no_ray_answers_is_tried_once():
    address = f"127.0.0.1:{free_port()}"
    hurried = {"RAY_py_gcs_connect_timeout_s": "1", "RAY_gcs_rpc_server_connect_timeout_s": "1"}
    environment = os.environ | hurried | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    ended = subprocess.run([COMMAND, "stop", "--address", address], env=environment, capture_output=True, text=True)
    assert ended.returncode == 1 and f"Cannot join the Ray at {address}" in ended.stderr
    assert (ended.stdout + ended.stderr).count("Failed to get cluster ID") == 1
