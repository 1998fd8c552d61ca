"""Pick a group's collectives: NCCL on GPUs, shared memory within a CPU host, gloo otherwise."""

import torch

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.reference import Kernels
from latentserve.workers.distributed.collectives import Collectives, Distributed, InRankOrder
from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.distributed.shared_memory import SharedMemory, map_on_all_ranks


def connect(rendezvous: Rendezvous, kernels: Kernels, deadline: float, host: str) -> Collectives:
    rank = rendezvous.rank
    size = rendezvous.size
    if size == 1:
        return Collectives()
    kind = InRankOrder if kernels.deterministic else Distributed
    if kernels.device.type == "cuda":
        gpus = rendezvous.all_gather("gpu", torch.cuda.get_device_properties(kernels.device).uuid)
        backend = "nccl" if len(set(gpus)) == size else "gloo"  # NCCL refuses two ranks on one GPU.
        one_node = rendezvous.count_same("node", host) == size
        return kind(rendezvous.store, rank, size, backend, deadline, one_node)
    native = kernels.native if isinstance(kernels, CpuKernels) else None
    memory = map_on_all_ranks(rendezvous, native.exchange_bytes(size) if native else 0)
    if native and memory:
        return SharedMemory(native, memory, rendezvous, deadline)
    return kind(rendezvous.store, rank, size, "gloo", deadline)
