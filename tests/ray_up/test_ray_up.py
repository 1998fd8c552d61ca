"""The real `ray up`, on the shipped cluster.yaml. `make cluster-test` runs this, as root. The tests go in order."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml
from paths import ROOT
from servers import wait_for

from latentserve.cluster.client import Client, ClientError

from .hosts import HOME, Host, make_bridge, run

PROMPT = [9, 8, 7]


class Cluster:
    def __init__(self, folder, models):
        self.folder, self.key = folder, folder / "key"
        run(f"ssh-keygen -q -t ed25519 -N '' -f {self.key}")
        self.hosts = self.head, self.worker = [
            Host(folder / n, f"10.99.0.{a}", self.key) for n, a in [("head", 10), ("worker", 11)]
        ]
        for host in self.hosts:
            for name, source in models.items():
                shutil.copytree(source, host.home / name)

    def ray(self, verb, *arguments, model="v3"):
        text = (ROOT / "cluster.yaml").read_text().replace("192.0.2.", "10.99.0.").replace("ubuntu", "root")
        text = text.replace("~/.ssh/id_ed25519", str(self.key)).replace(
            "deepseek-ai/DeepSeek-V2-Lite-Chat", f"{HOME}/{model}"
        )
        (self.folder / "cluster.yaml").write_text(text)
        env = os.environ | {"HOME": str(self.folder), "RAY_TMPDIR": str(self.folder), "TMPDIR": str(self.folder)}
        command = [Path(sys.executable).with_name("ray"), verb, self.folder / "cluster.yaml", *arguments]
        subprocess.run(
            command,
            cwd=ROOT,
            env=env | {"RAY_USAGE_STATS_ENABLED": "0"},
            check=True,
            timeout=600,
            stdin=subprocess.DEVNULL,
        )

    @property
    def client(self):
        return Client(f"{self.head.address}:8000", (self.head.home / ".latentserve" / "api_key").read_text())

    def stream(self, count):
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": count, "ignore_eos": True, "return_token_ids": True}
        return (
            token for event in self.client.events("/completions", body) for token in event["choices"][0]["token_ids"]
        )

    def processes(self):
        cluster = self.client.json("/cluster")
        return cluster["router"]["pid"], [(rank["node"], rank["pid"]) for rank in cluster["groups"][0]["ranks"]]


@pytest.fixture(scope="module")
def cluster(checkpoint, tmp_path_factory):
    make_bridge()
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), {name: checkpoint(name) for name in ("v3", "v2")})
    for host in cluster.hosts:
        host.boot()
    yield cluster
    for host in cluster.hosts:
        host.lose()


@pytest.fixture(scope="module")
def expected(checkpoint):
    return lambda name, count: tiny.greedy(tiny.oracle(checkpoint(name)), PROMPT, count)


def test_ray_up_ends_with_a_group_serving_from_both_hosts_behind_a_key(cluster, expected):
    cluster.ray("up", "-y")
    assert list(cluster.stream(20)) == expected("v3", 20)
    assert {node for node, _ in cluster.processes()[1]} == {host.address for host in cluster.hosts}
    assert "with --pipeline-parallel 2 --tensor-parallel 1" in cluster.client.json("/cluster")["groups"][0]["advice"]
    with pytest.raises(ClientError, match="key"):
        Client(cluster.client.url).json("/models")
    with pytest.raises(ClientError, match="refused"):
        Client(f"{cluster.head.address}:8265").json("/")


def test_running_it_again_restarts_nothing(cluster):
    before = cluster.processes()
    cluster.ray("up", "-y")
    assert cluster.processes() == before


def test_a_stream_waits_for_a_lost_worker_and_goes_on(cluster, expected):
    tokens = [next(stream := cluster.stream(200))]
    cluster.worker.lose()
    wait_for(lambda: cluster.client.json("/cluster")["groups"][0]["state"] != "ready")
    cluster.worker.boot()
    assert [*tokens, *stream] == expected("v3", 200)
    assert cluster.client.json("/cluster")["groups"][0]["restarts"] > 0


def test_ray_up_brings_a_lost_head_back(cluster, expected):
    cluster.head.lose()
    cluster.head.boot()
    cluster.ray("up", "-y")
    assert list(cluster.stream(20)) == expected("v3", 20)


def test_another_model_takes_the_place_of_the_first(cluster, expected):
    cluster.ray("up", "-y", model="v2")
    assert list(cluster.stream(20)) == expected("v2", 20)


def test_a_pipeline_has_a_stage_on_each_host_and_outlives_the_loss_of_one(cluster, expected):
    cluster.ray("up", "-y", model="v3 --pipeline-parallel 2")
    [group] = cluster.client.json("/cluster")["groups"]
    assert len(group["stages"]) == len(group["ranks"]) == len({rank["node"] for rank in group["ranks"]}) == 2
    assert group["advice"] is None
    tokens = [next(stream := cluster.stream(400))]
    cluster.worker.lose()
    wait_for(lambda: cluster.client.json("/cluster")["groups"][0]["state"] != "ready")
    cluster.worker.boot()
    assert [*tokens, *stream] == expected("v3", 400)
    assert cluster.client.json("/cluster")["groups"][0]["restarts"] > 0


def test_the_app_deploys_with_serve_deploy_too(cluster, expected):
    config = yaml.safe_load((ROOT / "deploy" / "serve.yaml").read_text())
    key = (cluster.head.home / ".latentserve" / "api_key").read_text()
    (cluster.head.home / "keys.yaml").write_text(yaml.safe_dump([{"name": "test", "key": key.strip()}]))
    config["http_options"]["host"], config["applications"][0]["args"] = (
        "0.0.0.0",
        {"model": f"{HOME}/v3", "api-key-file": f"{HOME}/keys.yaml"},
    )
    (cluster.head.home / "serve.yaml").write_text(yaml.safe_dump(config))
    cluster.ray("exec", "latentserve stop && serve deploy ~/serve.yaml")

    def served():
        try:
            return list(cluster.stream(20))
        except ClientError:
            return None

    assert wait_for(served, 240) == expected("v3", 20)


def test_ray_down_leaves_nothing(cluster):
    assert all(host.ray_processes() for host in cluster.hosts)
    cluster.ray("down", "-y")
    wait_for(lambda: not any(host.ray_processes() for host in cluster.hosts), 120)
