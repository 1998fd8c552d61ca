"""The life of the nodes' caches, on a Ray that outlives the server. The tests harm one deployment in turn."""

import itertools
import subprocess

import psutil
import pytest
import tiny
from servers import COMMAND, alive, free_port, wait_for

from latentserve.cluster.client import Client

from .local_nodes import local_nodes


class Deployment:
    def __init__(self, cluster, model):
        self.cluster, self.model, self.port = cluster, model, free_port()
        self.client = Client(f"127.0.0.1:{self.port}")
        self.oracle = tiny.oracle(model)
        self.first_tokens = itertools.count(5)

    def command(self, *words):
        subprocess.run([COMMAND, *map(str, words), "--address", self.cluster.address], check=True, timeout=300)

    def serve(self, *flags):
        flags += "--device", "cpu", "--rank-cpus", 1, "--tensor-parallel", 1, "--heartbeat-timeout", 5
        self.command("serve", self.model, "--detach", "--port", self.port, "--cache-tokens", 256, *flags)

    def describe(self):
        return self.client.json("/cluster")

    def caches(self, count, without=()):
        """Waits for that many, and returns the bytes in each, by its process."""

        def look():
            caches = [each for each in self.describe()["caches"] if each["pid"] not in [old.pid for old in without]]
            return len(caches) == count and {psutil.Process(each["pid"]): each["held_bytes"] for each in caches}

        return wait_for(look, 120)

    def new_prompt(self):
        return [next(self.first_tokens), *range(5, 105)]

    def cached_tokens(self, prompt):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        reply = self.client.json("/completions", body)
        assert reply["choices"][0]["token_ids"] == tiny.greedy(self.oracle, prompt, 8)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def fill_both(self):
        """Returns a prompt that has reached both nodes. The groups learn of a new cache a moment after the router."""

        def reaches_both():
            before = self.caches(2)
            self.cached_tokens(prompt := self.new_prompt())
            psutil.wait_procs(before, 2.5)  # The router hears of the bytes at a heartbeat.
            return all(held > before[cache] for cache, held in self.caches(2).items()) and prompt

        return wait_for(reaches_both)


@pytest.fixture(scope="module")
def served(tmp_path_factory, checkpoint):
    nodes = {"num_cpus": 0}, {"num_cpus": 1}, {"num_cpus": 1}
    with local_nodes(tmp_path_factory.mktemp("home"), *nodes) as cluster:
        deployment = Deployment(cluster, checkpoint("v3"))
        deployment.serve()
        yield deployment


def test_a_node_gets_a_cache_with_its_first_rank_and_a_copy_of_the_others_pages(served):
    [first] = served.caches(1)
    served.client.json("/cluster", {"groups": 2}, method="PUT")
    assert first in served.caches(2)
    served.fill_both()
    assert not any("libtorch" in mapped.path for mapped in first.memory_maps())


@pytest.mark.parametrize("harm", ["kill", "suspend"])
def test_a_failed_cache_changes_no_reply_and_is_replaced(served, harm):
    victim, other = served.caches(2)
    getattr(victim, harm)()
    served.cached_tokens(served.new_prompt())
    assert other in served.caches(2, without=[victim])
    served.fill_both()
    wait_for(lambda: not alive(victim))


def test_the_next_router_adopts_the_caches(served):
    before = served.caches(2)
    standby = wait_for(lambda: served.describe()["router"]["standby_pid"])
    psutil.Process(served.describe()["router"]["pid"]).kill()
    wait_for(lambda: served.describe()["router"]["pid"] == standby)
    assert served.caches(2) == before


def test_a_prompt_is_a_hit_after_its_node_is_lost(served):
    wait_for(lambda: all(group["state"] == "ready" for group in served.describe()["groups"]), 120)
    prompts = [served.fill_both() for _ in range(2)]
    served.cluster.remove_node(next(iter(served.cluster.worker_nodes)), allow_graceful=False)
    served.caches(1)
    assert [served.cached_tokens(prompt) for prompt in prompts] == [96, 96]


def test_another_size_replaces_the_cache_and_a_stop_leaves_none(served):
    [old] = served.caches(1)
    served.serve("--host-cache-gb", 0.5)
    [new] = served.caches(1, without=[old])
    assert [each["size_bytes"] for each in served.describe()["caches"]] == [500_000_000]
    served.command("stop")
    wait_for(lambda: not (alive(old) or alive(new)), 20)
