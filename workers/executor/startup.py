"""Turns a loaded decoder into a runner that is ready to serve."""

from collections.abc import Collection

from latentserve.workers.executor.autotuning.autotuner import Autotuner
from latentserve.workers.executor.autotuning.prefill_graphs import try_prefill_graphs
from latentserve.workers.executor.autotuning.results import results_for
from latentserve.workers.executor.context import RankContext
from latentserve.workers.executor.drafting import open_runner
from latentserve.workers.executor.expert_placement import ExpertPlacement
from latentserve.workers.executor.memory import LESS_PER_STEP, MemoryShare, cache_size, memory_for, prefill_graph_bytes
from latentserve.workers.executor.runner import Runner
from latentserve.workers.executor.warmup import meet_every_operation
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.protocol.features import DECODE_GRAPHS, GLOO, OTHER_KERNELS, OVERLAP, PREFILL_GRAPHS
from latentserve.workers.protocol.messages import KernelChoice
from latentserve.workers.protocol.startup import Options

DRAFT_QUERIES = 4  # With 16 heads, a decode and three drafts fill attention's largest tile.


def device_features(decoder: Decoder) -> set[str]:
    """Return the optimizations that this rank's device has, and the features that may exclude them."""
    on_gpu = decoder.kernels.device.type == "cuda"
    has = {
        OVERLAP: on_gpu,
        DECODE_GRAPHS: decoder.kernels.graph_sizes,
        PREFILL_GRAPHS: on_gpu and decoder.kernels.prefill_graph_sizes,
        GLOO: not decoder.ranks.capturable,
        OTHER_KERNELS: decoder.kernels.name != "cpu",
    }
    return {feature for feature, is_so in has.items() if is_so}


def warm_runner(
    context: RankContext, options: Options, features: Collection[str], decoder: Decoder, drafter: Decoder | None,
    memory: MemoryShare,
) -> tuple[Runner, Options, list[KernelChoice]]:  # fmt: skip
    """Choose the kernels, size the cache and capture the graphs. Return once every rank has done so.

    The returned options have the size of a step that was settled on.
    """
    device = decoder.kernels.device
    tuner = Autotuner(context.in_stage(options.pipeline_parallel).rendezvous, device, results_for(device))
    if device.type == "cuda":
        choose_kernels(tuner, options, decoder, drafter)
    placement = ExpertPlacement(context.rendezvous, options, decoder, drafter, memory)
    options = placement.settle() if options.cpu_experts else options
    graph_bytes = prefill_graph_bytes(decoder, options.step_tokens) if PREFILL_GRAPHS in features else 0
    own = cache_size(decoder, drafter, options, memory, graph_bytes + placement.set_aside)
    pages = min(map(int, context.rendezvous.all_gather("pages", own.pages)))
    states = min(map(int, context.rendezvous.all_gather("states", own.states)))
    with memory_for("the cache and the decode graphs", "lower --cache-tokens or --max-num-seqs"):
        runner = open_runner(decoder, drafter, pages, options, states)
        for each in runner.runners if DECODE_GRAPHS in features else []:
            each.capture(options.decode_rows, 1 if options.speculate == "off" else DRAFT_QUERIES)
    if PREFILL_GRAPHS in features:
        try_prefill_graphs(tuner, runner, options.step_tokens)
    context.rendezvous.barrier("warm")
    reason = f"the {decoder.kernels.name} backend has no kernel for it"
    fallbacks = [KernelChoice(name, "reference", reason) for name in decoder.kernels.fallbacks()]
    return runner, options, tuner.choices + placement.choices + fallbacks


def choose_kernels(tuner: Autotuner, options: Options, decoder: Decoder, drafter: Decoder | None) -> None:
    with memory_for("a step", LESS_PER_STEP):
        for runner in open_runner(decoder, drafter, 1, options).runners:
            meet_every_operation(runner, options.step_tokens)
    kernels = decoder.kernels
    collectives = decoder.ranks.operations(decoder.model.hidden, kernels.activations, kernels.device)
    tuner.choose(kernels.operations(options.step_tokens) + collectives)
