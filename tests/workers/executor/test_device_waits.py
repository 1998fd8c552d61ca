"""A step on a GPU mixes no devices, and waits for the device only through a `Download`."""

import threading
from unittest import mock

import pytest
import shapes
import torch
import torch.distributed as dist
from device_watch import Fault, watched
from engines import flush, outputs_of
from step_costs import launches_of_a_layer, step_costs

from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.transfer import BulkDownload
from latentserve.workers.distributed.broadcast import StepBroadcast
from latentserve.workers.engine.engine import Engine
from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.executor.executor import LocalExecutor
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.executor.runner import Runner
from latentserve.workers.kv_cache.cache import Operation, PageOp
from latentserve.workers.kv_cache.connector import KvConnector
from latentserve.workers.kv_cache.page_keys import page_keys
from latentserve.workers.kv_cache.pages import PagePool
from latentserve.workers.protocol.features import COMPRESSED
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.tiers.host import HostTier
from latentserve.workers.tiers.node_cache import NodeCache

META = torch.device("meta")
SMALL = {"num_hidden_layers": 2, "vocab_size": 512}
LATENT = shapes.V3 | SMALL | {"first_k_dense_replace": 1, "n_routed_experts": 16}
# A config, the number of ranks, whether they shard the cache, and perhaps that it is in FP8.
GROUPS = {
    "latent": (LATENT, 1, False),
    "sharded fp8": (LATENT | shapes.FP8, 2, True),
    "sparse, with an FP8 cache": (LATENT | shapes.INDEXED, 2, False, True),
    "hybrid": (shapes.KIMI_LINEAR | SMALL, 2, False),
    "compressed": (shapes.V4 | {"vocab_size": 512, "n_routed_experts": 8}, 2, False),
    "grouped": (shapes.QWEN3 | SMALL, 2, False),
}
FILTERED = {"top_k": 5, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.9, "epsilon_cutoff": 0.01, "eta_cutoff": 0.01}
STEERED = {"repetition_penalty": 1.2, "frequency_penalty": 1.0, "logit_bias": ((3, 1.0),), "min_tokens": 2}
SAMPLINGS = [{"temperature": 0}, FILTERED, STEERED, {"logprobs": 2, "score_prompt": True}]
PLANTED = {
    "item": ("wait", lambda x: x.sum().item()),
    "branch": ("wait", lambda x: bool(x.any())),
    "tolist": ("wait", lambda x: x.tolist()),
    "mask": ("wait", lambda x: x[x > 0]),
    "nonzero": ("wait", lambda x: x.nonzero()),
    "list index": ("wait", lambda x: x[[0]]),
    "literal": ("wait", lambda x: torch.tensor([1], device=x.device)),
    "blocking upload": ("wait", lambda x: torch.ones(1).to(x.device)),
    "host operand": ("mix", lambda x: x + torch.ones(x.shape)),
    "host index": ("mix", lambda x: x[torch.tensor([0])]),
    "host kernel argument": ("mix", lambda x: TritonKernels(META, x.dtype).norm(x, torch.ones(x.shape[1]), 1e-6)),
}


class Mirrored(shapes.OneOfMany):
    def all_gather(self, x):
        return self.gather(x)


def open_engine(config, size, sharded, fp8_cache=False, tiers=None):
    source = shapes.RandomWeights(config, META)
    kernels = TritonKernels(META, torch.bfloat16)
    decoder = shapes.loaded_decoder(source, kernels, Mirrored(0, size), 512, fp8_cache=fp8_cache)
    runner = Runner(decoder, 64, sharded, states=16)
    with watched():
        runner.capture(4)
    state_pools = [PagePool(16)] if source.model.has_fixed_state else None
    scheduler = Scheduler([PagePool(runner.cache.pages)], 512, 8, 128, state_pools=state_pools)
    executor = LocalExecutor(runner, StepBroadcast(dist.HashStore(), 0, 1, "127.0.0.1", 1))
    connector = tiers and KvConnector(tiers, page_keys("", runner.whole_specs), META)
    return Engine(scheduler, executor, None, connector, "", overlap=True)


@pytest.fixture(scope="module", params=GROUPS)
def engine(request):
    return open_engine(*GROUPS[request.param])


def test_prefill_decode_and_sampling_neither_wait_nor_mix(engine):
    # The last prompt's two chunks are expanded. Five decodes run eagerly, and fewer in a graph's buffers.
    prompts = [[n + 1] * 5 for n in range(4)] + [[9] * 200]
    submits = [
        Submit(Key(str(n), 0, 0), prompt, Sampling(n, 3, **SAMPLINGS[n % len(SAMPLINGS)]))
        for n, prompt in enumerate(prompts)
    ]
    with watched() as ran:
        outputs = outputs_of(engine, submits)
    assert [each[-1].finish for each in outputs] == ["length"] * 5
    assert ran >= {"attend", "rotate_and_store", "draw", "sort", "put_", "index_add_", "topk"}
    model = engine.executor.runner.decoder.model
    is_compressed = COMPRESSED in model.mixers[0].features
    assert ({"copy_slots", "merge_with_sinks", "pool_columns", "grouped_matmul"} <= ran) == is_compressed
    if not is_compressed:
        assert ({"grouped_matmul", "tril"} <= ran) == bool(model.experts)  # Experts, and a causal mask.
        assert ({"recur", "carry_matrix"} <= ran) == model.has_fixed_state


def test_a_step_waits_once_and_graphs_leave_only_attention_to_be_launched_for_each_layer():
    one, two = (step_costs(LATENT | shapes.FP8 | {"num_hidden_layers": layers}) for layers in (2, 3))
    assert {cost.waits for cost in two.values()} == {1}
    for_a_layer = {step: two[step].launches - one[step].launches for step in two}
    assert for_a_layer == {"decodes": 0, "with prefill, eager": 22, "with prefill, in graphs": 11}
    dense = step_costs(LATENT | shapes.FP8 | {"first_k_dense_replace": 2})
    assert [dense[step] == one[step] for step in one] == [True, False, True]  # Only an eager step launches the MLP.


def test_page_transfers_neither_wait_nor_mix(engine):
    cache, names = engine.executor.runner.cache, [b"first", b"second"]
    page = torch.zeros(cache.spec.page_bytes, dtype=torch.uint8)
    with watched(), torch.inference_mode():
        assert engine.transfers.import_pages(engine.scheduler.pools[0], names, names, page.repeat(2, 1))
        engine.executor.runner.run(BatchMetadata.of([], [Operation(PageOp.COPY, 1, 2)]))
        assert engine.transfers.export_pages([1, 2]).wait().shape == (2, len(page))


def test_writing_through_and_fetching_wait_only_in_their_own_threads():
    tiers, waiters = NodeCache(HostTier(1 << 30)), set()

    def wait(download):
        waiters.add(threading.current_thread())
        return torch.zeros(download.tensor.shape, dtype=torch.uint8)

    for cached in (0, 32):
        engine = open_engine(*GROUPS["hybrid"], tiers=tiers)
        with mock.patch.object(BulkDownload, "wait", wait), watched():
            [outputs] = outputs_of(engine, [Submit(Key("a", 0, 0), [9] * 45, Sampling(0, 2))])
            flush(engine)
        assert outputs[0].opening.cached == cached
    assert waiters and threading.current_thread() not in waiters


@pytest.mark.parametrize("planted", PLANTED)
def test_the_watch_catches_a_fault_planted_in_a_layer(planted):
    kind, fault = PLANTED[planted]
    engine = open_engine(shapes.QWEN3 | SMALL | {"num_hidden_layers": 1}, 1, False)
    engine.executor.runner.decoder.layers[0].mlp.forward = lambda x, *_: fault(x)
    with pytest.raises(Fault, match=f"^{kind}"), watched():
        outputs_of(engine, [Submit(Key("a", 0, 0), [1, 2], Sampling(0, 1))])


def test_fp8_activations_add_no_launch_to_a_layer_of_up_to_128_decodes():
    config = shapes.V3 | shapes.FP8 | {"first_k_dense_replace": 0, "n_routed_experts": 128}
    counts = launches_of_a_layer(config, (128, 160))
    assert counts[128, True] == counts[128, False] <= 18
    assert counts[160, True] > counts[160, False]  # So the FP8 kernels were chosen.
