"""Where a group's ranks live in Ray. They are detached and named, so that they outlive the router that made them."""

import asyncio
import contextlib
import os
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from latentserve.cluster.settings import Settings
from latentserve.workers.actor import RankActor
from latentserve.workers.messages import StartupError

RANK_CPUS = 0.5  # Ranks on a CPU share their node's cores, however many they reserve.


def settle(settings: Settings) -> Settings:
    """Fill in what depends on the cluster, once, so that a node's absence later changes nothing."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    device = settings.device
    if device == "auto":
        device = "cuda" if gpus and settings.kernels != "cpu" else "cpu"
    ranks = settings.tensor_parallel or (max(1, gpus) if device == "cuda" else 1)
    return settings.model_copy(update={"device": device, "tensor_parallel": ranks})


def check_room(settings: Settings) -> None:
    """Ray would wait for ever for resources that the cluster does not have."""
    [(resource, each)] = bundle(settings).items()
    present, ranks = ray.cluster_resources().get(resource, 0), settings.options.tensor_parallel
    if ranks * each > present:
        raise StartupError(
            f"{ranks} ranks were asked for, but {present:g} {resource}s hold at most {int(present / each)}; "
            "lower --tensor-parallel."
        )


def bundle(settings: Settings) -> dict[str, float]:
    return {"GPU": 1} if settings.device == "cuda" else {"CPU": RANK_CPUS}


class Placement:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self.rank_names = [f"{name}/rank{rank}" for rank in range(settings.options.tensor_parallel)]

    def find(self) -> list[Any]:
        """All the ranks, or none."""
        try:
            return [ray.get_actor(name) for name in self.rank_names]
        except ValueError:
            return []

    async def create(self, restarts: int) -> list[Any]:
        await asyncio.to_thread(self.remove)
        bundles = [bundle(self.settings)] * len(self.rank_names)
        group = await asyncio.to_thread(ray.util.placement_group, bundles, "PACK", self.name, "detached")
        await group.ready()
        return await asyncio.to_thread(lambda: [self._start(group, rank, restarts) for rank in range(len(bundles))])

    def remove(self) -> None:
        for name in self.rank_names:
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(name))
        with contextlib.suppress(ValueError):
            ray.util.remove_placement_group(ray.util.get_placement_group(self.name))

    def _start(self, group: PlacementGroup, rank: int, restarts: int) -> Any:
        resources, name = bundle(self.settings), self.rank_names[rank]
        passed_on = {key: value for key, value in os.environ.items() if key.startswith("NCCL_")}
        actor = ray.remote(RankActor).options(
            name=name,
            lifetime="detached",
            num_cpus=resources.get("CPU", 0),
            num_gpus=resources.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            runtime_env={"env_vars": passed_on},
            enable_task_events=False,  # There is a call for every step; recording them costs more than making them.
        )
        return actor.remote(name, rank, restarts, self.settings.options, self.settings.lease)
