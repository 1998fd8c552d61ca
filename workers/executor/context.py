"""A rank's place on its machine: its device, its kernels, its cores and its share of memory."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from latentserve.kernels.choose import choose, choose_deterministic
from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.cpu.deterministic import DeterministicCpuKernels
from latentserve.kernels.cuda.needs import GpuNotReady, check_cuda
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import KernelsUnavailable
from latentserve.workers.checkpoint.draft_model import drafter_options
from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.executor.cgroups import free_host_memory
from latentserve.workers.executor.memory import MemoryShare
from latentserve.workers.executor.numa import CoreShare, take_share
from latentserve.workers.layers.cpu_experts import CpuExperts
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.planning.capacity import GIB, USABLE, Room, check_fit, needed_host_layers
from latentserve.workers.planning.footprint import Footprint, dtype_name, host_layers
from latentserve.workers.planning.host_cache import host_cache_size, host_cache_to_come
from latentserve.workers.protocol.features import EXPERT_CACHE, EXPERT_STREAMING, features_of, resolve
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.tiers.store import PageStore

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RankContext:
    """A rank's place in its group and on its machine."""

    store: dist.Store
    rank: int = 0
    size: int = 1
    host: str = "127.0.0.1"
    device: str = "cpu"
    cores: int = 1  # The cores of the whole host, which its ranks share.
    deadline: float = 120.0  # The timeout of any one collective or handshake, in seconds.
    groups: int = 1  # The count of groups that share the host.
    first: int = 0  # If these ranks are one stage: the number of its first rank in the whole group.
    page_store: PageStore | None = None  # The nodes' caches. Only rank 0 uses them.
    host_cache_held: int = 0  # The bytes that this node's cache held as the rank started.

    @property
    def rendezvous(self) -> Rendezvous:
        return Rendezvous(self.store, self.rank, self.size, self.first)

    def in_stage(self, stages: int) -> "RankContext":
        """Each stage is a tensor-parallel group of its own. Ranks count from the last stage, which samples."""
        size = self.size // stages
        rank = self.rank % size
        first = self.rank - rank
        store = dist.PrefixStore(f"stage/{first}", self.store)
        return dataclasses.replace(self, store=store, rank=rank, size=size, first=first)


def check_memory(
    context: RankContext, options: Options, model: ModelSpec, device: torch.device, share: CoreShare
) -> tuple[MemoryShare, Room]:
    """Refuse a model that cannot fit, before any rank loads. Return how the memory is shared, and this rank's room."""
    shared, memory, host_memory = free_memory(context, options, device)
    stage = context.in_stage(options.pipeline_parallel)
    own = Footprint.of(model, options, stage.rank, stage.size)
    if device.type == "cuda":
        check_fit(model, options, stage.rank, stage.size, memory, host_memory)
        warn_unless_local(own.host_bytes, share)
        return shared, Room.of(model, options, memory, host_memory)
    # On a CPU, experts on the host share one memory with all the other weights.
    check_fit(model, dataclasses.replace(options, cpu_experts=None), stage.rank, stage.size, host_memory)
    warn_unless_local(own.weight_bytes + own.host_bytes, share)
    return shared, Room.of(model, options, memory, host_memory)


def free_memory(context: RankContext, options: Options, device: torch.device) -> tuple[MemoryShare, float, float]:
    """Return how the memory is shared, and this rank's free bytes on its device and on its host."""
    on_host = context.rendezvous.count_same("host memory", context.host)
    host_cache = host_cache_to_come(options, context.host_cache_held)
    host_memory = (free_host_memory() - host_cache) / on_host
    if options.host_cache_gb and host_memory <= 0:
        most = host_cache_size(options.host_cache_gb, 0, free_host_memory() + context.host_cache_held)
        raise StartupError(f"The free memory of {context.host} holds {most / 1e9:,.1f} GB; lower --host-cache-gb.")
    if device.type != "cuda":
        return MemoryShare(on_host * context.groups, host_cache=host_cache), host_memory / context.groups, host_memory
    free, total = torch.cuda.mem_get_info(device)
    allowed = (options.gpu_memory_utilization or 1) * total / USABLE  # The flag's share leaves a margin already.
    sharing = context.rendezvous.count_same("memory", str(torch.cuda.get_device_properties(device).uuid))
    return MemoryShare(sharing, total - free), int(min(free, allowed)) / sharing, host_memory


def place_experts(
    context: RankContext, options: Options, model: ModelSpec, draft: ModelSpec | None
) -> tuple[Options, str | None]:
    """Without --cpu-experts, move as many experts to the host as the GPUs need. Return a notice too, if any move."""
    if options.cpu_experts is not None or not context.device.startswith("cuda") or not model.experts:
        return options, None
    _, memory, host_memory = free_memory(context, options, open_device(context.device))
    memory, host_memory = (  # Every rank must make the same choice.
        min(map(float, context.rendezvous.all_gather(f"room for experts/{name}", own)))
        for name, own in [("device", memory), ("host", host_memory)]
    )
    size = context.size // options.pipeline_parallel
    drafter = Footprint.of(draft, drafter_options(options), 0, size).weight_bytes if draft else 0
    count = needed_host_layers(model, options, size, Room.of(model, options, memory - drafter / USABLE, host_memory))
    if not count:
        return options, None
    notice = (
        f"The model and its cache do not fit a GPU's {memory / GIB:,.1f} free GiB, so the experts of {count} layers "
        f"are in host memory and run on the CPU (--cpu-experts {count})."
    )
    if context.rank == 0:
        log.warning("%s", notice)
    return dataclasses.replace(options, cpu_experts=count), notice


def warn_unless_local(weight_bytes: float, share: CoreShare) -> None:
    """Warn if the weights exceed the NUMA node's free memory. Linux then takes the rest from another node."""
    if share.nodes and weight_bytes > share.free_bytes:
        log.warning(
            "A rank has %.1f GiB of weights, but %.1f GiB free on NUMA node %d; the rest will be slower to read.",
            weight_bytes / GIB, share.free_bytes / GIB, share.nodes[0].number,
        )  # fmt: skip


def settle_cpu_experts(model: ModelSpec, options: Options) -> Options:
    """Resolve `cpu_experts` to the number of layers whose experts do move to the CPU, or None."""
    turned_off = resolve(features_of(options))
    return dataclasses.replace(
        options,
        cpu_experts=len(host_layers(model, options)) or None,
        expert_streaming_threshold=0 if EXPERT_STREAMING in turned_off else options.expert_streaming_threshold,
        expert_cache_gb=0 if EXPERT_CACHE in turned_off else options.expert_cache_gb,
    )


def share_host(context: RankContext, options: Options) -> CoreShare:
    hosts = context.rendezvous.all_gather("host", context.host)
    ranks = hosts.count(context.host)
    cores = options.threads * context.groups if options.threads else context.cores
    if context.device != "cpu" and not options.cpu_experts:  # The rank's weights are not in host memory.
        return CoreShare(max(1, cores // (ranks * context.groups)))
    return take_share(cores, hosts[: context.rank].count(context.host), ranks, context.groups)


def open_cpu_experts(model: ModelSpec, options: Options, kernels: Kernels, threads: int) -> CpuExperts | None:
    layers = host_layers(model, options)
    if not layers:
        return None
    try:
        on_host = CpuKernels(kernels.dtype, threads)
    except KernelsUnavailable as error:
        raise StartupError(f"--cpu-experts runs on the CPU kernels. {error}") from error
    on_host.fix_layouts()  # New weights must fit in place, and the device must be able to read them.
    return CpuExperts(on_host, kernels.device, layers)


@contextlib.contextmanager
def building_codecs() -> Iterator[None]:
    """Explain a failed codec build. Each quantized format is compiled on first use, which needs a newer compiler."""
    try:
        yield
    except KernelsUnavailable as error:
        raise StartupError(f"{error} For quantized weights, set CC to clang, or to GCC 9 or later.") from error


def open_kernels(context: RankContext, options: Options, model: ModelSpec, threads: int) -> Kernels:
    torch.set_num_threads(threads)
    dtype = getattr(torch, dtype_name(model, options))
    try:
        if options.deterministic:
            return choose_deterministic(options.kernels, open_device(context.device), dtype, threads)
        on_cpu = DeterministicCpuKernels if options.deterministic is None and not options.shard_cache else CpuKernels
        return choose(options.kernels, open_device(context.device), dtype, threads, options.fp8_activations, on_cpu)
    except GpuNotReady as error:
        raise StartupError(str(error)) from error
    except KernelsUnavailable as error:
        flag = "--deterministic" if options.deterministic else "--kernels"
        raise StartupError(f"{error} Leave out {flag} to use what works here.") from error


def open_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda":
        try:
            check_cuda()
        except GpuNotReady as error:
            raise StartupError(str(error)) from error
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
    return device
