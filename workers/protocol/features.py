"""Which features exclude which. Any two that are not listed here work together."""

from collections.abc import Collection
from typing import NamedTuple

from latentserve.workers.protocol.startup import Options, StartupError

# A flag is a feature under its own name. These come from the model or the machine.
GROUPED_QUERY = "grouped-query attention"
SPARSE = "sparse attention"
COMPRESSED = "compressed attention"
ENGRAM = "Engram"
STATEFUL_DRAFTER = "a draft model whose layers keep a state for each sequence"
NO_EXPERTS = "a model without routed experts"
IDLE_RANK = "more ranks than the model has heads for"
CPU_KERNELS = "the CPU kernels"
BATCH_DEPENDENT = "--kernels reference or flashinfer"
OTHER_KERNELS = "kernels other than the CPU's"
GLOO = "collectives over gloo"
SEVERAL_INGRESSES = "--ingress-replicas above 1"
ROUTED_EXPERTS = "--enable-return-routed-experts"
NO_HOST_CACHE = "--host-cache-gb 0"
# These optimizations are on wherever the device has them.
OVERLAP = "overlapped scheduling"
DECODE_GRAPHS = "decode graphs"
PREFILL_GRAPHS = "prefill graphs"
EXPERT_STREAMING = "expert streaming"
EXPERT_CACHE = "the expert cache"
REPRODUCIBLE = "reproducible replies"  # What --deterministic insists on, and a CPU has by default.


class Exclusion(NamedTuple):
    feature: str
    other: str
    reason: str
    gives_way: bool = False  # If so, `feature` is turned off and the server says so. Otherwise the start is refused.


EXCLUSIONS = [
    Exclusion("--shard-cache", "--data-parallel-attention", "each keeps one copy of the cache, so choose one"),
    Exclusion("--shard-cache", GROUPED_QUERY, "its cache is split over the ranks already"),
    Exclusion("--shard-cache", SPARSE, "its indexer chooses among all the pages"),
    Exclusion("--shard-cache", COMPRESSED, "its rows pool the tokens of several pages"),
    Exclusion("--shard-cache", IDLE_RANK, "every rank must have a head, so lower --tensor-parallel"),
    Exclusion("--no-enable-prefix-caching", "--spill-dir", "the spill keeps pages for reuse"),
    Exclusion("--no-enable-prefix-caching", "--cache-api", "that API keeps pages for reuse"),
    Exclusion("--no-enable-prefix-caching", "--prefill-groups", "a prompt is handed over as a cached prefix"),
    Exclusion("--prefill-groups", NO_HOST_CACHE, "a prompt is handed over through that cache"),
    Exclusion("--speculate", STATEFUL_DRAFTER, "it could not reuse a prefix, so use mtp or ngram"),
    Exclusion("--seed", SEVERAL_INGRESSES, "each replica would draw the same seeds, so send `seed` with each request"),
    Exclusion(ROUTED_EXPERTS, NO_EXPERTS, "there are none to return"),
    Exclusion(ROUTED_EXPERTS, "--pipeline-parallel", "rank 0 sees only the last stage's routers"),
    Exclusion(ROUTED_EXPERTS, "--data-parallel-attention", "the routers see a step's tokens in another order"),
    Exclusion("--deterministic", "--shard-cache", "which rank sums a key depends on the pages that were free"),
    Exclusion("--deterministic", BATCH_DEPENDENT, "their sums depend on the batch"),
    Exclusion("--cpu-experts", NO_EXPERTS, "there are no experts to move", gives_way=True),
    Exclusion("--cpu-experts", CPU_KERNELS, "all the weights are in host memory already", gives_way=True),
    Exclusion(EXPERT_STREAMING, "--deterministic", "a step's size would decide where an expert runs", gives_way=True),
    Exclusion(EXPERT_CACHE, "--deterministic", "earlier requests would decide where an expert runs", gives_way=True),
    Exclusion(REPRODUCIBLE, "--shard-cache", "which rank sums a key depends on the free pages", gives_way=True),
    Exclusion(REPRODUCIBLE, OTHER_KERNELS, "their sums depend on the batch", gives_way=True),
    Exclusion(OVERLAP, "--cpu-experts", "launching a step takes as long as running it", gives_way=True),
    Exclusion(OVERLAP, "--pipeline-parallel", "the stages keep several steps in flight instead", gives_way=True),
    Exclusion(OVERLAP, ENGRAM, "the host needs a step's tokens to look up their rows", gives_way=True),
    Exclusion(DECODE_GRAPHS, "--enforce-eager", "that flag asks for none", gives_way=True),
    Exclusion(DECODE_GRAPHS, GLOO, "those cannot be recorded", gives_way=True),
    Exclusion(PREFILL_GRAPHS, "--enforce-eager", "that flag asks for none", gives_way=True),
    Exclusion(PREFILL_GRAPHS, GLOO, "those cannot be recorded", gives_way=True),
    Exclusion(PREFILL_GRAPHS, "--cpu-experts", "a step takes far longer than its launches", gives_way=True),
    Exclusion(PREFILL_GRAPHS, "--data-parallel-attention", "each pair of sizes would need a graph", gives_way=True),
]


def features_of(options: Options) -> set[str]:
    """The features that a group's flags ask for."""
    asked = {
        "--shard-cache": options.shard_cache,
        "--data-parallel-attention": options.data_parallel_attention,
        "--pipeline-parallel": options.pipeline_parallel > 1,
        "--cpu-experts": options.cpu_experts,
        EXPERT_STREAMING: options.streams_experts,
        EXPERT_CACHE: options.caches_experts,
        "--spill-dir": options.spill_dir,
        "--no-enable-prefix-caching": not options.enable_prefix_caching,
        "--speculate": options.speculate != "off",
        "--enforce-eager": options.enforce_eager,
        ROUTED_EXPERTS: options.enable_return_routed_experts,
        "--deterministic": options.deterministic,
        BATCH_DEPENDENT: options.kernels in ("reference", "flashinfer"),
        CPU_KERNELS: options.on_cpu_kernels,
    }
    return {feature for feature, is_asked in asked.items() if is_asked}


def resolve(features: Collection[str]) -> dict[str, str]:
    """Refuse features that exclude each other. Return those that are turned off instead, each with the reason."""
    turned_off: dict[str, str] = {}
    for feature, other, reason, gives_way in EXCLUSIONS:
        if all(each in features and each not in turned_off for each in (feature, other)):
            if not gives_way:
                raise StartupError(f"{feature} does not work with {other}: {reason}.")
            turned_off[feature] = f"because of {other}: {reason}"
    return turned_off
