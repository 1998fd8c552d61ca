"""Ray's own autoscaler, whose provider for tests starts each node as a process here."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tiny
import yaml
from servers import COMMAND, free_port, wait_for

from latentserve.cluster.client import Client
from latentserve.cluster.serve.ray_private import EMBEDDED_ENVIRONMENT

from .hosts import bring_loopback_up

PROMPT = [5, 6, 7]
WORKER = {"resources": {"CPU": 1, "object_store_memory": 100 << 20}, "node_config": {}, "max_workers": 2}
CONFIG = {
    "cluster_name": "scaling",
    "max_workers": 2,
    "idle_timeout_minutes": 0.1,
    "provider": {
        "type": "fake_multinode",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": WORKER,
    },
    "head_node_type": "ray.head.default",
    "auth": {},
    "file_mounts": {},
} | {
    name: []
    for name in (
        "cluster_synced_files",
        "worker_setup_commands",
        "worker_start_ray_commands",
        "initialization_commands",
    )
}


def raylets(head):
    ours = {process.pid for process in head.children(recursive=True)}
    found = [process.info for process in psutil.process_iter(["name", "status"]) if process.pid in ours]  # Some end.
    return sum(each["name"] == "raylet" and each["status"] != "zombie" for each in found)


@pytest.fixture
def ray_head(tmp_path):
    """Its first process, and the variables for a command that joins it. It has no room for a rank."""
    bring_loopback_up()
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (tmp_path / "scaling.yaml").write_text(yaml.safe_dump(CONFIG))
    environment = os.environ | EMBEDDED_ENVIRONMENT | {"HOME": str(tmp_path), "RAY_AUTH_MODE": "disabled"}
    environment |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "0", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    start = [str(Path(sys.executable).with_name("ray")), "start", "--head", "--block", "--num-cpus", "0"]
    start += ["--autoscaling-config", str(tmp_path / "scaling.yaml"), "--object-store-memory", str(100 << 20)]
    # All its nodes end with the first process of this PID namespace.
    with psutil.Popen(["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *start], env=environment) as head:
        try:
            wait_for(lambda: raylets(head))
            yield head, environment
        finally:
            head.kill()


def test_a_request_waits_for_a_node_to_be_added_which_goes_again_once_it_is_idle(ray_head, checkpoint):
    head, environment = ray_head
    port = free_port()
    flags = ["--address", "127.0.0.1:6379", "--detach", "--port", port, "--device", "cpu", "--rank-cpus", 1]
    flags += ["--min-groups", 0, "--max-groups", 2, "--scale-down-delay", 2, "--tensor-parallel", 1]
    line = ["nsenter", "--target", head.children()[0].pid, "--pid", "--mount", COMMAND, "serve", checkpoint("v3")]
    subprocess.run(list(map(str, line + flags)), env=environment, check=True, timeout=240)
    assert raylets(head) == 1
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    [choice] = Client(f"127.0.0.1:{port}").json("/completions", body)["choices"]
    assert choice["token_ids"] == tiny.greedy(tiny.oracle(checkpoint("v3")), PROMPT, 8)
    assert raylets(head) == 2
    wait_for(lambda: raylets(head) == 1, 120)
