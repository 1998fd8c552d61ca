"""The memory that the CPU kernels' decode tapes hold, and what the plan counts for it."""

import gc
import tracemalloc

import pytest
import shapes
import torch

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.executor.runner import Runner
from latentserve.workers.planning.capacity import GIB, USABLE, Footprint, check_fit
from latentserve.workers.planning.report import report
from latentserve.workers.protocol.startup import Options, StartupError

NARROW = {"num_hidden_layers": 3, "vocab_size": 8192, "hidden_size": 256, "intermediate_size": 512}
SPARSE = shapes.V3 | NARROW | {"first_k_dense_replace": 1, "n_routed_experts": 16, "moe_intermediate_size": 64}
SPARSE |= {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128}
# A config, the rank and the size of its group, and whether that shards the cache.
CASES = {
    "experts": (SPARSE, 0, 1, False),
    "leader": (SPARSE, 0, 2, False),
    "sharded follower": (SPARSE, 1, 2, True),
    "grouped": (shapes.QWEN3 | NARROW, 0, 1, False),
}


class Copying(Collectives):
    """A rank whose group is not there, and whose collectives take the memory that real ones do."""

    def all_gather(self, x):
        return x.new_empty(self.size, *x.shape).copy_(x)

    def gather(self, x):
        return None if self.rank else self.all_gather(x)


def live_storages():
    """All that are alive in this process, by address."""
    gc.collect()
    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor and not each.is_meta]
    return {storage.data_ptr(): storage for storage in storages}


def measure(config, rank=0, size=1, sharded=False):
    """The bytes that recording adds in tensors, and in Python's objects."""
    source = shapes.RandomWeights(config, torch.device("cpu"))
    decoder = shapes.loaded_decoder(source, CpuKernels(torch.float32, 1), Copying(rank, size), 4096)
    runner = Runner(decoder, 1, sharded)
    runner.capture(1)  # What torch sets up on first use is not the tapes'.
    runner.free_graphs()
    before = live_storages()  # Held, so that what earlier tests left behind cannot be freed meanwhile.
    tracemalloc.start()
    try:
        runner.capture(256)
        added = sum(storage.nbytes() for address, storage in live_storages().items() if address not in before)
        return added, tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_covers_measured_tapes_and_not_twice_over(case):
    config, rank, size, sharded = CASES[case]
    options = Options(max_context=4096, shard_cache=sharded)
    measured = sum(measure(config, rank, size, sharded))
    assert measured <= Footprint.of(declared_model(config), options, rank, size).tape_bytes < 2 * measured


def test_more_layers_add_no_tensors_to_a_tape():
    assert measure(SPARSE | {"num_hidden_layers": 6})[0] == measure(SPARSE)[0]


def test_the_plan_and_the_starts_check_count_tapes_on_a_cpu_alone():
    model, cpu, gpu = declared_model(shapes.V2_LITE), Options(), Options(device="cuda")
    own = Footprint.of(model, cpu, 0, 1)
    memory = (own.weight_bytes + own.tape_bytes / 2) / USABLE
    check_fit(model, gpu, 0, 1, memory)
    with pytest.raises(StartupError, match="weights and decode tapes"):
        check_fit(model, cpu, 0, 1, memory)
    assert report(model, gpu, memory, GIB)[1] is None
    assert "do not fit" in report(model, cpu, memory, GIB)[1]
