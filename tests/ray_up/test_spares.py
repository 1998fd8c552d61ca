"""The spare on a Ray that outlives the server, which has no fork server."""

import psutil
from servers import alive, wait_for

from .local_nodes import local_nodes
from .test_node_caches import Deployment


def spares():
    processes = psutil.Process().children(recursive=True)
    return [each for each in processes if alive(each) and each.name().startswith("latentserve: sp")]


def test_a_rebuilt_rank_is_the_spares_fork_and_outlives_it_and_a_stop_leaves_neither(tmp_path, checkpoint):
    def rank(restarts):
        [group] = deployment.describe()["groups"]
        return (group["state"], group["restarts"]) == ("ready", restarts) and psutil.Process(group["ranks"][0]["pid"])

    with local_nodes(tmp_path, {"num_cpus": 2}) as cluster:
        deployment = Deployment(cluster, checkpoint("v3"))
        deployment.serve()
        [spare] = wait_for(spares, 300)
        deployment.cached_tokens(prompt := deployment.new_prompt())
        rank(0).kill()
        fork = wait_for(lambda: rank(1), 120)
        assert fork.parent() == spare
        spare.parent().kill()
        [second] = wait_for(lambda: set(spares()) - {spare}, 300)
        assert not alive(spare) and rank(1) == fork
        deployment.cached_tokens(prompt)
        deployment.command("stop")
        wait_for(lambda: not (alive(fork) or alive(second)), 30)
