"""What a step asks of the host on a GPU, counted on the `meta` device."""

import contextlib
import itertools
from typing import NamedTuple
from unittest import mock

import shapes
import torch
import torch.distributed as dist
from device_watch import watched

from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.transfer import Fence
from latentserve.workers.distributed.broadcast import StepBroadcast
from latentserve.workers.engine.engine import Engine
from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.executor.executor import LocalExecutor
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.executor.runner import Runner
from latentserve.workers.kv_cache.pages import PagePool
from latentserve.workers.models.decoder import Layer
from latentserve.workers.protocol.messages import Key, Sampling, Submit

META = torch.device("meta")
DECODES = 8
PROMPT = 120


class Cost(NamedTuple):
    launches: int  # A graph is one. Collectives are not counted.
    waits: int


def step_costs(config):
    """Of a step of decodes, and of one with a prompt beside them, without and with its graphs."""
    source = shapes.RandomWeights(config, META)
    kernels = TritonKernels(META, torch.bfloat16)
    kernels.graph_sizes, kernels.prefill_graph_sizes = (DECODES,), (DECODES + PROMPT,)
    kernels.graph_pool = "a pool"
    kernels.expanded_attention = lambda query, key, value, scale: value[: len(query)].clone()  # One fused kernel.
    runner = Runner(shapes.loaded_decoder(source, kernels, shapes.OneOfMany(0, 8), 1024), 256)
    broadcast = StepBroadcast(dist.HashStore(), 0, 1, "127.0.0.1", 1)
    engine = Engine(
        Scheduler([PagePool(256)], 1024, 16, 1024), LocalExecutor(runner, broadcast), None, None, "", overlap=True
    )

    def cost(prompts, length, tokens):
        sampling = Sampling(0, tokens, temperature=0)
        engine.handle([Submit(Key(str(n), 0, 0), [n] * length, sampling) for n in prompts])
        ran.launches = 0
        with mock.patch.object(Fence, "wait") as wait:
            engine.step()
        return Cost(ran.launches, wait.call_count)

    with watched() as ran, counted_graphs(ran), torch.inference_mode():
        runner.capture(DECODES)
        graphs = PrefillGraphs(runner.decoder, runner.cache, 1024)
        graphs.pool = "a pool"
        graphs.capture()
        cost(range(DECODES), 1, 100)
        costs = {"decodes": cost([], 0, 0), "with prefill, eager": cost([100], PROMPT, 1)}
        runner.prefill_graphs = graphs
        return costs | {"with prefill, in graphs": cost([101], PROMPT, 1)}


class CountedRanks(shapes.OneOfMany):
    def all_reduce(self, x):
        return x.neg_()  # One launch, as NCCL's is.


def launches_of_a_layer(config, batches):
    """Count the first layer's launches in a decode graph on one of 8 H200s, by batch size and FP8 activations."""
    kernels = TritonKernels(META, torch.bfloat16, Chip(132, 227 << 10, 90))
    source = shapes.RandomWeights(config | {"num_hidden_layers": 2}, META)
    decoder = shapes.loaded_decoder(source, kernels, CountedRanks(0, 8), 1024)
    mix, starts = Layer.mix, []

    def noting(*arguments):
        starts.append(ran.launches)
        mix(*arguments)

    def count(batch, fp8_activations):
        kernels.selection.trusted = "triton in FP8" if fp8_activations else None
        kernels.record = lambda forward: (forward(), forward())  # The first run also makes the workspaces.
        kernels.graph_sizes = (batch,)
        Runner(decoder, 256).capture(batch)
        return starts[-1] - starts[-2]

    with watched() as ran, mock.patch.object(Layer, "mix", noting), torch.inference_mode():
        return {case: count(*case) for case in itertools.product(batches, (False, True))}


@contextlib.contextmanager
def counted_graphs(ran):
    class Graph:
        def replay(self):
            ran.launches += 1

    with (
        mock.patch.object(torch.cuda, "CUDAGraph", Graph),
        mock.patch.object(torch.cuda, "graph", lambda *arguments, **options: contextlib.nullcontext()),
    ):
        yield
