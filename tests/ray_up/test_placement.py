"""Where a real Ray puts stages, on nodes that are local processes and whose GPUs are only numbers."""

import asyncio
from collections import Counter

import pytest
import ray

from latentserve.cluster.router.placement import Placement
from latentserve.cluster.serve.ray_private import HEAD_RESOURCE
from latentserve.cluster.settings import Settings

from .local_nodes import local_nodes


@pytest.fixture(scope="module")
def four_nodes(tmp_path_factory):
    nodes = [{"num_cpus": 0, "num_gpus": 8}] * 4
    with local_nodes(tmp_path_factory.mktemp("home"), *nodes) as cluster, ray.init(cluster.address):
        yield


def nodes_by_rank(placement, group):
    homes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    return [homes[index] for index in placement.bundles_by_rank(group)]


@pytest.fixture
def place(four_nodes):
    """Reserves one more group. Returns, for each stage, how many of its ranks each of its nodes has."""
    placements = []

    def place(stages, size):
        settings = Settings(device="cuda", pipeline_parallel=stages, tensor_parallel=size)
        placements.append(placement := Placement("test", len(placements), settings, crowd=1))
        group = asyncio.run(asyncio.wait_for(placement.reserve(), 20))
        nodes = nodes_by_rank(placement, group)
        return [sorted(Counter(nodes[first : first + size]).values()) for first in range(0, len(nodes), size)]

    yield place
    for placement in placements:
        placement.remove()


@pytest.mark.parametrize(("stages", "size", "stage"), [(2, 8, [8]), (3, 5, [5]), (8, 4, [4]), (2, 16, [8, 8])])
def test_a_stage_has_as_few_nodes_as_can_hold_it(place, stages, size, stage):
    assert place(stages, size) == [stage] * stages


@pytest.mark.parametrize(("stages", "size"), [(4, 8), (8, 4), (2, 16)])
def test_the_head_has_the_first_stage_and_each_node_a_run_of_ranks(four_nodes, stages, size):
    placement = Placement("test", 8, Settings(device="cuda", pipeline_parallel=stages, tensor_parallel=size), crowd=1)
    nodes = nodes_by_rank(placement, asyncio.run(asyncio.wait_for(placement.reserve(), 20)))
    placement.remove()
    [head] = [node["NodeID"] for node in ray.nodes() if HEAD_RESOURCE in node["Resources"]]
    assert nodes[-8:] == [head] * 8  # Ranks count from the last stage.
    assert all(len(set(nodes[first : first + 8])) == 1 for first in range(0, 32, 8))


def test_a_stage_is_split_when_the_groups_before_have_left_no_node_for_it(place):
    assert place(3, 6) == [[6]] * 3
    assert max(map(len, place(2, 6))) > 1


def test_a_group_that_must_wait_for_nodes_asks_for_whole_stages(four_nodes):
    placement = Placement("test", 9, Settings(device="cuda", pipeline_parallel=5, tensor_parallel=8), crowd=1)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(placement.reserve(), 8))
    placement.remove()
    assert placement.has_no_room and placement.bundle_ranks == 8
