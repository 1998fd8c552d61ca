"""Places a group's ranks in Ray. They are detached, named actors, so they outlive the router that made them."""

import asyncio
import contextlib
import os
from collections import defaultdict
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from latentserve.cluster.router.spares import Spares
from latentserve.cluster.serve.ray_private import HEAD_RESOURCE, SHOW_ALL_GPUS
from latentserve.cluster.settings import Settings
from latentserve.workers.actor import RankActor
from latentserve.workers.inspection import numa_ranks
from latentserve.workers.protocol.startup import StartupError

RANK_CPUS = 0.5  # Ranks on a CPU share their node's cores, however many they reserve.
PACKING_SECONDS = 3.0  # Time for the resources of a group that was just removed to come free.


def node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def settle(settings: Settings, nodes: list[dict[str, float]] | None = None) -> Settings:
    """Fill in what depends on the cluster, once, so that a node's absence later changes nothing.

    `nodes` has each node's resources, if they are not to come from Ray.
    """
    sized = [model for model in settings.served if model.prefill_tensor_parallel]
    taken = sum(model.prefill_groups * model.for_prefill.options.ranks for model in sized)
    groups = sum(model.group_range[1] + model.prefill_groups * (model not in sized) for model in settings.served)
    return settings.with_each_model(lambda model: settle_model(model, groups, taken, nodes or node_resources()))


def settle_model(settings: Settings, groups: int, taken: int, nodes: list[dict[str, float]]) -> Settings:
    """Fills in one model's device and ranks. Up to `groups` groups share the devices that are not `taken`."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    ranks = settings.tensor_parallel
    stages = settings.pipeline_parallel
    cpus = settings.rank_cpus
    device = settings.device
    if device == "auto":
        device = "cuda" if gpus and settings.kernels != "cpu" else "cpu"
    if device == "cpu" and settings.nodes > 1 and not ranks:  # A node then counts as one device.
        cpus = cpus or min(node["CPU"] for node in nodes if "CPU" in node)
    if device == "cpu" and len(nodes) == settings.nodes == 1 and not (ranks or taken):
        ranks = ranks_on_one_host(settings, groups * stages, nodes[0].get("CPU", 0))
    ranks = ranks or max(1, ((gpus if device == "cuda" else settings.nodes) - taken) // (groups * stages))
    nccl = tuple(sorted(item for item in os.environ.items() if item[0].startswith("NCCL_")))
    return settings.model_copy(update={"device": device, "tensor_parallel": ranks, "rank_cpus": cpus, "nccl": nccl})


def ranks_on_one_host(settings: Settings, groups: int, cpus: float) -> int:
    """Returns one rank for each NUMA node, if that is likely faster and takes no CPUs that the settings count on."""
    if settings.kernels not in ("auto", "cpu"):  # Only the CPU kernels talk through shared memory.
        return 1
    if settings.rank_cpus:  # More ranks would reserve the CPUs that were left for `scale`, or for other apps.
        return 1
    return numa_ranks(settings.options, groups, cpus)


def check_room(wanted: list[tuple[Settings, int]]) -> None:
    """Raises unless each model's number of groups fits. Ray would wait for ever for resources that do not exist."""
    taken: defaultdict[str, float] = defaultdict(float)  # The share of each resource that earlier models take.
    for settings, groups in wanted:
        [resource] = bundle(settings)
        ranks = sum(group.options.ranks for group in settings.each_group(groups))
        capacity = sum(ranks_per_node(settings))
        room = int(capacity * (1 - taken[resource]) + 1e-6)
        if ranks > room:
            beside = " beside the other models" if taken[resource] else ""
            remedy = "lower --tensor-parallel"
            remedy += " or --pipeline-parallel" if settings.pipeline_parallel > 1 else ""
            remedy += " or --groups" if groups > 1 else ""
            remedy += " or --prefill-groups" if settings.prefill_groups else ""
            raise StartupError(
                f"{ranks} ranks were asked for, but the cluster's {resource}s hold {room}{beside}; {remedy}."
            )
        taken[resource] += ranks / max(1, capacity)


def ranks_per_node(settings: Settings) -> list[int]:
    """How many ranks each node could hold."""
    [(resource, each)] = bundle(settings).items()
    return [int(node.get(resource, 0) / each + 1e-6) for node in node_resources()]


def bundle(settings: Settings) -> dict[str, float]:
    return {"GPU": 1} if settings.device == "cuda" else {"CPU": settings.rank_cpus or RANK_CPUS}


def ranks_together(settings: Settings, room: list[int]) -> int:
    """Returns how many ranks share a node: a whole stage, or its largest equal part that fits a node in `room`."""
    options = settings.options
    if options.pipeline_parallel == 1:
        return 1
    return max(part for part in range(1, max(1, *room) + 1) if options.tensor_parallel % part == 0)


def homes_of(group: PlacementGroup) -> dict[int, str]:
    """Returns the ID of each bundle's node."""
    return dict(ray.util.placement_group_table(group)["bundles_to_node_id"])


def in_pipeline_order(group: PlacementGroup) -> list[int]:
    """Returns the group's bundle indices, node by node, with the head's last.

    Ranks count from the last stage, which also schedules and samples. The head has the router and the ingress to run.
    """
    nodes = {node["NodeID"]: (HEAD_RESOURCE in node["Resources"], node["NodeName"]) for node in ray.nodes()}
    homes = homes_of(group)
    return sorted(homes, key=lambda index: (nodes.get(homes[index], (False, "")), homes[index]))


def has_free_capacity(settings: Settings) -> bool:
    """Whether the cluster has free resources for all of a group's ranks, on any nodes."""
    [(resource, each)] = bundle(settings).items()
    return ray.available_resources().get(resource, 0) / each + 1e-6 >= settings.options.ranks


def groups_per_node(settings: Settings, groups: int) -> int:
    """How many groups a node's cores and memory are shared out for."""
    return max(1, min(groups, max(ranks_per_node(settings)) // settings.options.ranks))


class Placement:
    def __init__(self, app: str, number: int, settings: Settings, crowd: int) -> None:
        """`crowd` is what `groups_per_node` says."""
        self.name = f"{app}/group{number}"
        self.settings = settings
        self.crowd = crowd
        self.has_no_room = False  # Set while the group waits for a node, which Ray's autoscaler then tries to add.
        self.bundle_ranks = 1
        self.rank_names = [f"{self.name}/rank{rank}" for rank in range(settings.options.ranks)]
        self.spares = Spares(app, {"OMP_WAIT_POLICY": "passive"} if settings.options.on_cpu_kernels else {})

    def find(self) -> list[Any]:
        """Returns the group's existing rank actors, or none if any is missing."""
        try:
            return [ray.get_actor(name) for name in self.rank_names]
        except ValueError:
            return []

    async def create(self, restarts: int) -> list[Any]:
        placed = await self.reserve()
        bundles = enumerate(await asyncio.to_thread(self.bundles_by_rank, placed))
        ranks = await asyncio.to_thread(
            lambda: [self._create(placed, index, rank, restarts) for rank, index in bundles]
        )
        for rank in ranks:
            rank.start.remote(ranks[0], self.crowd)
        return ranks

    async def keep_spares(self) -> None:
        """Keeps a spare on each node that the group has now. Call it once the group has loaded, not to slow that."""
        homes = await asyncio.to_thread(lambda: homes_of(ray.util.get_placement_group(self.name)))
        self.spares.keep_on(set(homes.values()))

    def release_spares(self) -> None:
        self.spares.keep_on(set())

    async def reserve(self) -> PlacementGroup:
        """Reserves one node if one has room, or else as few as possible. A stage is split only to avoid a wait."""
        room = await asyncio.to_thread(ranks_per_node, self.settings)
        self.bundle_ranks = ranks_together(self.settings, room)
        if len(self.rank_names) <= max(room):
            with contextlib.suppress(TimeoutError):
                return await self._reserve("STRICT_PACK", PACKING_SECONDS)
        if self.bundle_ranks > 1:
            with contextlib.suppress(TimeoutError):
                return await self._reserve("PACK", PACKING_SECONDS)
            if await asyncio.to_thread(has_free_capacity, self.settings):
                self.bundle_ranks = 1
        return await self._reserve("PACK", None)

    async def _reserve(self, strategy: str, timeout: float | None) -> PlacementGroup:
        await asyncio.to_thread(self.remove)
        each = {resource: amount * self.bundle_ranks for resource, amount in bundle(self.settings).items()}
        bundles = [each] * (len(self.rank_names) // self.bundle_ranks)
        group = await asyncio.to_thread(ray.util.placement_group, bundles, strategy, self.name, "detached")
        async with asyncio.timeout(timeout):
            while not await asyncio.to_thread(group.wait, 1):
                self.has_no_room = timeout is None
        self.has_no_room = False
        return group

    def bundles_by_rank(self, group: PlacementGroup) -> list[int]:
        indices = list(range(group.bundle_count))
        if self.settings.pipeline_parallel > 1:
            indices = in_pipeline_order(group)
        return [index for index in indices for _ in range(self.bundle_ranks)]

    def remove(self) -> None:
        for name in self.rank_names:
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(name))
        with contextlib.suppress(ValueError):
            ray.util.remove_placement_group(ray.util.get_placement_group(self.name))

    def _create(self, group: PlacementGroup, bundle_index: int, rank: int, restarts: int) -> Any:
        resources = bundle(self.settings)
        name = self.rank_names[rank]
        from_spare = self.spares.runtime_env(homes_of(group)[bundle_index])
        actor = ray.remote(RankActor).options(
            name=name,
            lifetime="detached",
            num_cpus=resources.get("CPU", 0),
            num_gpus=resources.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_index),
            runtime_env={"env_vars": dict(self.settings.nccl) | self._gpu_variables(), **from_spare},
            max_task_retries=-1,  # Without it, a reset of Ray's own connection would pass for the rank's death.
            enable_task_events=False,  # There is a call for every heartbeat.
        )
        return actor.remote(name, rank, restarts, self.settings.options, self.settings.lease)

    def _gpu_variables(self) -> dict[str, str]:
        """Exposes all GPUs to each rank, since ranks can map each other's memory only if they see those GPUs."""
        return SHOW_ALL_GPUS if self.settings.device == "cuda" and len(self.rank_names) > 1 else {}
