"""A real Ray whose nodes are processes on this machine."""

import contextlib

import pytest
from ray.cluster_utils import Cluster

from latentserve.cluster.serve.ray_private import EMBEDDED_ENVIRONMENT

from .hosts import bring_loopback_up

NODE = {"object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1", "include_dashboard": False}


@contextlib.contextmanager
def local_nodes(home, *resources):
    """The first node is the head."""
    bring_loopback_up()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as ending:
        for name, value in (EMBEDDED_ENVIRONMENT | {"HOME": str(home), "RAY_AUTH_MODE": "disabled"}).items():
            patch.setenv(name, value)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # Ray would count only those.
        cluster = Cluster()
        ending.callback(cluster.shutdown)
        for each in resources:
            cluster.add_node(**NODE, **each)
        yield cluster
