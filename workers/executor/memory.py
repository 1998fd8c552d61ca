"""How many pages of cache and how many fixed states fit."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from latentserve.workers.executor.cgroups import free_host_memory
from latentserve.workers.executor.drafting import deals_pages, open_runner
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.executor.runner import Runner
from latentserve.workers.executor.warmup import warm_up
from latentserve.workers.kv_cache.pages import PAGE_SIZE, pages_for
from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.planning.expert_memory import reserved_tokens
from latentserve.workers.planning.footprint import (
    HOST_SHARE,
    STATE_SHARE,
    states_that_fit,
    tape_bytes,
    tower_bytes,
    wanted_states,
)
from latentserve.workers.protocol.startup import Options, StartupError

LESS_PER_STEP = "lower --max-num-batched-tokens or --max-num-seqs, or raise --tensor-parallel"
# These two are shares of a GPU's memory.
GRAPH_SHARE = 0.03  # For the decode graphs, the driver's copy of every graph, and fragmentation.
SPARE_SHARE = 0.02  # This share stays free, unless --gpu-memory-utilization asks for it.


class MemoryShare(NamedTuple):
    ranks: int  # The ranks that share this rank's memory, itself included.
    others: int = 0  # Bytes of its GPU that were taken before it loaded anything.
    host_cache: int = 0  # Bytes that the node's cache has yet to take. Negative if it will give some back.


class CacheSize(NamedTuple):
    """What one rank allocates."""

    pages: int
    states: int


class CacheRoom(NamedTuple):
    """The bytes that a rank has for its cache, and those of one of its pages and of one fixed state."""

    room_bytes: int
    page_bytes: int
    state_bytes: int
    shard_count: int  # The ranks among which the pages are dealt.


class Spare(NamedTuple):
    bytes: int  # What is left beside the largest step and the reserved cache.
    step_bytes: int  # What that step takes.


def cache_room(decoder: Decoder, drafter: Decoder | None, options: Options, share: MemoryShare) -> CacheRoom:
    on_gpu = decoder.kernels.device.type == "cuda"
    free = free_gpu_memory(decoder, drafter, options, share.others) if on_gpu else free_host_memory()
    tapes = tape_bytes(decoder.model, options, decoder.ranks.rank, decoder.ranks.size)
    page_bytes = max(1, decoder.cache_spec(decoder.shard).page_bytes)  # A rank with no heads holds nothing.
    state_bytes = sum(each.cache_spec(each.shard, Store.STATES).page_bytes for each in (decoder, drafter) if each)
    shard_count = decoder.ranks.size if options.shard_cache or decoder.model.data_parallel else 1
    if drafter:
        tapes += tape_bytes(drafter.model, options, decoder.ranks.rank, decoder.ranks.size)
        copies = 1 if deals_pages(drafter, options) else shard_count
        page_bytes += copies * drafter.cache_spec(drafter.shard).page_bytes
    _, encoding = tower_bytes(decoder.model, options, decoder.ranks.rank)  # The tower's weights are loaded by now.
    return CacheRoom((free - share.host_cache) // share.ranks - tapes - encoding, page_bytes, state_bytes, shard_count)


def spare_memory(decoder: Decoder, drafter: Decoder | None, share: MemoryShare, options: Options) -> Spare:
    room_bytes, page_bytes, state_bytes, shard_count = cache_room(decoder, drafter, options, share)
    pages = page_bytes * -(-pages_for(reserved_tokens(options, decoder.context)) // shard_count)
    states = min(wanted_states(options) * state_bytes, max(pages, int(STATE_SHARE * room_bytes)))
    on_gpu = decoder.kernels.device.type == "cuda"
    step_bytes = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved() if on_gpu else 0
    return Spare(room_bytes - pages - states, step_bytes)


def cache_size(
    decoder: Decoder, drafter: Decoder | None, options: Options, share: MemoryShare, set_aside: int = 0
) -> CacheSize:
    """`set_aside` is the bytes that this rank will allocate after the cache."""
    on_gpu = decoder.kernels.device.type == "cuda"
    room_bytes, page_bytes, state_bytes, shard_count = cache_room(decoder, drafter, options, share)
    room_bytes -= set_aside
    cache_share = 1 if on_gpu else HOST_SHARE
    asked = -(-pages_for(options.cache_tokens or 0) // shard_count)
    state_room = cache_share * (room_bytes - asked * page_bytes if asked else STATE_SHARE * room_bytes)
    wanted = -(-wanted_states(options) // (decoder.ranks.size if decoder.model.data_parallel else 1))
    states = max(1, states_that_fit(state_room, state_bytes, wanted))
    room = (room_bytes - states * state_bytes) // page_bytes
    if room < 1:
        more = "raise --gpu-memory-utilization, " if on_gpu and options.gpu_memory_utilization else ""
        raise StartupError(f"The weights and one step leave no memory for a cache; {more}{LESS_PER_STEP}.")
    if asked > room:
        tokens = room * shard_count * PAGE_SIZE
        raise StartupError(f"Free memory holds {tokens:,} tokens of cache; lower --cache-tokens.")
    most_useful = room if on_gpu else options.max_num_seqs * pages_for(decoder.context)
    share_left = int(cache_share * room_bytes - states * state_bytes) // page_bytes
    return CacheSize(asked or max(1, min(share_left, most_useful)), states)


def free_gpu_memory(decoder: Decoder, drafter: Decoder | None, options: Options, others: int) -> int:
    """Return the GPU memory that is left for the cache at the peak of the largest steps."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with memory_for("a step", LESS_PER_STEP):
        runners = open_runner(decoder, drafter, 1, options).runners
        for runner in runners:
            warm_up(runner, options.decode_rows, options.step_tokens)
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    free -= torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    del runners, runner
    torch.cuda.empty_cache()
    return free - left_free(total, others, options.gpu_memory_utilization) - int(GRAPH_SHARE * total)


@torch.inference_mode()
def prefill_graph_bytes(decoder: Decoder, max_tokens: int) -> int:
    """Return the size of the prefill graphs' buffers and pool, which no eager step can use.

    The pool is as large as the peak of the largest graph's work. Running that eagerly cannot spoil a capture.
    """
    cache = Runner(decoder, 1).cache
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with memory_for("a step", LESS_PER_STEP):
        graphs = PrefillGraphs(decoder, cache, max_tokens)
        graphs.forward(graphs.sizes[-1])
    return torch.cuda.max_memory_reserved() - before


def left_free(total: int, others: int, utilization: float | None) -> int:
    """Return the bytes to leave free. As in vLLM, `utilization` is our share of the whole GPU, whatever others use."""
    spare = SPARE_SHARE * total
    if not utilization:
        return int(spare)
    rest = (1 - utilization) * total
    return int(max(rest - others, min(spare, rest)))


@contextlib.contextmanager
def memory_for(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(f"The GPU has too little memory for {what}; {remedy}.") from error
