"""The hardware that `plan` plans for: this machine, a Ray cluster, or the GPUs that flags describe."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from latentserve.cluster.settings import Settings
from latentserve.workers import inspection
from latentserve.workers.protocol.machine import Machine, Memory

GIB = 2**30
H100_MEMORY, H100_BANDWIDTH = 80 * GIB, 3350e9
USUAL_HOST_BANDWIDTH = 200e9


class Figure(NamedTuple):
    value: float
    source: str


@dataclass(frozen=True, slots=True)
class RankHardware:
    """What each rank has, in bytes and bytes a second. A rank on a CPU has its host's memory as its device's."""

    memory: Figure
    bandwidth: Figure
    host_memory: Figure
    host_bandwidth: Figure

    @property
    def values(self) -> dict[str, float]:
        return {name: getattr(self, name).value for name in self.__slots__}

    def rows(self, on_cpu: bool) -> dict[str, str]:
        host = {"host of a rank": described(self.host_memory, self.host_bandwidth)}
        return host if on_cpu else {"GPU of a rank": described(self.memory, self.bandwidth)} | host


ASSUMED = RankHardware(
    Figure(H100_MEMORY, "assumed: an H100's"),
    Figure(H100_BANDWIDTH, "assumed: an H100's"),
    Figure(math.inf, "assumed"),
    Figure(USUAL_HOST_BANDWIDTH, "assumed"),
)


def described(memory: Figure, bandwidth: Figure) -> str:
    size = f"{memory.value / GIB:,.1f} GiB" if memory.value < math.inf else "enough memory"
    return f"{size} ({memory.source}), read at {bandwidth.value / 1e9:,.0f} GB/s ({bandwidth.source})"


def find_machines(address: str | None) -> list[Machine]:
    """Measure this machine, or each node of a Ray in turn, since several nodes may share a machine."""
    if not address:
        return [inspection.survey()]
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from latentserve.cluster.cli.launch import joined
    from latentserve.cluster.serve.ray_private import SHOW_ALL_GPUS

    # The task's process ends with it, and so gives the GPUs' memory back.
    task = ray.remote(num_cpus=0, max_calls=1, runtime_env={"env_vars": SHOW_ALL_GPUS})(inspection.survey)
    machines = []
    with joined(address, logs=False):
        for node in ray.nodes():
            if node["Alive"] and {"CPU", "GPU"} & node["Resources"].keys():
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                found = ray.get(task.options(scheduling_strategy=there).remote())
                machines.append(Machine(found.host, found.cores, found.gpus[: int(node["Resources"].get("GPU", 0))]))
    return machines


def machine_rows(machines: list[Machine], address: str | None) -> dict[str, str]:
    rows = {}
    for number, machine in enumerate(machines, 1):
        name = f"node {number}" if address else "this machine"
        rows[name] = f"{machine.cores} cores; {state_of([machine.host])}"
        kinds = Counter(gpu.name for gpu in machine.gpus)
        gpus = " and ".join(f"{count} x {kind}" for kind, count in kinds.items())
        rows[f"{name}'s GPUs"] = f"{gpus}; {state_of(list(machine.gpus))}" if gpus else "none"
    return rows


def state_of(memories: list[Memory]) -> str:
    least = min(memories, key=lambda memory: memory.free)
    return f"{least.free / GIB:,.1f} of {least.total / GIB:,.1f} GiB free, read at {least.bandwidth / 1e9:,.0f} GB/s"


def settled_on(machines: list[Machine], settings: Settings) -> Settings:
    """Choose the device and the ranks as `serve` would."""
    from latentserve.cluster.router.placement import settle

    return settle(settings, [{"CPU": machine.cores, "GPU": len(machine.gpus)} for machine in machines])


def measured(machines: list[Machine], ranks: int, on_cpu: bool) -> RankHardware:
    """Ranks have equal parts of a model, so the smallest and the slowest memory decide. A node's ranks share it."""
    shares = [(each.host, ranks if on_cpu else min(ranks, len(each.gpus))) for each in machines if on_cpu or each.gpus]
    host_memory = Figure(min(host.free / count for host, count in shares), "free now")
    host_bandwidth = Figure(min(host.bandwidth / count for host, count in shares), "measured")
    if on_cpu:
        return RankHardware(host_memory, host_bandwidth, host_memory, host_bandwidth)
    gpus = [gpu for machine in machines for gpu in machine.gpus]
    source = "free now" if ranks <= len(gpus) else f"assumed for {ranks} GPUs like the {len(gpus)} found"
    memory = Figure(min(gpu.free for gpu in gpus), source)
    return RankHardware(memory, Figure(min(gpu.bandwidth for gpu in gpus), "measured"), host_memory, host_bandwidth)
